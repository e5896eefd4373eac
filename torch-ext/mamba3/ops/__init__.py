import importlib

# Importing a module declares its operators, and so puts them in `mamba3.FAKE_OPS`.
_MODULES = (
    "scan.operators",
    "pools.moves",
    "step.api",
    "delayed.api",
    "state_update",
    "conv.api",
    "gated_norm",
    "mamba2_steps",
    "mamba2_mixer.api",
    "stages.api",
    "det.api",
    "det.distributed",
    "mhc.api",
    "add_norm",
    "swiglu",
    "scan_inputs",
    "mamba3_mixer",
    "loss",
)

for _module in _MODULES:
    importlib.import_module(f".{_module}", __name__)
