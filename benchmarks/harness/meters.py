"""Time and memory of a call that is already warm. Times are in ms."""

import functools
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]

BUDGET_MS = 40  # for one figure; the default run has over a hundred
MIN_REPEATS, MAX_REPEATS = 5, 50
FLUSH_BYTES = 256 * 2**20  # several times any GPU's L2 cache
PROFILED_CALLS = 5


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def wall_ms(call: Call, device: torch.device) -> float:
    """One call, from an idle device to an idle device."""
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return (time.perf_counter() - start) * 1e3


def _repeats(call: Call, device: torch.device) -> int:
    return min(max(int(BUDGET_MS / wall_ms(call, device)), MIN_REPEATS), MAX_REPEATS)


def _events(count: int) -> list[torch.cuda.Event]:
    return [torch.cuda.Event(enable_timing=True) for _ in range(count)]


def eager_ms(call: Call, device: torch.device) -> float:
    """The median period of calls made back to back: the host's time or the GPU's, whichever is longer."""
    repeats = _repeats(call, device)
    if device.type != "cuda":
        return statistics.median(wall_ms(call, device) for _ in range(repeats))
    marks = _events(repeats + 1)
    for mark in marks:
        call()
        mark.record()
    synchronize(device)
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(marks))


def cold_cache_ms(call: Call, device: torch.device) -> float:
    """The median GPU time of a call that finds nothing in L2, which is what `triton.testing.do_bench` takes."""
    flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device=device)
    repeats = _repeats(call, device)
    spans = list(zip(_events(repeats), _events(repeats), strict=True))
    for start, end in spans:
        flush.zero_()
        start.record()
        call()
        end.record()
    synchronize(device)
    return statistics.median(start.elapsed_time(end) for start, end in spans)


def graph_ms(call: Call, device: torch.device) -> float:
    """`cold_cache_ms` of the call's CUDA graph, which leaves the host out. Not for the default stream."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        call()
    graph.replay()  # the first replay uploads the graph
    return cold_cache_ms(graph.replay, device)


@functools.cache
def copy_ms(moved: int, device: torch.device) -> float:
    """`graph_ms` of a copy that reads and writes `moved` bytes in all."""
    source = torch.randn(moved // 8, device=device)
    target = torch.empty_like(source)
    return graph_ms(lambda: target.copy_(source), device)


def peak_mib(call: Call) -> float:
    """The most GPU memory allocated during the call, its results included, above what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def kernel_ms(call: Call, device: torch.device, calls: int = PROFILED_CALLS) -> dict[str, float]:
    """Each GPU kernel's time in one call, longest first. On a CPU, each operator's.

    Where kernels overlap, that time counts for the one that started first.
    """
    on_gpu = device.type == "cuda"
    synchronize(device)
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        for _ in range(calls):
            call()
        synchronize(device)
    totals: defaultdict[str, float] = defaultdict(float)
    counted = 0.0  # up to this time
    for event in sorted(profiler.events() or [], key=lambda event: event.time_range.start):
        if not on_gpu:
            totals[event.name] += event.self_cpu_time_total
        elif event.device_type == DeviceType.CUDA:
            start, counted = max(event.time_range.start, counted), max(event.time_range.end, counted)
            totals[event.name] += counted - start
    return {name: us / 1e3 / calls for name, us in sorted(totals.items(), key=lambda item: -item[1])}


def host_us(call: Call, device: torch.device) -> float:
    """The host's time for one call, in µs. Bursts are too short to fill the GPU's queue, so the host never waits."""
    calls, bursts = 20, 15
    times = []
    for _ in range(bursts):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls * 1e6)
    synchronize(device)
    return statistics.median(times)
