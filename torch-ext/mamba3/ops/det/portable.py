"""The format in PyTorch, for any device that has float64.

Its matrix products are of integers whose sums stay below 2^53, so neither their order nor fusion can change a bit.
Autocast and TF32 leave float64 alone.
"""

import math

import torch
from torch import Tensor

from . import format
from .format import BIN_BITS, BIN_MASK, BINS, BLOCK, DIAGONALS, FLAG_BITS, FLAGS, MINUS, PLUS, State, new_state

PIECE = 2**22  # elements that `total` takes at once, which bounds its temporaries


def gemm(x: Tensor, w: Tensor) -> Tensor:
    return finalize(*partial(x, w))


def partial(x: Tensor, w: Tensor) -> State:
    bins, tags = (part.zero_() for part in new_state(x, x.shape[0], w.shape[0]))
    for k in range(0, x.shape[1] if tags.numel() else 0, BLOCK):
        block = _block_state(x[:, k : k + BLOCK], w[:, k : k + BLOCK])
        bins, tags = merge(bins, tags, *block) if k else block
    return bins, tags


def merge(bins: Tensor, tags: Tensor, other_bins: Tensor, other_tags: Tensor) -> State:
    level = torch.maximum(tags, other_tags) >> FLAG_BITS
    return _raised(bins, tags, level) + _raised(other_bins, other_tags, level), _tags(level, tags | other_tags)


def finalize(bins: Tensor, tags: Tensor) -> Tensor:
    return _rounded(bins, (tags >> FLAG_BITS) * BIN_BITS - format.ORIGIN, tags)


