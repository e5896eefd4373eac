"""Device functions on the three bins of a result, which travel as `low`, `middle` and `high`."""

import triton
import triton.language as tl

from .. import format

BINS = tl.constexpr(format.BINS)
BIN_BITS = tl.constexpr(format.BIN_BITS)
BIN_MASK = tl.constexpr(format.BIN_MASK)
BLOCK = tl.constexpr(format.BLOCK)
FLAG_BITS = tl.constexpr(format.FLAG_BITS)
FLAGS = tl.constexpr(format.FLAGS)
MINUS = tl.constexpr(format.MINUS)
PLUS = tl.constexpr(format.PLUS)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    """16-bit floats as float32."""
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    return x


@triton.jit
def power(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def spread(size: tl.tensor, negative: tl.tensor, shift: tl.tensor) -> tuple[tl.tensor, ...]:
    """±size · 2^shift, cut towards zero. shift ≤ BIN_BITS."""
    low = (size << tl.maximum(shift, 0).to(tl.int64)) >> tl.minimum(tl.maximum(-shift, 0), 63).to(tl.int64)
    rest = size >> tl.minimum(BIN_BITS - shift, 63).to(tl.int64)
    sign = tl.where(negative, -1, 1).to(tl.int64)
    return sign * (low & BIN_MASK), sign * (rest & BIN_MASK), sign * (rest >> BIN_BITS)


@triton.jit
def load_raised(bins: tl.tensor, index: tl.tensor, rise: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    """The bins at `rise` levels above their own. Those that fall out are dropped, with no carry."""
    bins += index * BINS + rise
    low = tl.load(bins, mask=mask & (rise < 3), other=0)
    middle = tl.load(bins + 1, mask=mask & (rise < 2), other=0)
    return low, middle, tl.load(bins + 2, mask=mask & (rise < 1), other=0)


@triton.jit
def store_bins(
    bins: tl.tensor, index: tl.tensor, low: tl.tensor, middle: tl.tensor, high: tl.tensor, mask: tl.tensor
) -> None:
    bins += index * BINS
    tl.store(bins, low, mask=mask)
    tl.store(bins + 1, middle, mask=mask)
    tl.store(bins + 2, high, mask=mask)


@triton.jit
def rounded(low: tl.tensor, middle: tl.tensor, high: tl.tensor, exponent: tl.tensor, flags: tl.tensor) -> tl.tensor:
    """The bins' integer, rounded to 53 bits, times 2^exponent."""
    middle += low >> BIN_BITS
    high += middle >> BIN_BITS
    low &= BIN_MASK
    middle &= BIN_MASK
    # Two float64 hold 106 bits, and their sum rounds once. Of a longer integer's low bin, only "not zero" matters.
    long = tl.abs(high) >= 2**41
    low = tl.where(long, middle | (low != 0).to(tl.int64), low)
    middle = tl.where(long, high & BIN_MASK, middle)
    high = tl.where(long, high >> BIN_BITS, high)
    value = (high << 11 | middle >> 21).to(tl.float64) * 2.0**53
    value += ((middle & (2**21 - 1)) << BIN_BITS | low).to(tl.float64)
    exponent += tl.where(long, BIN_BITS, 0)
    first = tl.minimum(tl.maximum(exponent, -1022), 1023)
    value = value * power(first) * power(tl.minimum(tl.maximum(exponent - first, -1022), 1023))
    # As bits, so that every device writes the same NaN.
    flags &= FLAGS
    special = tl.where(flags == PLUS, 0x7FF0, tl.where(flags == MINUS, -0x10, 0x7FF8)).to(tl.int64) << 48
    return tl.where(flags == 0, value.to(tl.int64, bitcast=True), special).to(tl.float64, bitcast=True)
