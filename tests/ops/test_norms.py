"""The small fused kernels against torch's own operators in float64. Without a GPU they run on the emulator."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

from harness import DEVICE, assert_close, mamba3

norms = mamba3.ops.norms
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(autouse=True)
def form(backend, monkeypatch):
    """With "cuda", every test must have launched a kernel."""
    if backend == "portable":
        monkeypatch.setattr(mamba3._runtime.compiled, "unavailable", lambda device: "not wanted")
        yield
        return
    ops, used = mamba3._runtime.compiled.ops, []
    spy = type("Spy", (), {"__getattr__": lambda _, name: used.append(name) or getattr(ops, name)})
    monkeypatch.setattr(mamba3._runtime.compiled, "ops", spy())
    yield
    assert used


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def close(got, want):
    for x, expected in zip(got, want, strict=True):
        assert_close({"y": x}, {"y": expected}, x.dtype, limit=1e-6 if x.dtype == torch.float32 else 0.004)


@dtypes
@pytest.mark.parametrize("rms, wide, added", [(True, True, True), (False, False, True), (False, True, False)])
def test_add_norm(rms, wide, added, dtype):
    for width in (6, 7, 250, 2048, 8192, 8194):
        x = 3 + normal(2, 2, width + 1, dtype=dtype)[..., 1:]
        residual = normal(2, 2, width, dtype=torch.float32 if wide else dtype) if added else None
        weight, bias = normal(width, dtype=dtype), None if rms else normal(width + 2, dtype=dtype)[2:]
        got = norms.add_norm(x, residual, weight, bias, 0.5, rms=rms, wide=wide)
        assert [x.dtype for x in got] == [dtype, torch.float32 if wide else dtype]
        total = x.double() + (residual.double() if added else 0)
        if rms:
            close(got, (functional.rms_norm(total, (width,), weight.double(), 0.5), total))
        else:
            close(got, (functional.layer_norm(total, (width,), weight.double(), bias.double(), 0.5), total))


@dtypes
def test_swiglu(dtype):
    for width in (2, 3, 1024, 3842):
        x = normal(3, 1, 2 * width + 1, dtype=dtype)[..., :-1]
        x[0, 0, -2:] = torch.tensor([-200.0, 200.0])
        close([norms.swiglu(x)], [x[..., :width].double() * functional.silu(x[..., width:].double())])


@dtypes
@pytest.mark.parametrize("vectors, N, H", [(4, 128, 64), (1, 18, 3), (3, 200, 33)])
def test_scan_inputs(vectors, N, H, dtype):
    x = normal(2, 3, 2 * (vectors * N + H) + 5, dtype=dtype)[..., 2:-3]
    x[0, 0, -2 * H :], x[0, 1, -2 * H :] = 30, -30
    weights, dt_bias = normal(2, N, dtype=dtype), normal(H)
    got = norms.scan_inputs(x, *weights, dt_bias, 0.1, 0.25)
    assert [x.dtype for x in got] == [dtype, dtype, torch.float32, torch.float32]
    k, q, dt, a = x.double().split([vectors * N, vectors * N, H, H], dim=-1)
    k, q = (
        functional.rms_norm(x.unflatten(-1, (vectors, N)), (N,), weight.double(), 0.1)
        for x, weight in zip((k, q), weights, strict=True)
    )
    dt = functional.softplus(dt + dt_bias)
    want = k, q, dt, -torch.where(a >= 0, 1 + a, 1 / (1 - a)).clamp(min=0.25) * dt
    close(got, want)
    close([x[0, 1] * 1e12 for x in got[2:]], [x[0, 1] * 1e12 for x in want[2:]])  # the tiny steps alone


def test_tangents_take_the_pytorch_form():
    x, tangent = normal(2, 8), normal(2, 8)
    norms.swiglu(x)
    with forward_ad.dual_level():
        got = forward_ad.unpack_dual(norms.swiglu(forward_ad.make_dual(x, tangent))).tangent
    close([got], [torch.func.jvp(lambda x: x[:, :4] * functional.silu(x[:, 4:]), (x,), (tangent,))[1]])