def total(x: Tensor) -> Tensor:
    """(A, n, B) to (A, B)."""
    A, n, B = x.shape
    bins, flags = (part.zero_() for part in new_state(x, A, B))
    level = torch.ones_like(flags)
    pieces = x.split(max(PIECE // (A * B), 1), 1) if x.numel() else ()
    for piece in pieces:
        level = torch.maximum(level, _finite(piece).abs().amax(1).view(torch.int64) >> 52)
        flags |= PLUS * ~(piece < math.inf).all(1) | MINUS * ~(piece > -math.inf).all(1)
    for piece in pieces:
        bits = _finite(piece).view(torch.int64)
        field = (bits >> 52) & 0x7FF
        size = (bits & (2**52 - 1)) | (field.sign() << 52)
        bins += _spread(size * bits.sign(), field.clamp(min=1) - level[:, None] + BIN_BITS).sum(1)
    return _rounded(bins, level - format.SUM_ORIGIN, flags)


def _block_state(x: Tensor, w: Tensor) -> State:
    (x_digits, ex), (w_digits, ew) = _digits(x), _digits(w)
    # Digit i of x meets a prefix of w's digits. Four of those make a factor that keeps the sums exact.
    prefixes = [w_digits[0]]
    for digit in w_digits[1:4]:
        prefixes.append(torch.add(digit, prefixes[-1], alpha=256))
    V = x.new_zeros((x.shape[0], w.shape[0]), dtype=torch.int64)
    for i, digit in enumerate(x_digits):
        j = min(DIAGONALS - 1 - i, 3)
        V += (digit @ prefixes[j].T).long() << 8 * (DIAGONALS - 1 - i - j)
    if len(w_digits) == 5:
        V += (x_digits[0] @ w_digits[4].T).long()
    position = (ex[:, None] + ew + format.TERM_POSITION).clamp(min=0)
    return _spread(V, position % BIN_BITS), _tags(position // BIN_BITS, _flags(x, w))


def _digits(x: Tensor) -> tuple[list[Tensor], Tensor]:
    """A block (rows, k) as float64 digits from -128 to 127, the highest first, and each row's e."""
    count, x = format.digit_count(x.dtype), _finite(x)
    peak = x.abs().amax(1).view(torch.int64)
    subnormal = peak < 2**52
    normal = torch.where(subnormal, peak.double().view(torch.int64), peak)
    e = ((normal + (2**46 - 1)) >> 52) - 1022 - 1074 * subnormal  # the carry is for a peak over 127/128 · 2^e
    shift = torch.where(peak == 0, 0, 8 * count - 1 - e)[:, None]
    rest = (x * _power(shift >> 1)).mul_(_power(shift - (shift >> 1))).round_()
    digits = []
    for _ in range(count - 1):
        higher = (rest + 128).mul_(1 / 256).floor_()
        digits.append(rest.sub_(higher, alpha=256))
        rest = higher
    return [rest, *reversed(digits)], torch.where(peak == 0, format.NO_SCALE, e)


def _flags(x: Tensor, w: Tensor) -> Tensor:
    """Each value that is not finite votes with the sign of its product. Only a unanimous vote gives an infinity."""
    if x.is_cpu and math.isfinite(x.sum(dtype=torch.float64) + w.sum(dtype=torch.float64)):
        return x.new_zeros((), dtype=torch.int32)  # elsewhere, asking would stop the host
    x_sign, w_sign = ((v > 0).double() - (v < 0).double() for v in (x, w))
    votes = (x_sign * x.isinf()) @ w_sign.T + x_sign @ (w_sign * w.isinf()).T
    voters = (~x.isfinite()).sum(1)[:, None] + (~w.isfinite()).sum(1)
    return PLUS * (votes != -voters) | MINUS * (votes != voters)


def _spread(V: Tensor, shift: Tensor) -> Tensor:
    """V · 2^shift, cut towards zero, over the bins on a new last axis. shift ≤ BIN_BITS."""
    size = V.abs()
    low = (size << shift.clamp(min=0)) >> (-shift).clamp(0, 63)
    rest = size >> (BIN_BITS - shift).clamp(max=63)
    return torch.stack((low & BIN_MASK, rest & BIN_MASK, rest >> BIN_BITS), -1).mul_(V.sign()[..., None])


def _raised(bins: Tensor, tags: Tensor, level: Tensor) -> Tensor:
    """The bins at a level no lower than their own. Those that fall out are dropped, with no carry."""
    source = (level - (tags >> FLAG_BITS))[..., None] + torch.arange(BINS, device=bins.device)
    return bins.gather(-1, source.clamp(max=BINS - 1)).masked_fill_(source >= BINS, 0)


def _rounded(bins: Tensor, exponent: Tensor, flags: Tensor) -> Tensor:
    """The bins' integer, rounded to 53 bits, times 2^exponent."""
    low, middle, high = bins.unbind(-1)
    middle = middle + (low >> BIN_BITS)
    low, middle, high = low & BIN_MASK, middle & BIN_MASK, high + (middle >> BIN_BITS)
    # Two float64 hold 106 bits, and their sum rounds once. Of a longer integer's low bin, only "not zero" matters.
    long = high.abs() >= 2**41
    low = torch.where(long, middle | low.sign(), low)
    middle = torch.where(long, high & BIN_MASK, middle)
    high = torch.where(long, high >> BIN_BITS, high)
    value = (high << 11 | middle >> 21).double() * 2.0**53 + ((middle & (2**21 - 1)) << BIN_BITS | low).double()
    exponent = exponent + BIN_BITS * long
    first = exponent.clamp(-1022, 1023)
    value = value * _power(first) * _power((exponent - first).clamp(-1022, 1023))
    for flag, special in ((PLUS, math.inf), (MINUS, -math.inf), (FLAGS, math.nan)):
        value = value.masked_fill(flags & FLAGS == flag, special)
    return value


def _tags(level: Tensor, flags: Tensor) -> Tensor:
    return (level << FLAG_BITS | flags & FLAGS).int()


def _finite(x: Tensor) -> Tensor:
    return x.double().nan_to_num(0.0, 0.0, 0.0)


def _power(exponent: Tensor) -> Tensor:
    return ((exponent.long() + 1023) << 52).view(torch.float64)
