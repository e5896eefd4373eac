"""Whole states: the sum of two, and the value of one. All tensors are contiguous."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch
from .. import format
from ..format import State, new_state
from .bins import FLAG_BITS, FLAGS, load_raised, rounded, store_bins

RESULTS = 256  # two a thread, so that a warp's three strided loads meet in L1


def merge(bins: Tensor, tags: Tensor, other_bins: Tensor, other_tags: Tensor) -> State:
    state, count = new_state(tags, *tags.shape), tags.numel()
    launch(_merge, cdiv(count, RESULTS), bins, tags, other_bins, other_tags, *state, count, RESULTS)
    return state


def finalize(bins: Tensor, tags: Tensor, step: int = format.BIN_BITS, origin: int = format.ORIGIN) -> Tensor:
    """The low bin's unit is 2^(step · level - origin)."""
    y, count = torch.empty_like(tags, dtype=torch.float64, memory_format=torch.contiguous_format), tags.numel()
    launch(_finalize, cdiv(count, RESULTS), bins, tags, y, count, step, origin, RESULTS, fuse=False)
    return y


@triton.jit(do_not_specialize=["count"])
def _merge(
    a_bins: tl.tensor,
    a_tags: tl.tensor,
    b_bins: tl.tensor,
    b_tags: tl.tensor,
    bins: tl.tensor,
    tags: tl.tensor,
    count: tl.tensor,
    RESULTS: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * RESULTS + tl.arange(0, RESULTS)
    a, b = tl.load(a_tags + i, mask=i < count, other=0), tl.load(b_tags + i, mask=i < count, other=0)
    level = tl.maximum(a, b) >> FLAG_BITS
    a_low, a_middle, a_high = load_raised(a_bins, i, level - (a >> FLAG_BITS), i < count)
    b_low, b_middle, b_high = load_raised(b_bins, i, level - (b >> FLAG_BITS), i < count)
    store_bins(bins, i, a_low + b_low, a_middle + b_middle, a_high + b_high, i < count)
    tl.store(tags + i, level << FLAG_BITS | (a | b) & FLAGS, mask=i < count)


@triton.jit(do_not_specialize=["count", "step", "origin"])
def _finalize(
    bins: tl.tensor,
    tags: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    step: tl.tensor,
    origin: tl.tensor,
    RESULTS: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * RESULTS + tl.arange(0, RESULTS)
    tag = tl.load(tags + i, mask=i < count, other=0)
    low, middle, high = load_raised(bins, i, tl.zeros_like(tag), i < count)
    tl.store(y + i, rounded(low, middle, high, (tag >> FLAG_BITS) * step - origin, tag), mask=i < count)
