"""Run compiler commands in parallel, skipping those whose output is current.

Contents decide what is current, not times, so a checkout or a copy of the tree recompiles nothing.
"""

import hashlib
import json
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from .errors import BuildError

# The lines of `ptxas -v` that are only worth the log. Its other remarks, and spills, are shown.
ROUTINE = re.compile(
    r"ptxas info\s*: (\d+ bytes gmem|Compil|Function properties|Used \d+|Overriding)|.* 0 bytes spill stores"
)


@dataclass(frozen=True)
class Step:
    """One command, run in the project's root."""

    label: str
    command: list[str]
    output: Path  # relative to the root
    tools: str  # the releases of the programs and libraries outside the project that the output depends on
    inputs: list[str] | None = None  # by default those in `<output>.d`, which the command writes in Makefile syntax


@dataclass(frozen=True)
class Workers:
    """How steps are run."""

    jobs: int  # at once
    quiet: bool = False  # a step that succeeds prints nothing


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One build at a time in this folder. Windows compiles nothing, and has no such lock."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise BuildError(f"the build must write to {folder}: {error.strerror}") from None
    with lock:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def run_steps(root: Path, steps: list[Step], workers: Workers) -> None:
    """After a failure no further step starts, but those under way finish and are kept."""
    failed, due = Event(), [step for step in steps if not _is_current(root, step)]
    if workers.quiet and len(due) > 1:
        print(f"Compiling {len(due)} sources, {workers.jobs} at a time. This can take minutes.", flush=True)

    def attempt(step: Step) -> None:
        if not failed.is_set() and not _run(root, step, workers.quiet):
            failed.set()

    with ThreadPoolExecutor(workers.jobs) as pool:
        list(pool.map(attempt, due))
    if failed.is_set():
        raise BuildError("the CUDA variant did not compile; with `none` for the architectures, a build does without it")


def _beside(root: Path, step: Step, suffix: str) -> Path:
    return root / f"{step.output}{suffix}"


def _inputs(root: Path, step: Step) -> list[str]:
    """The project's files that the step read. The others have absolute paths, and `Step.tools` stands for them."""
    if step.inputs is not None:
        return step.inputs
    rule = _beside(root, step, ".d").read_text().replace("\\\n", " ").splitlines()[0]
    return sorted({name for name in shlex.split(rule.partition(":")[2]) if not Path(name).is_absolute()})


def _fingerprint(root: Path, step: Step) -> str:
    contents = {name: hashlib.sha256((root / name).read_bytes()).hexdigest() for name in _inputs(root, step)}
    return json.dumps({"tools": step.tools, "arguments": step.command[1:], "inputs": contents}, indent=1)


def _is_current(root: Path, step: Step) -> bool:
    try:
        return (root / step.output).exists() and _beside(root, step, ".json").read_text() == _fingerprint(root, step)
    except FileNotFoundError:
        return False


def _run(root: Path, step: Step, quiet: bool) -> bool:
    stamp = _beside(root, step, ".json")
    stamp.parent.mkdir(parents=True, exist_ok=True)
    stamp.unlink(missing_ok=True)
    start = time.time()
    result = subprocess.run(step.command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    end = time.time()
    _beside(root, step, ".log").write_text(result.stdout)
    if result.returncode != 0:
        print(f"{shlex.join(step.command)}\n{result.stdout}", flush=True)
        return False
    if not quiet:
        remarks = [line for line in result.stdout.splitlines() if not ROUTINE.match(line)]
        print("\n".join([f"{end - start:6.1f} s  {step.label}", *remarks]), flush=True)
    # A file saved during the compile may not be the one that the compiler read.
    if not any(start < (root / name).stat().st_mtime <= end for name in _inputs(root, step)):
        stamp.write_text(_fingerprint(root, step))
    return True
