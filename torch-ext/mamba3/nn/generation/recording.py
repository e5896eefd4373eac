"""The capture of a graph that `generate` keeps."""

from collections.abc import Callable

import torch

from ...graphs import cuda
from ...graphs.manager import LOCK
from ...graphs.recording import without_autocast_cache

ATTEMPTS = 3


def recorded(work: Callable[[], None], device: torch.device, attempts: int = ATTEMPTS) -> Callable[[], None]:
    """Native code in another thread can abort a capture. That has run no kernel, so it is safe to repeat."""
    try:
        with LOCK, without_autocast_cache():
            return cuda.record(work, device, lasting=True)
    except RuntimeError as error:
        if attempts == 1:
            raise RuntimeError(f"generate could not capture a step, and needs cuda_graph=False: {error}") from error
    return recorded(work, device, attempts - 1)


def replay_on(device: torch.device, replay: Callable[[], None]) -> None:
    """The graphs of a device share their memory, so they run one at a time."""
    with LOCK:
        cuda.claim_stream(device)
        replay()
