"""The checkpoints of train.py, which resume at any world size, and which a kill cannot corrupt.

The ranks write into PARTIAL. Once all have finished, rank 0 renames it to step-N, and only then removes the one before.
The finished model goes to MODEL, and replaces only a model of the same run.

Where a checkpoint's run.json does not say which model the run wrote, one of the same configuration is moved aside to
model-*.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)

PARTIAL, RECORD, MODEL = ".partial", "run.json", "model"
MODEL_FILES = ("config.json", "pytorch_model.bin", "model.safetensors", ".save-complete")  # a save replaces these


class RunError(Exception):
    """What the user can put right, and needs no traceback for."""


class Progress(NamedTuple):
    step: int  # how many are done
    loss: float  # of the last


class Checkpoints:
    """Every rank makes the same calls, and sees the same folder. A run resumes only with the same `settings`."""

    def __init__(self, folder: Path, settings: dict[str, Any], model: Any, optimizer: torch.optim.Optimizer) -> None:
        self.folder, self.settings, self.model, self.optimizer = folder, settings, model, optimizer
        self.leads = not dist.is_initialized() or dist.get_rank() == 0
        self.exported: str | None = ""  # the digest of this run's model in MODEL; None if the checkpoint does not say
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RunError(f"cannot make the folder {folder}: {error.strerror}") from None
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")  # running alone is no mistake

    def resume(self) -> Progress:
        """Load the latest checkpoint, if there is one."""
        if not (saved := self._saved()):
            return Progress(0, float("nan"))
        latest = saved[-1]
        try:
            record = json.loads((latest / RECORD).read_bytes())
            progress = Progress(record["step"], record["loss"])
            self.exported = record.get("exported")
            for name in self.settings | record["settings"]:
                if (theirs := record["settings"].get(name)) != (ours := self.settings.get(name)):
                    raise RunError(
                        f"{latest} is of another run: there {name} is {theirs}, and here {ours}; "
                        "use the same settings, or another --out"
                    )
            state = self._state()
            dcp.load(state, checkpoint_id=latest)
        except (OSError, ValueError, KeyError, TypeError, dcp.CheckpointException) as error:
            raise RunError(f"{latest} is damaged, or is no checkpoint of this script: {_cause(error)}") from None
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        return progress

    def save(self, progress: Progress) -> None:
        partial = self.folder / PARTIAL
        if self.leads:  # a killed run's, perhaps from more ranks
            shutil.rmtree(partial, ignore_errors=True)
        if dist.is_initialized():
            dist.barrier()
        try:
            dcp.save(self._state(), checkpoint_id=partial)  # it returns once every rank's files are on the disk
        except dcp.CheckpointException as error:
            free = shutil.disk_usage(self.folder).free  # another rank's error arrives without its cause
            raise RunError(f"cannot write {partial}: {_cause(error)} ({free:,} bytes are free)") from None
        if not self.leads:
            return
        with open(partial / RECORD, "w", encoding="utf-8") as file:
            json.dump(progress._asdict() | {"settings": self.settings, "exported": self.exported}, file, indent=4)
            file.flush()
            os.fsync(file.fileno())
        earlier = self._saved()
        partial.rename(self.folder / f"step-{progress.step}")
        for folder in earlier:
            shutil.rmtree(folder)

    def claim_model(self) -> dict[str, Any]:
        """Raise on every rank if MODEL holds a model that is not this run's. Returns the whole weights, on rank 0."""
        weights = get_model_state_dict(self.model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        free = [self.leads and self._claim(self.folder / MODEL, weights)]
        if dist.is_initialized():
            dist.broadcast_object_list(free)
        if not free[0]:
            raise RunError(f"{self.folder / MODEL} holds another model than this run's; move it, or use another --out")
        return weights

    def export(self) -> None:
        weights = self.claim_model()
        if self.leads:
            self.model.save_pretrained(self.folder / MODEL, state_dict=weights)

    def _claim(self, path: Path, weights: dict[str, Any]) -> bool:
        recorded, self.exported = self.exported, ""
        if not any((path / name).exists() for name in MODEL_FILES):
            return not path.is_file()
        # The model's own class, and not FSDP's subclass of it.
        plain: Any = next(kind for kind in type(self.model).__mro__ if "from_pretrained" in vars(kind))
        try:
            found = plain.from_pretrained(path, "cpu")
        except (OSError, ValueError):
            return False
        if found.config != self.model.config:
            return False
        digest = _digest(found.state_dict())
        if digest in (recorded, _digest(weights)):
            self.exported = digest
            return True
        if recorded is None:  # it may be from an earlier step of this run, or not, so it is kept
            aside = Path(tempfile.mkdtemp(prefix=f"{MODEL}-", dir=self.folder))
            path.replace(aside)
            print(f"The model that was in {path} is now in {aside}", flush=True)
        return recorded is None

    def _saved(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.folder.iterdir() if re.fullmatch(r"step-[0-9]+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))

    def _state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}


def _digest(weights: dict[str, Any]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def _cause(error: BaseException) -> str:
    """torch's exception holds a whole traceback from each rank that failed."""
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    if isinstance(error, RuntimeError) and isinstance(error.__context__, OSError):  # torch.save hides a failed write
        error = error.__context__
    return f"{type(error).__name__}: {error}".partition("\n")[0]
