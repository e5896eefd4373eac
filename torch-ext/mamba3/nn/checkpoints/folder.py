"""A checkpoint's files in a folder, and their replacement as one.

No file system renames two files at once. So a save writes them all into STAGED, and renames that folder to COMMITTED:
the one moment at which the checkpoint changes. It then moves them into place. A reader takes each file from COMMITTED
while it is still there.
"""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from . import formats, remote
from .formats import ABSENT, CONFIG, PICKLE, SHARD, WEIGHTS, Files, Format, shard_names, weight_names

STAGED, COMMITTED = ".save-partial", ".save-complete"


@contextmanager
def reading(folder: Path) -> Iterator[Files]:
    """The checkpoint's files. No save replaces them until the block ends."""
    with _locked(folder, exclusive=False):
        yield _find(folder)


def write(
    folder: Path, config: dict[str, Any], weights: dict[str, Tensor], form: Format, verify: Callable[[Files], None]
) -> None:
    """`verify` sees the new files before they replace anything, and raises if they must not."""
    text = json.dumps(config, indent=4) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    staged = folder / STAGED
    with _locked(folder, exclusive=True):
        _publish(folder)  # what an interrupted save left
        shutil.rmtree(staged, ignore_errors=True)
        try:
            _stage(staged, text, weights, form, remote.is_named(config) and not (folder / remote.FILE).exists())
            verify(_find(staged))
            os.replace(staged, folder / COMMITTED)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        _publish(folder)


def _find(folder: Path) -> Files:
    interrupted = (folder / COMMITTED).is_dir()
    places = [folder / COMMITTED, folder] if interrupted else [folder]

    def first(names: Sequence[str], lack: str) -> Path:
        found = next((place / name for place in places for name in names if (place / name).is_file()), None)
        if found is None:
            raise FileNotFoundError(f"{folder} has {lack}")
        return found

    config = first([CONFIG], f"no {CONFIG}")
    # An older save may have moved its pickle and left the safetensors.
    weights = first([PICKLE, *WEIGHTS] if interrupted else weight_names(config), ABSENT)
    shards = [first([name], f"no {name}, which {weights.name} lists") for name in shard_names(weights)]
    return Files(config, weights, tuple(shards))


def _stage(staged: Path, config: str, weights: dict[str, Tensor], form: Format, with_remote: bool) -> None:
    try:
        staged.mkdir()
        (staged / CONFIG).write_text(config, encoding="utf-8")
        if with_remote:
            remote.write(staged)
        formats.write(staged, weights, form)
        for path in (*staged.iterdir(), staged):
            _flush(path)
    except OSError as error:
        message = f"cannot save the checkpoint: {error.strerror or error}"
        raise OSError(error.errno, message, str(staged.parent)) from None


def _publish(folder: Path) -> None:
    committed = folder / COMMITTED
    if not committed.is_dir():
        return
    _flush(folder)
    files = _find(folder)
    new = {path.name: path for path in (*committed.glob(remote.FILE), *files.shards, files.weights, files.config)}
    # The previous weights go first. Once the new ones have moved, nothing else would tell a reader which they are.
    for path in list(folder.iterdir()):
        if path.name not in new and (path.name in WEIGHTS or SHARD.fullmatch(path.name)):
            path.unlink()
    _flush(folder)
    for name, path in new.items():
        if path.parent == committed:
            os.replace(path, folder / name)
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
