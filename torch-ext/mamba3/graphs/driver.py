"""A graph that is captured through CUDA's driver, for torch 2.11.

That version's own graph puts the default generator into capture mode for all threads, so another thread's dropout
fails until the capture ends. This one leaves the generator alone, and so can hold no random operator.
"""

import ctypes
import functools
import sys
import weakref
from ctypes import byref, c_char_p, c_uint64, c_void_p
from typing import Any

import torch

from .._runtime import torch_compat

REFUSES_RANDOM = "generator not in capture mode"  # in torch's error for a random operator
_MODES = {"global": 0, "thread_local": 1, "relaxed": 2}  # CUstreamCaptureMode
_AUTO_FREE_ON_LAUNCH = 1  # which torch's cudaMallocAsync allocator needs


def is_needed() -> bool:
    return torch.version.cuda is not None and torch.__version__.startswith("2.11.")


class DriverGraph:
    """As much of `torch.cuda.CUDAGraph` as `cuda.record` uses. A capture that fails leaves nothing behind."""

    def capture_begin(self, pool: Any, capture_error_mode: str) -> None:
        self._device, self._pool = torch.cuda.current_device(), pool
        self._stream = c_void_p(torch_compat.current_raw_stream(self._device))
        self._executable = c_void_p()
        torch_compat.begin_allocate_to_pool(self._device, pool)
        self.reset = weakref.finalize(self, _destroy, self._executable, self._device, pool)
        self.reset.atexit = False
        try:
            _call("cuStreamBeginCapture_v2", self._stream, _MODES[capture_error_mode])
        except BaseException:
            torch_compat.end_allocate_to_pool(self._device, pool)
            self.reset()
            raise

    def capture_end(self) -> None:
        graph = c_void_p()
        try:
            _call("cuStreamEndCapture", self._stream, byref(graph))
            _call("cuGraphInstantiateWithFlags", byref(self._executable), graph, c_uint64(_AUTO_FREE_ON_LAUNCH))
        finally:
            torch_compat.end_allocate_to_pool(self._device, self._pool)
            if graph:
                _library().cuGraphDestroy(graph)
            if not self._executable:
                self.reset()

    def pool(self) -> Any:
        return self._pool

    def replay(self) -> None:
        with torch.cuda.device(self._device):
            _call("cuGraphLaunch", self._executable, c_void_p(torch_compat.current_raw_stream(self._device)))


def _destroy(executable: c_void_p, device: int, pool: Any) -> None:
    if executable:
        _library().cuGraphExecDestroy(executable)  # a launch that is under way still completes
    torch_compat.release_pool(device, pool)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"{name} failed with CUDA error {status}: {(text.value or b'unknown').decode()}")


@functools.cache
def _library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
