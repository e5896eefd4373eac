"""`det_sum`: one pass finds each sum's largest exponent, and another adds the elements into bins under it."""

import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch
from ..format import SUM_ORIGIN, new_state
from .bins import BIN_BITS, BINS, FLAG_BITS, INFINITY, MINUS, PLUS, spread, widened
from .states import finalize

LONG = 512
# (terms, sums) read at once: four elements a thread, each with three int64 of its own.
ALONG, ACROSS = (LONG, 1), (16, 32)
STEPS = 16  # tiles a program, which share one set of atomics


def total(x: Tensor) -> Tensor:
    """(A, n, B) to A · B sums."""
    if x.shape[2] == 1:
        x = x.permute(2, 1, 0)  # so that a tile can hold several short sums
    A, n, B = x.shape
    bins, tags = (part.zero_() for part in new_state(x, A, B))
    terms, sums = ALONG if n >= LONG // 2 and (x.stride(1) == 1 or B < 4) else ACROSS
    programs = A * cdiv(B, sums) * cdiv(n, STEPS * terms)
    for adding in (False, True):
        launch(_sweep, programs, x, *x.stride(), bins, tags, n, B, adding, terms, sums, STEPS, fuse=False)
    return finalize(bins, tags, 1, SUM_ORIGIN)


@triton.jit(do_not_specialize=["a_stride", "n", "B"])
def _sweep(
    x: tl.tensor,
    a_stride: tl.tensor,
    i_stride: tl.tensor,
    b_stride: tl.tensor,
    bins: tl.tensor,
    tags: tl.tensor,
    n: tl.tensor,
    B: tl.tensor,
    ADDING: tl.constexpr,
    TERMS: tl.constexpr,
    SUMS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    across, pieces = tl.cdiv(B, SUMS), tl.cdiv(n, STEPS * TERMS)
    b = (tl.program_id(0) % across).to(tl.int64) * SUMS + tl.arange(0, SUMS)
    first = tl.program_id(0) // across % pieces * (STEPS * TERMS)
    a = (tl.program_id(0) // across // pieces).to(tl.int64)
    x += a * a_stride + b[None, :] * b_stride
    index = a * B + b

    fields = tl.zeros((TERMS, SUMS), tl.int32)
    flags = fields
    low = tl.zeros((TERMS, SUMS), tl.int64)
    middle, high = low, low
    if ADDING:  # other programs change only the flags meanwhile
        level = tl.maximum(tl.load(tags + index, mask=b < B, other=0)[None, :] >> FLAG_BITS, 1)
    for step in range(tl.cdiv(tl.minimum(n - first, STEPS * TERMS), TERMS)):
        i = (first + step * TERMS + tl.arange(0, TERMS))[:, None]
        value = widened(tl.load(x + i.to(tl.int64) * i_stride, mask=(i < n) & (b < B)[None, :], other=0.0))
        bits = tl.where(tl.abs(value) < INFINITY, value, 0.0).to(tl.float64).to(tl.int64, bitcast=True)
        field = (bits >> 52).to(tl.int32) & 0x7FF
        if ADDING:
            size = (bits & (2**52 - 1)) | (tl.minimum(field, 1).to(tl.int64) << 52)
            p, q, r = spread(size, bits < 0, tl.maximum(field, 1) - level + BIN_BITS)
            low, middle, high = low + p, middle + q, high + r
            flags |= tl.where(value < INFINITY, 0, PLUS) | tl.where(value > -INFINITY, 0, MINUS)
        else:
            fields = tl.maximum(fields, field)

    if ADDING:
        tl.atomic_add(bins + index * BINS, tl.sum(low, 0), mask=b < B, sem="relaxed")
        tl.atomic_add(bins + index * BINS + 1, tl.sum(middle, 0), mask=b < B, sem="relaxed")
        tl.atomic_add(bins + index * BINS + 2, tl.sum(high, 0), mask=b < B, sem="relaxed")
        found = tl.max(flags & PLUS, 0) | tl.max(flags & MINUS, 0)
        tl.atomic_or(tags + index, found, mask=(b < B) & (found != 0), sem="relaxed")
    else:
        tl.atomic_max(tags + index, tl.maximum(tl.max(fields, 0), 1) << FLAG_BITS, mask=b < B, sem="relaxed")
