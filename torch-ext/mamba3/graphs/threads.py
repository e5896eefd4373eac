"""Keeps other threads from waiting for the device during a capture.

In every capture mode, CUDA fails such a wait and aborts the capture. It has no way to defer one, so for the length of
a capture torch's two functions that wait for a device are replaced by ones that first wait for the capture to end.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .._runtime import torch_compat

PATIENCE = 10.0  # seconds. After them a thread goes ahead, in case the one that it waits for is waiting for it
_POLL = 2e-4
_TURN = threading.RLock()  # held by a capture, or by a thread that waits for the device through a replaced function


@contextmanager
def without_device_waits() -> Iterator[None]:
    with (
        _turn(),
        torch_compat.wrapped("synchronize_cuda", _deferred),
        torch_compat.wrapped("synchronize_accelerator", _deferred),
    ):
        deadline = time.monotonic() + PATIENCE
        while _another_thread_waits() and time.monotonic() < deadline:
            time.sleep(_POLL)
        yield


@contextmanager
def _turn() -> Iterator[None]:
    taken = _TURN.acquire(timeout=PATIENCE)
    try:
        yield
    finally:
        if taken:
            _TURN.release()


def _deferred(synchronize: Callable[..., Any]) -> Callable[..., Any]:
    def deferred(*args: Any) -> Any:
        with _turn():
            return synchronize(*args)

    return deferred


def _another_thread_waits() -> bool:
    """Whether one may be inside a function from before the replacement. Its innermost frame is then torch's caller."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # this frame, which would make a cycle with the dictionary
    return any(
        frame.f_code.co_name == "synchronize" and frame.f_globals.get("__name__") in ("torch.cuda", "torch.accelerator")
        for frame in frames.values()
    )
