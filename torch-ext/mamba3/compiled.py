"""The operators of the compiled extension, and the devices on which they run."""

import ctypes
import functools

import torch

from . import variant
from ._ops import add_op_namespace_prefix, ops

_NAMES = (
    "scan_forward",
    "scan_summary",
    "scan_backward",
    "step",
    "update_state",
    "move_states",
    "clear_padding",
    "add_norm",
    "swiglu",
    "scan_inputs",
    "conv_forward",
    "conv_backward",
    "conv_update",
    "gated_norm_forward",
    "gated_norm_backward",
)
OPS: tuple[str, ...] = tuple(add_op_namespace_prefix(f"cuda_{x}") for x in _NAMES if hasattr(ops, f"cuda_{x}"))
# Why there are none, if so.
if variant.NOT_COMPILED:
    ABSENT = f"this build has no CUDA kernels: {variant.NOT_COMPILED}"
else:
    ABSENT = "this build has no CUDA kernels" if torch.version.cuda else "the CUDA kernels need a torch built for CUDA"


def unavailable(device: torch.device) -> str | None:
    """Why no compiled kernel runs on this device, or None."""
    return _device_refusal(device) if OPS else ABSENT


@functools.cache
def _device_refusal(device: torch.device) -> str | None:
    if device.type != "cuda" or not torch.cuda.is_available():
        return f"the CUDA kernels need tensors on a CUDA GPU, got {device}"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"the CUDA kernels need compute capability 8.0 or later, got {major}.{minor}"
    # get_kernel checks only the current GPU, and pip none.
    if variant.ARCHS and not variant.covers(variant.ARCHS, (major, minor)):
        return f"this build has no code for compute capability {major}.{minor}: it names {', '.join(variant.ARCHS)}"
    # A driver that runs torch runs a toolkit of the same major version. Only a wheel can have a later one.
    toolkit = variant.TOOLKIT[0] if variant.TOOLKIT else 0
    if toolkit > int(str(torch.version.cuda).partition(".")[0]) and toolkit > (driver := _driver_major()):
        return f"this build needs a driver for CUDA {toolkit}, and this one is for CUDA {driver}"
    return None


def _driver_major() -> int:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def _fake(*arguments: object) -> None:
    """The compiled operators only write into tensors that they are given."""


def _fake_scan_forward(*arguments: object) -> bool:
    """It says that it has not run: one meta tensor among real ones is enough to send a call here."""
    return False


for _name in OPS:
    torch.library.register_fake(_name, _fake_scan_forward if _name.endswith("scan_forward") else _fake)
    # They are called below autograd only, whose generic fallback would cost the host microseconds.
    torch.library.impl(_name, "Autograd", torch.library.fallthrough_kernel)
