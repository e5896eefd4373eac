"""`det_gemm`: its format, its accuracy, and what its bits do not depend on."""

import hashlib
import importlib
import math
from fractions import Fraction

import pytest
import torch

from det_oracle import DTYPES, assert_bits, awkward, det, draw, shards, state_of, value_of
from harness import DEVICE, GPU, mamba3, needs_gpu, poisoned

BF16, F16, F32, F64 = DTYPES


@pytest.mark.parametrize("dtypes", [(F32, F32), (F64, F64), (BF16, F64), (F64, F16)], ids=str)
def test_the_state_is_the_documented_one_over_the_whole_range(form, dtypes):
    x, w = awkward(7, 2100, dtypes[0]), awkward(8, 2100, dtypes[1], seed=1)
    want = state_of(x, w)
    with poisoned() if form == "triton" else torch.no_grad():
        assert_bits(det.det_gemm_partial(x, w), want)
        assert_bits(det.det_gemm(x, w), value_of(*want))


@pytest.mark.kernels_ci
def test_stored_states_stay_valid():
    """If this digest changes, so must the package's version."""
    i = torch.arange(4 * 3072, device=DEVICE).view(4, 3072)
    x = ((i * i * 7919 + i) % 16777213 - 8388606).float() / (1 << i // 512 % 5 * 9 + i % 3).float()
    state = det.det_gemm_partial(x[:2], x[2:])
    assert_bits(state, state_of(x[:2], x[2:]))
    assert hashlib.sha256(str([part.tolist() for part in state]).encode()).hexdigest()[:16] == "7b90b00709f5777e"


@pytest.mark.kernels_ci
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_accuracy_on_normal_inputs_and_the_cpus_bits(dtype):
    x, w = draw(128, 4096, dtype=dtype), draw(256, 4096, dtype=dtype)
    got, want = det.det_gemm(x, w), x.double() @ w.double().T
    assert (got - want).abs().max() < 2**-30 * want.abs().max()
    assert_bits(got[5:37], det.det_gemm(x[5:37].cpu(), w.cpu()))


@pytest.mark.parametrize(("dtype", "c"), [(F32, 28), (F64, 35)], ids=str)
def test_the_general_bound(dtype, c):
    # Every element but a block's first is rounded by nearly half a unit, all in one direction.
    worst = torch.full((1, 1100), 2.0 ** -(40 if dtype == F64 else 32) * 1.99, dtype=dtype, device=DEVICE)
    worst[:, ::1024] = 0.9925
    x = torch.cat([awkward(6, 1100, dtype)[1:], draw(1, 1100, dtype=dtype, octaves=20), worst])
    w = torch.cat([draw(1, 1100, dtype=dtype, octaves=3) / 2**20, torch.full_like(worst, 0.9925) / 2**20])
    for results, row in zip(det.det_gemm(x, w).tolist(), x.tolist(), strict=True):
        for y, column in zip(results, w.tolist(), strict=True):
            a, b = list(map(Fraction, row)), list(map(Fraction, column))
            peaks = [max(map(abs, a[s])) * max(map(abs, b[s])) for s in (slice(1024), slice(1024, None))]
            bound = (1024 * peaks[0] + 76 * peaks[1]) / 2**c + 2 * max(peaks) / 2**43
            bound += abs(Fraction(y)) / 2**53 + Fraction(1, 2**1074)
            assert abs(Fraction(y) - sum(p * q for p, q in zip(a, b, strict=True))) <= bound


@pytest.mark.parametrize("K", [1, 17, 128, 1023, 1025])
def test_integers_multiply_exactly_at_any_length(form, K):
    x, w = (draw(rows, K).mul(1000).round() for rows in (3, 5))
    assert torch.equal(det.det_gemm(x, w), x.double() @ w.double().T)


@pytest.mark.parametrize(("M", "N", "K"), [(3, 4, 0), (0, 4, 5), (3, 0, 5)])
def test_empty_axes(form, M, N, K):
    x, w = draw(M, K), draw(N, K)
    assert_bits(det.det_gemm(x, w), torch.zeros(M, N, dtype=F64))
    state = det.det_gemm_partial(x, w)
    assert_bits(det.det_combine([state, state]), (torch.zeros(M, N, 3).long(), torch.zeros(M, N).int()))
    assert_bits(det.det_finalize(*state), torch.zeros(M, N, dtype=F64))


def test_the_largest_digits_do_not_overflow(form):
    x = torch.tensor([127 / 128, -127 / 128, -(0x7E80808080 / 2**39)], dtype=F64, device=DEVICE)[:, None].repeat(
        1, 1024
    )
    assert_bits(det.det_gemm_partial(x, x), state_of(x, x))


def test_blocks_that_cancel_leave_the_rest(form):
    x, w = draw(3, 1024), draw(4, 1024)
    assert_bits(det.det_gemm(torch.cat([x, x * 0, x], 1), torch.cat([w, w * 1e30, w * 0], 1)), det.det_gemm(x, w))
    x, w = x.mul(100).round(), w.mul(100).round()
    got = det.det_gemm(torch.cat([x * 2**20, x, x * -(2**20)], 1), w.repeat(1, 3))
    assert torch.equal(got, x.double() @ w.double().T)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_nan_and_infinity_reach_only_their_results(form, dtype):
    x, w = draw(8, 1056, dtype=dtype), draw(70, 1056, dtype=dtype)
    w[0, 5], w[1, 5], w[2, 5] = 0, 1e-44, -1e-44  # signs that no digit holds
    clean = det.det_gemm(x, w)
    x[0, 5], x[1, 7], x[2, 1030] = math.inf, math.nan, -math.inf
    x[3, 5], x[3, 9], x[4, 5], x[4, 1030] = math.inf, -math.inf, math.inf, math.inf
    w[3, 5], w[66, 1030], w[67, 1055] = -math.inf, math.inf, math.nan
    got, want = det.det_gemm(x, w), (x.double()[:, None] * w.double()).sum(2)
    assert {math.inf, -math.inf} < set(want.flatten().tolist()) and want.isfinite().sum() == 3 * 67
    assert_bits(got, torch.where(want.isfinite(), clean, want.masked_fill(want.isnan(), math.nan)))
    assert_bits(det.det_finalize(*det.det_combine(shards(x, w, [1024]))), got)


def test_a_rows_bits_do_not_depend_on_the_others(form):
    M, N = (300, 200) if GPU else (66, 5)
    x, w = draw(M, 1040 if GPU else 48, octaves=20), draw(N, 1040 if GPU else 48, octaves=20)
    y = det.det_gemm(x, w)
    assert_bits(det.det_gemm(x[-1:], w[2:]), y[-1:, 2:])
    assert_bits(det.det_gemm(w, x), y.T)


def test_strides_and_the_narrow_dtypes_change_nothing(form):
    x, w = draw(5, 1056, dtype=BF16), draw(3, 1056)
    want = det.det_gemm(x, w)
    wide = torch.full((3, 2 * 1056 + 3), math.nan, device=DEVICE)
    wide[:, 1:-2:2] = w
    assert_bits(det.det_gemm(x.float().T.contiguous().T, wide[:, 1:-2:2]), want)
    assert_bits(det.det_gemm(x[:1].expand(2, -1), w), want[:1].expand(2, -1))


def test_spans_and_panels_change_nothing(triton_kernels, monkeypatch):
    x, w = awkward(300 if GPU else 66, 2064, F32), awkward(5, 2064, F32, seed=1)
    x[5, 3], x[-1, 2050] = math.inf, math.nan
    want = mamba3.ops.det.portable.partial(x.cpu(), w.cpu())
    driver = importlib.import_module(f"{mamba3.__name__}.ops.det.kernels.gemm")
    monkeypatch.setattr(driver, "TERMS", 1)
    monkeypatch.setattr(driver, "MIN_SPAN", 2)
    if not GPU:  # fewer programs for the interpreter
        monkeypatch.setattr(importlib.import_module(f"{mamba3.__name__}.ops.det.kernels.digits"), "ALONG_K", (64, 1024))
    assert_bits(det.det_gemm_partial(x, w), want)
    assert_bits(det.det_gemm(x, w), mamba3.ops.det.portable.finalize(*want))


@needs_gpu
def test_a_large_product_in_bounded_memory():
    x, w = torch.randn(2, 4096, 4096, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(0))
    peaks = []
    for repeats in (1, 4, 8):
        a, b = x.repeat(1, repeats), w.repeat(1, repeats)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        y = det.det_gemm(a, b)
        peaks.append(torch.cuda.max_memory_allocated() - before)
        assert_bits(y[::97, ::89] / repeats, det.det_gemm(x[::97].cpu(), w[::89].cpu()))
    want = x.double() @ w.double().T
    assert (y / 8 - want).abs().max() < 2**-30 * want.abs().max()
    assert peaks[2] < 1.05 * peaks[1] < 1.5 * 2**30


@needs_gpu
def test_offsets_past_32_bits():
    x, w = draw(3, 1024, dtype=BF16), draw(5, 1024, dtype=BF16)
    far = torch.empty(2**31 + 2**22, dtype=BF16, device=DEVICE)
    for strides in ((2**30 + 16, 1), (1, 2**21 + 2**12)):
        view = far.as_strided(x.shape, strides).copy_(x)
        assert_bits(det.det_gemm(view, w), det.det_gemm(x, w))
        assert_bits(det.det_sum(view, 1), det.det_sum(x, 1))
