"""A factor as int8 digits. A program reads some rows of one block twice: for their scales, then to cut them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch
from .. import format
from .bins import BLOCK, INFINITY, power, widened

NO_SCALE = tl.constexpr(format.NO_SCALE)

# (rows, columns) read at once: 16 elements a thread, in runs of 128 bytes or more along the contiguous axis.
ALONG_K, ACROSS_K = (4, 512), (32, 64)
PADDING = 128  # K is padded with zeros to a multiple of this, and so of every kernel's step


class Factor(NamedTuple):
    digits: Tensor  # (rows, K / step, count, step) int8, the highest first: one step of a row is contiguous
    signs: Tensor  # (rows, K) int8: ±1 if finite, ±2 if infinite, 0 for zero and NaN
    scales: Tensor  # (blocks, rows) int32: e
    specials: Tensor  # (blocks, rows) int32: how many values are not finite

    def rows(self, chosen: slice) -> "Factor":
        return Factor(self.digits[chosen], self.signs[chosen], self.scales[:, chosen], self.specials[:, chosen])


def cut(x: Tensor, step: int) -> Factor:
    rows, K = x.shape
    padded, blocks, count = cdiv(K, PADDING) * PADDING, cdiv(K, format.BLOCK), format.digit_count(x.dtype)
    factor = Factor(
        x.new_empty((rows, padded // step, count, step), dtype=torch.int8),
        x.new_empty((rows, padded), dtype=torch.int8),
        x.new_empty((blocks, rows), dtype=torch.int32),
        x.new_empty((blocks, rows), dtype=torch.int32),
    )
    height, _ = tile = ACROSS_K if x.stride(0) == 1 and x.stride(1) != 1 else ALONG_K
    programs = cdiv(rows, height) * blocks
    launch(_cut, programs, x, *x.stride(), *factor, rows, K, padded, count, step, *tile, fuse=False, num_stages=1)
    return factor


@triton.jit(do_not_specialize=["rows"])
def _cut(
    x: tl.tensor,
    row_stride: tl.tensor,
    k_stride: tl.tensor,
    digits: tl.tensor,
    signs: tl.tensor,
    scales: tl.tensor,
    specials: tl.tensor,
    rows: tl.tensor,
    K: tl.tensor,
    padded: tl.tensor,
    COUNT: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(K, BLOCK)
    block = tl.program_id(0) % blocks
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = (row < rows)[:, None]
    x += row[:, None] * row_stride
    first, end = block * BLOCK, tl.minimum(block * BLOCK + BLOCK, padded)

    peaks = widened(tl.zeros((ROWS, COLUMNS), x.dtype.element_ty))
    counts = tl.zeros((ROWS, COLUMNS), tl.int32)
    for start in range(first, end, COLUMNS):
        k = (tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS))[None, :]
        size = tl.abs(widened(tl.load(x + k.to(tl.int64) * k_stride, mask=present & (k < K), other=0.0)))
        peaks = tl.maximum(peaks, tl.where(size < INFINITY, size, 0.0))
        counts += tl.where(size < INFINITY, 0, 1)
    peak = tl.max(peaks, 1).to(tl.float64).to(tl.int64, bitcast=True)
    subnormal = peak < 2**52
    normal = tl.where(subnormal, peak.to(tl.float64).to(tl.int64, bitcast=True), peak)
    # The carry is for a peak over 127/128 · 2^e.
    e = ((normal + (2**46 - 1)) >> 52).to(tl.int32) - tl.where(subnormal, 1022 + 1074, 1022)
    tl.store(scales + block.to(tl.int64) * rows + row, tl.where(peak == 0, NO_SCALE, e), mask=row < rows)
    tl.store(specials + block.to(tl.int64) * rows + row, tl.sum(counts, 1), mask=row < rows)

    shift = tl.where(peak == 0, 0, 8 * COUNT - 1 - e)[:, None]
    for start in range(first, end, COLUMNS):
        k = (tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS))[None, :]
        value = widened(tl.load(x + k.to(tl.int64) * k_stride, mask=present & (k < K), other=0.0))
        kept = present & (k < padded)
        sign = (tl.where(value > 0, 1, 0) - tl.where(value < 0, 1, 0)) * tl.where(tl.abs(value) < INFINITY, 1, 2)
        tl.store(signs + row[:, None] * padded + k, sign.to(tl.int8), mask=kept)
        scaled = tl.where(tl.abs(value) < INFINITY, value, 0.0).to(tl.float64) * power(shift >> 1)
        # Adding 1.5 · 2^52 leaves the nearest integer in the low bits. 128 more in each byte makes the digits signed.
        biased = (scaled * power(shift - (shift >> 1)) + 1.5 * 2.0**52).to(tl.int64, bitcast=True) + 0x8080808080
        places = digits + row[:, None] * padded * COUNT + (k // STEP * (COUNT * STEP) + k % STEP)
        for i in tl.static_range(COUNT):
            tl.store(places + i * STEP, ((biased >> 8 * (COUNT - 1 - i)) ^ 128).to(tl.int8), mask=kept)
