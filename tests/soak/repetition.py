"""Repeats a call, and counts the repeats in which each result has other bits than it had the first time.

On a GPU the call and the comparison are one CUDA graph, so the card never waits for the host.
"""

from collections import deque
from contextlib import nullcontext

import pytest
import torch

from harness import DEVICE, GPU, poisoned
from recording import replayed


class Queue:
    """Launches work on a stream, with at most `depth` launches unfinished."""

    def __init__(self, launch, stream, depth):
        self.launch, self.stream, self.depth, self.events = launch, stream, depth, deque()

    def unfinished(self):
        while self.events and self.events[0].query():
            self.events.popleft()
        return len(self.events)

    def offer(self):
        """Launches once if there is room, and returns whether it did."""
        if self.unfinished() >= self.depth:
            return False
        with torch.cuda.stream(self.stream):
            self.launch()
        self.events.append(self.stream.record_event())
        return True


def other_work():
    """A function that launches about a millisecond of matrix products and copies.

    Each is short, because a kernel under test may have to wait for a whole one. Together the copies exceed L2.
    """
    a, b = torch.randn(2, 2048, 1024, dtype=torch.bfloat16, device=DEVICE)
    sources, copies = torch.zeros(2, 8, 2**25, dtype=torch.uint8, device=DEVICE)
    product = a.new_empty(2048, 2048)

    def work():
        for source, copy in [*zip(sources, copies, strict=True)] * 4:
            torch.mm(a, b.T, out=product)
            copy.copy_(source)
        return a, b, sources, copies, product  # they must live as long as the graph

    return replayed(work)


def repeat_beside(launch, repeats):
    """Other work keeps a second stream busy from before the first repeat until the last has finished."""
    ours, theirs = Queue(launch, torch.cuda.Stream(), 4), Queue(other_work(), torch.cuda.Stream(), 8)
    torch.cuda.synchronize()
    while repeats or ours.unfinished():
        theirs.offer()
        if repeats and ours.offer():
            repeats -= 1
    torch.cuda.synchronize()


def differ(got, want):
    """Whether any bit differs, as a tensor on the device. It reads both in memory order, by 8 bytes if it can."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    order = sorted(range(want.dim()), key=want.stride, reverse=True)
    got, want = (x.permute(order).contiguous().view(-1).view(torch.uint8) for x in (got, want))
    if all(size % 8 == 0 for size in (len(want), got.storage_offset(), want.storage_offset())):
        got, want = got.view(torch.int64), want.view(torch.int64)
    return (got != want).any()


def count_differences(call, repeats, beside=False, poison=False):
    """For each result of `call`, a dictionary of tensors, the number of repeats that differ from the first call.

    A repeat gets the memory of the one before, where a value that is read too early, or never written, is still right.
    `poison` fills every allocation with NaN first.
    """
    want = call()
    for name, x in want.items():
        assert x.any() and not x.isnan().any(), f"{name} would hide a difference"
    counts = torch.zeros(len(want), dtype=torch.int64, device=DEVICE)

    def compare():
        with poisoned() if poison else nullcontext():
            got = call()
        counts.add_(torch.stack([differ(got[name], x) for name, x in want.items()]))

    launch = replayed(compare) if GPU else compare
    counts.zero_()  # of the capture's warm-up
    if beside:
        repeat_beside(launch, repeats)
    else:
        for _ in range(repeats):
            launch()
    return dict(zip(want, counts.tolist(), strict=True))


def assert_repeats(call, repeats, beside=False, poison=False):
    counts = count_differences(call, repeats, beside, poison)
    if lines := [f"{name:20} {count} of {repeats}" for name, count in counts.items() if count]:
        pytest.fail("calls whose bits differ from the first call's:\n" + "\n".join(lines), pytrace=False)
