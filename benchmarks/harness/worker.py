"""A child process for the tasks, replaced when one of them faults the GPU, crashes or hangs."""

import multiprocessing
import traceback
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

MAX_LOSSES = 4  # each costs a start of torch and CUDA, and by then the fault is hardly one row's


class TaskFailed(Exception):
    """The last line of its text is the reason; any before it are a traceback."""


class Worker:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._child: tuple[BaseProcess, Connection] | None = None
        self._losses = 0

    def run(self, task: str, *arguments: Any) -> dict[str, Any]:
        """Call the function of this name in `tasks`. Only the child imports torch."""
        if self._losses >= MAX_LOSSES:
            raise TaskFailed(f"not run, since {MAX_LOSSES} earlier tasks each took their process down")
        process, pipe = self._child = self._child or _spawn()
        try:
            pipe.send((task, arguments))
            if pipe.poll(self._timeout_s):
                result, error, sound = pipe.recv()
            else:
                result, error, sound = None, f"no result after {self._timeout_s:g} s", False
        except (EOFError, OSError):
            process.join()
            result, error, sound = None, f"the process ended with status {process.exitcode}", False
        if not sound:
            self._losses += 1
            self.close()
        if error is not None:
            raise TaskFailed(error)
        return result

    def close(self) -> None:
        if self._child is not None:
            process, pipe = self._child
            self._child = None
            process.kill()
            process.join()
            pipe.close()


def _spawn() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,))
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe: Connection) -> None:
    from . import tasks

    while True:
        task, arguments = pipe.recv()
        result = error = None
        try:
            result = getattr(tasks, task)(*arguments)
        except Exception as exception:
            frames = traceback.format_tb(exception.__traceback__)
            error = "".join(frames) + f"{type(exception).__name__}: {' '.join(str(exception).split())}"
        pipe.send((result, error, error is None or tasks.device_is_sound()))
