"""A checkpoint's files in a folder, and their replacement as one.

No file system renames two files at once. So a save writes both into STAGED, and renames that folder to COMMITTED: the
one moment at which the checkpoint changes. It then moves them into place. A reader takes each file from COMMITTED
while it is still there.
"""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

CONFIG, PICKLE, SAFETENSORS = "config.json", "pytorch_model.bin", "model.safetensors"
WEIGHTS = (SAFETENSORS, PICKLE)  # in order of preference
STAGED, COMMITTED = ".save-partial", ".save-complete"


class Files(NamedTuple):
    config: Path
    weights: Path


@contextmanager
def reading(folder: Path) -> Iterator[Files]:
    """The checkpoint's files. No save replaces them until the block ends."""
    with _locked(folder, exclusive=False):
        committed = folder / COMMITTED
        if committed.is_dir():
            yield Files(*((committed if (committed / name).exists() else folder) / name for name in (CONFIG, PICKLE)))
            return
        if not (folder / CONFIG).is_file():
            raise FileNotFoundError(f"{folder} has no {CONFIG}")
        weights = next((folder / name for name in WEIGHTS if (folder / name).is_file()), None)
        if weights is None:
            raise FileNotFoundError(f"{folder} has neither {PICKLE} nor {SAFETENSORS}")
        yield Files(folder / CONFIG, weights)


def write(folder: Path, config: dict[str, Any], weights: dict[str, Tensor], verify: Callable[[Files], None]) -> None:
    """`verify` sees the new files before they replace anything, and raises if they must not."""
    text = json.dumps(config, indent=4) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    staged = folder / STAGED
    with _locked(folder, exclusive=True):
        _publish(folder)  # what an interrupted save left
        shutil.rmtree(staged, ignore_errors=True)
        try:
            _stage(staged, text, weights)
            verify(Files(staged / CONFIG, staged / PICKLE))
            os.replace(staged, folder / COMMITTED)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        _publish(folder)


def _stage(staged: Path, config: str, weights: dict[str, Tensor]) -> None:
    try:
        staged.mkdir()
        (staged / CONFIG).write_text(config, encoding="utf-8")
        with open(staged / PICKLE, "wb") as file:
            torch.save(weights, file)
        for path in (staged / CONFIG, staged / PICKLE, staged):
            _flush(path)
    except (OSError, RuntimeError) as error:
        # After a failed write torch.save still tries to end the archive, and that error hides the first.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        message = f"cannot save the checkpoint: {cause.strerror or cause}"
        raise OSError(cause.errno, message, str(staged.parent)) from None


def _publish(folder: Path) -> None:
    committed = folder / COMMITTED
    if not committed.is_dir():
        return
    _flush(folder)
    for name in (PICKLE, CONFIG):
        if (committed / name).exists():
            os.replace(committed / name, folder / name)
    (folder / SAFETENSORS).unlink(missing_ok=True)  # the previous weights, which a reader would prefer
    _flush(folder)
    shutil.rmtree(committed)


def _flush(path: Path) -> None:
    """Put a file's bytes, or a folder's entries, on the disk."""
    is_file = path.is_file()
    with nullcontext() if is_file else suppress(OSError):  # Windows and some network file systems refuse a folder
        descriptor = os.open(path, os.O_RDWR if is_file else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _locked(folder: Path, exclusive: bool) -> Iterator[None]:
    """Saves and loads take turns, where a folder can be locked. filelock would need to write in a read-only one."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
    finally:
        with suppress(OSError):  # closing is not enough if a forked process holds a copy of the descriptor
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
