"""The format of docs/det.md in Python's exact numbers, and what the tests of `det` share."""

import math
from fractions import Fraction

import torch

from harness import DEVICE, mamba3

det = mamba3.det
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def draw(*shape, dtype=torch.float32, octaves=0, seed=0, device=DEVICE):
    """Standard normal values, each times a power of two up to 2^±octaves."""
    generator = torch.Generator().manual_seed(seed + sum(shape))
    x = torch.randn(shape, generator=generator, dtype=torch.float64)
    return (x * 2.0 ** torch.randint(-octaves, octaves + 1, shape, generator=generator).double()).to(dtype).to(device)


def awkward(rows, K, dtype, seed=0, device=DEVICE):
    """Each block of a row has a scale from all of the dtype's range. The first rows hold its extremes."""
    info, generator = torch.finfo(dtype), torch.Generator().manual_seed(seed)
    low, high = math.log2(info.tiny * info.eps), math.log2(info.max) - 3
    scales = (low + (high - low) * torch.rand(rows, -(-K // 1024), generator=generator).double()).exp2()
    x = draw(rows, K, dtype=torch.float64, seed=seed, device="cpu")
    x[4:] *= scales.repeat_interleave(1024, 1)[4:, :K]
    x[0] = x[0].sign() * info.max
    x[1] = (3 * x[1]).round() * (info.tiny * info.eps)
    x[2, :1024] = 0
    x[3] = x[3].clamp(-127 / 128, 127 / 128)
    return x.to(dtype).to(device)


def assert_bits(got, want):
    """Of a tensor or a state. NaN equals itself, and the two zeros differ."""
    got, want = ((x,) if isinstance(x, torch.Tensor) else x for x in (got, want))
    for a, b in zip(got, want, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
        torch.testing.assert_close(a.detach().view(integer).cpu(), b.detach().view(integer).cpu(), rtol=0, atol=0)


def shards(x, w, cuts):
    edges = [0, *cuts, x.shape[1]]
    return [det.det_gemm_partial(x[:, a:b], w[:, a:b]) for a, b in zip(edges, edges[1:], strict=False)]


def to_float(value):
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def _blocks(row):
    """(e, digits) for each block, with e = None for one of zeros."""
    count = 5 if row.dtype == torch.float64 else 4
    for block in row.cpu().split(1024):
        values = block.tolist()
        fraction, e = math.frexp(max(map(abs, values)))
        e += fraction > 127 / 128
        rest, digits = torch.tensor([round(math.ldexp(v, 8 * count - 1 - e)) for v in values]), []
        for _ in range(count):
            digits.insert(0, (rest + 128) % 256 - 128)
            rest = (rest - digits[0]) // 256
        assert not rest.any()
        yield e if fraction else None, digits


def _result(x_blocks, w_blocks):
    terms = []
    for (ex, xs), (ew, ws) in zip(x_blocks, w_blocks, strict=True):
        if ex is not None and ew is not None:
            pairs = [(a, b, 4 - i - j) for i, a in enumerate(xs) for j, b in enumerate(ws) if i + j <= 4]
            terms.append((sum(int(a @ b) * 256**place for a, b, place in pairs), ex + ew - 46 + 2240))
    level = max((position // 32 for _, position in terms), default=0)
    bins = [sum((1 if V > 0 else -1) * ((abs(V) << p >> 32 * (level + j)) % 2**32) for V, p in terms) for j in range(3)]
    return bins, 4 * level


def state_of(x, w):
    """For finite inputs."""
    xs, ws = ([list(_blocks(row)) for row in factor] for factor in (x, w))
    bins, tags = zip(*(_result(a, b) for a in xs for b in ws), strict=True)
    return torch.tensor(bins).view(len(x), len(w), 3), torch.tensor(tags, dtype=torch.int32).view(len(x), len(w))


def value_of(bins, tags):
    def one(bins, tag):
        if tag % 4:
            return [math.inf, -math.inf, math.nan][tag % 4 - 1]
        integer = sum(b << 32 * j for j, b in enumerate(bins))
        return to_float(Fraction(float(integer)) * Fraction(2) ** (32 * (tag // 4) - 2240))

    values = list(map(one, bins.view(-1, 3).tolist(), tags.flatten().tolist()))
    return torch.tensor(values, dtype=torch.float64).view(tags.shape)
