"""`det_sum` against exact sums."""

import math
from fractions import Fraction

import pytest
import torch

from det_oracle import DTYPES, assert_bits, awkward, det, draw, to_float
from harness import DEVICE, GPU, mamba3


def shuffled(x, seed=0):
    return x[..., torch.randperm(x.shape[-1], generator=torch.Generator().manual_seed(seed))]


@pytest.mark.kernels_ci
def test_any_permutation_gives_fsum():
    x = draw(3, 100_000, octaves=15)
    want = torch.tensor([math.fsum(row) for row in x.tolist()], dtype=torch.float64)
    for seed in range(3):
        assert_bits(det.det_sum(shuffled(x, seed), -1), want)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_bound_over_the_whole_range(form, dtype):
    x = awkward(7, 1100, dtype)
    x[0] = x[0, 0].abs() * torch.tensor([1, -1], device=DEVICE).repeat(550)
    x[0, -1] = 0  # the sum is the largest float, though partial sums overflow
    x[6] = draw(1100, dtype=dtype, octaves=10 if dtype == torch.float16 else 60)
    got = det.det_sum(x, 1)
    assert_bits(det.det_sum(shuffled(x).T.contiguous(), 0) if dtype.itemsize > 2 else det.det_sum(shuffled(x), 1), got)
    assert_bits(got, mamba3.ops.det.portable.total(x.cpu()[..., None])[:, 0])
    for y, row in zip(got.tolist(), x.tolist(), strict=True):
        exact = sum(map(Fraction, row))
        if math.isinf(y):
            assert y == to_float(exact)
        else:
            assert abs(Fraction(y) - exact) <= 1100 * Fraction(max(map(abs, row))) / 2**84 + abs(Fraction(y)) / 2**53


def test_special_values_and_cancellation(form):
    inf, nan, largest, least = math.inf, math.nan, torch.finfo(torch.float64).max, 5e-324
    cases = [
        ([0.0, -0.0, -0.0], 0.0),
        ([least, least, -3 * least], -least),
        ([largest, largest, -largest], largest),
        ([largest, largest, 0.0], inf),
        ([2.0**80, 1.0, -(2.0**80)], 1.0),
        ([1e300, -1e-300, -1e300], 0.0),
        ([1.0, 2.0**-53, 2.0**-80], 1 + 2.0**-52),
        ([inf, -largest, inf], inf),
        ([-inf, 1.0, 0.0], -inf),
        ([inf, 1.0, -inf], nan),
        ([1.0, nan, 1.0], nan),
    ]
    x, want = (torch.tensor(part, dtype=torch.float64) for part in zip(*cases, strict=True))
    assert_bits(det.det_sum(x.to(DEVICE), 1), want)


def test_a_sum_longer_than_one_piece(form, monkeypatch):
    monkeypatch.setattr(mamba3.ops.det.portable, "PIECE", 2**12)
    x = draw(2, 1_000_000 if GPU else 9000, octaves=15)
    x[0, -1], x[1, 3] = 2.0**25, -math.inf
    assert det.det_sum(x, 1).tolist() == [math.fsum(row) for row in x.tolist()]


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_any_axis_and_its_gradient(form, dim):
    x = draw(3, 35, 4).mul(100).round().transpose(1, 2).requires_grad_()
    got, want = det.det_sum(x, dim), x.sum(dim, dtype=torch.float64)
    assert torch.equal(got, want) and got.is_contiguous()
    assert_bits(torch.autograd.grad(got, x, want), torch.autograd.grad(want, x, want))


@pytest.mark.parametrize(("shape", "dim"), [((3, 0), 1), ((3, 0), 0), ((0,), 0), ((), 0), ((), -1), ((1,), 0)])
def test_empty_axes_and_scalars(form, shape, dim):
    x = draw(*shape)
    assert_bits(det.det_sum(x, dim), x.double().sum(dim))
