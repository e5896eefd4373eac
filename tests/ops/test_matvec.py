"""The product of a few rows and a weight, against float64. Without a GPU it runs on the emulator."""

import pytest
import torch
from torch.nn import functional

from harness import DEVICE, GPU, assert_close, mamba3, poisoned

matvec = mamba3.ops.matvec
BF16, FP16 = torch.bfloat16, torch.float16
EPS = 1e-5
ROUNDING = {BF16: 2**-8, FP16: 2**-11}  # the most that one rounding changes a number by

# Rows, width and outputs: partial pieces and tiles, idle warps, several panels, and several waves of blocks.
SIZES = [(1, 8, 1), (1, 72, 23), (2, 768, 40), (3, 1096, 90), (8, 2120, 17), (9, 1032, 33), (16, 2056, 170)]
if GPU:
    SIZES += [(1, 2048, 9440), (5, 4096, 2048), (16, 3840, 2048), (1, 16456, 300), (13, 768, 50280)]
sizes = pytest.mark.parametrize(("rows", "width", "outputs"), SIZES)
gates = pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])


@pytest.fixture(autouse=True)
def launches(request, monkeypatch):
    """The name of each compiled operator that took its arguments."""
    if not GPU:
        request.getfixturevalue("emulator")
        monkeypatch.setenv("EMULATED_PROCESSORS", "2")
    compiled, taken = mamba3._runtime.compiled, []
    launch = compiled.launch
    monkeypatch.setattr(compiled, "launch", lambda name, *args: launch(name, *args) and not taken.append(name))
    with torch.no_grad(), poisoned():
        yield taken


def normal(*shape, dtype=BF16, scale=1.0):
    return (scale * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))).to(DEVICE, dtype)


def weights(outputs, width, dtype=BF16):
    """Among NaN, which a read past a row or past the last row would bring in."""
    room = torch.full((outputs + 16, width + 8), torch.nan, dtype=dtype, device=DEVICE)
    return room[:outputs, :width].copy_(normal(outputs, width, dtype=dtype, scale=width**-0.5))


def exact(x, weight, gated=False):
    y = x.double() @ weight.double().T
    return y.chunk(2, -1)[0] * functional.silu(y.chunk(2, -1)[1]) if gated else y


def exact_norm(total, scale):
    return functional.rms_norm(total.double(), scale.shape, scale.double(), EPS)


@sizes
@gates
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_each_output_is_rounded_once(rows, width, outputs, gated, dtype, launches):
    x, weight = normal(rows, 1, width, dtype=dtype), weights(outputs << gated, width, dtype)
    y = matvec.linear(x, weight, gated=gated)
    assert (y.dtype, launches) == (dtype, ["cuda_matvec"])
    torch.testing.assert_close(y.double(), exact(x, weight, gated), rtol=ROUNDING[dtype], atol=5e-5)


@sizes
@gates
@pytest.mark.parametrize("adds", [False, True], ids=["first", "residual"])
def test_the_norm_and_its_sum(rows, width, outputs, gated, adds, launches):
    x, weight, scale = normal(rows, width), weights(outputs << gated, width), 1 + normal(width, scale=0.3)
    sizes = 30.0 ** torch.arange(rows, device=DEVICE).remainder(5)[:, None]  # so that each row has its own factor
    residual = normal(1, rows, width, dtype=torch.float32)[0] * sizes if adds else None
    y, total = matvec.norm_linear(x, residual, scale, EPS, weight, gated=gated)
    assert launches == (["cuda_matvec"] if rows <= matvec.MOST_NORMED_ROWS else ["cuda_add_norm", "cuda_matvec"])
    assert torch.equal(total, x.float() + residual if adds else x.float())
    # The products are about 1 in size. A bound relative to y would fail by chance where y is one number near 0.
    assert (y - exact(exact_norm(total, scale), weight, gated)).square().mean().sqrt() < ROUNDING[BF16]


def test_eps_holds_a_tiny_row_down():
    x, weight, scale = normal(2, 64, scale=1e-3), weights(48, 64), normal(64)
    y, _ = matvec.norm_linear(x, None, scale, EPS, weight)
    assert_close({"y": y}, {"y": exact(exact_norm(x, scale), weight)}, BF16, limit=2 * ROUNDING[BF16])


def test_a_float16_stream_may_pass_the_largest_float16():
    x, weight, scale = normal(2, 64, dtype=FP16), weights(48, 64, FP16), normal(64, dtype=FP16)
    y, total = matvec.norm_linear(x, normal(1, 2, 64, dtype=torch.float32, scale=1e6)[0], scale, EPS, weight)
    assert_close({"y": y}, {"y": exact(exact_norm(total, scale), weight)}, FP16, limit=2 * ROUNDING[FP16])


@pytest.mark.parametrize("rows", [3, 11])
def test_a_nan_stays_in_its_row(rows):
    x, weight, scale = normal(rows, 136), weights(40, 136), normal(136)
    clean = matvec.norm_linear(x, None, scale, EPS, weight)[0]
    x[-1, 5] = torch.nan
    y = matvec.norm_linear(x, None, scale, EPS, weight)[0]
    assert torch.equal(y[:-1], clean[:-1]) and y[-1].isnan().all()


@pytest.mark.parametrize(
    "weight",
    [
        lambda: weights(64, 48).contiguous().T,
        lambda: weights(48, 72)[:, 1:65],
        lambda: weights(48, 68).contiguous()[:, :64],
        lambda: weights(48, 60),
    ],
    ids=["transposed", "offset", "stride", "width"],
)
@pytest.mark.filterwarnings("ignore:.*16-byte aligned")
def test_a_weight_that_the_kernel_cannot_read_goes_to_torch(weight, launches):
    weight = weight()
    x, scale = normal(2, weight.shape[1]), normal(weight.shape[1])
    y, _ = matvec.norm_linear(x, None, scale, EPS, weight, gated=True)
    assert launches == ["cuda_add_norm", "cuda_swiglu"]
    assert_close({"y": y}, {"y": exact(exact_norm(x, scale), weight, True)}, BF16, limit=3 * ROUNDING[BF16])


def test_a_weight_of_another_width_raises():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        matvec.linear(normal(2, 64), weights(48, 72))
