"""The sub-package's way to CUDA. The rest handles plain tensors, so it also runs on a stand-in for this file."""

import gc
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import torch

from .._runtime import torch_compat
from . import driver
from .threads import without_device_waits

Graph: TypeAlias = torch.cuda.CUDAGraph | driver.DriverGraph


class _Arena:
    """A device's capture stream and the memory pool of its graphs, which hold nothing there between replays.

    The two go together: cuBLAS has a workspace for each stream, which torch after 2.11 frees with any graph captured
    there. Nothing runs eagerly on this stream, so the workspace lies in the pool, which lasts as long as its graphs.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self.anchor: Graph | None = None  # keeps the pool when its other graphs have gone


_arenas: dict[Hashable, _Arena] = {}
_last_streams: dict[int, tuple[int, torch.cuda.Stream]] = {}
# The allocator of pinned memory keeps a pointer to a graph whose capture CUDA aborted.
_aborted: list[torch.cuda.CUDAGraph] = []


def in_use() -> bool:
    """Whether any tensor can be on a GPU."""
    return torch.cuda.is_initialized()


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


def is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def total_memory(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)


def claim_stream(device: torch.device) -> int:
    """Order the current stream after earlier replays, whose pool it is about to use, and return its handle."""
    handle = torch_compat.current_raw_stream(device.index)
    last_handle, last = _last_streams.get(device.index, (None, None))
    if last_handle != handle:
        stream = torch.cuda.current_stream(device)
        if last is not None:
            stream.wait_stream(last)
        _last_streams[device.index] = handle, stream
    return handle


def record(work: Callable[[], None], device: torch.device, lasting: bool = False) -> Callable[[], None]:
    """Record the kernels that `work` launches, without running them. Calling the result runs them.

    `torch.cuda.graph` cannot serve: for every graph it waits for the device and empties the allocator's cache.

    Graphs that come and go should be `lasting`, and then share a pool that outlives them. No later allocation can use a
    dead pool, and torch returns one to the driver only when its cache is emptied.
    """
    with torch.cuda.device(device), without_device_waits(), _without_collection():
        try:
            return _record_any(work, device, lasting).replay
        except torch.OutOfMemoryError:
            pass
        # The allocator cannot return its cached blocks to the driver during a capture.
        torch.cuda.empty_cache()
        return _record_any(work, device, lasting).replay


def _record_any(work: Callable[[], None], device: torch.device, lasting: bool) -> Graph:
    """Lasting graphs are captured at any time, so they spare other threads' random operators unless they hold one."""
    if lasting and driver.is_needed():
        try:
            return _record(driver.DriverGraph(), work, device, lasting)
        except RuntimeError as error:
            if driver.REFUSES_RANDOM not in str(error):
                raise
    return _record(torch.cuda.CUDAGraph(), work, device, lasting)


def _record(graph: Graph, work: Callable[[], None], device: torch.device, lasting: bool) -> Graph:
    # The two kinds share no pool, since torch's graphs also count its users in the allocator of pinned memory.
    key = device.index, lasting, isinstance(graph, driver.DriverGraph)
    if key not in _arenas:
        _arenas[key] = _Arena(device)
    arena = _arenas[key]
    # A pool's handle dies with its last graph, so one of those is held until this graph has joined.
    sibling = next(iter(arena.graphs), None)
    pool = torch.cuda.graph_pool_handle() if sibling is None else sibling.pool()
    with _on(arena.stream):
        _begin(graph, pool)
        try:
            work()
        except BaseException:
            with suppress(RuntimeError):  # the first error says more
                _end(graph, pool, device, key)
                if lasting and arena.anchor is None:  # never replayed, but each failure would leave a dead pool
                    arena.graphs.add(graph)
                    arena.anchor = graph
                else:
                    graph.reset()
            raise
        _end(graph, pool, device, key)
    arena.graphs.add(graph)
    if lasting and arena.anchor is None:
        arena.anchor = graph
    return graph


def _begin(graph: Graph, pool: Any) -> None:
    # The generator's seed and offset are tensors that the first living graph allocates and each later one fills. They
    # must not be inference tensors, unless a graph of someone else's has already made them so.
    try:
        with torch.inference_mode(False):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    except RuntimeError as error:
        if "inference tensor" not in str(error):
            raise
        with torch.inference_mode():
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")


def _end(graph: Graph, pool: Any, device: torch.device, key: Hashable) -> None:
    try:
        _end_quietly(graph)
    except RuntimeError:
        del _arenas[key]  # no other capture may use that pool
        if not isinstance(graph, driver.DriverGraph):
            _recover(graph, pool, device)
        raise


def _end_quietly(graph: Graph) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # as a piece that only takes views is
        graph.capture_end()


def _recover(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> None:
    """When CUDA aborts a capture, torch 2.11 leaves its allocators and its generator believing that it goes on."""
    _aborted.append(graph)
    with suppress(RuntimeError):  # later versions have done this themselves
        torch_compat.end_allocate_to_pool(device.index, pool)
        torch_compat.release_pool(device.index, pool)
    # Only the end of a sound capture resets the generator.
    empty = torch.cuda.CUDAGraph()
    _begin(empty, torch.cuda.graph_pool_handle())
    _end_quietly(empty)


@contextmanager
def _on(stream: torch.cuda.Stream) -> Iterator[None]:
    """Beginning a capture writes the generator's tensors, so the two streams are ordered on both sides of it."""
    caller = torch.cuda.current_stream()
    stream.wait_stream(caller)
    with torch.cuda.stream(stream):
        yield
    caller.wait_stream(stream)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Destroying a graph, as a collection might, aborts the capture under way."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
