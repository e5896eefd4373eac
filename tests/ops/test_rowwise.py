"""The small fused kernels against torch's own operators in float64. Without a GPU they run on the emulator."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

from harness import DEVICE, GPU, assert_close, mamba3

add_norm, swiglu, swiglu_linear = (
    mamba3.ops.add_norm.add_norm,
    mamba3.ops.swiglu.swiglu,
    mamba3.ops.swiglu.swiglu_linear,
)
scan_inputs, InputArgs = mamba3.ops.scan_inputs.scan_inputs, mamba3.ops.scan_inputs.InputArgs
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


def close(got, want, roundings=1):
    for x, expected in zip(got, want, strict=True):
        assert_close(
            {"y": x}, {"y": expected}, x.dtype, limit=roundings * (1e-6 if x.dtype == torch.float32 else 0.004)
        )


def check(function, formula, *inputs):
    """The results, which it returns, and every input's gradient."""
    leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
    wide = [None if x is None else x.detach().double().requires_grad_() for x in inputs]
    got, want = function(*leaves), formula(*wide)
    close(got, want)
    with torch.no_grad():
        assert all(map(torch.equal, function(*leaves), got))
    cotangents = [normal(x.numel() + 1, dtype=x.dtype)[1:].view(x.shape) for x in got]
    grads = torch.autograd.grad(got, [x for x in leaves if x is not None], cotangents)
    close(grads, torch.autograd.grad(want, [x for x in wide if x is not None], [x.double() for x in cotangents]), 2)
    return got, want


def plain_add_norm(x, residual, weight, bias, rms):
    total = x if residual is None else x + residual
    if rms:
        return functional.rms_norm(total, weight.shape, weight, 0.5), total
    return functional.layer_norm(total, weight.shape, weight, bias, 0.5), total


def plain_swiglu(x):
    a, b = x.chunk(2, -1)
    return a * functional.silu(b)


@dtypes
@pytest.mark.parametrize("rms, wide, added", [(True, True, True), (False, False, True), (False, True, False)])
def test_add_norm(rms, wide, added, dtype):
    function = partial(add_norm, eps=0.5, rms=rms, wide=wide)
    for width, skip in ((6, 1), (7, 1), (250, 1), (252, 4), (2048, 1), (2048, 4), (8192, 4), (8194, 1)):
        x = (3 + normal(2, 11 if width < 256 else 2, width + skip, dtype=dtype))[..., skip:]
        residual = normal(*x.shape, dtype=torch.float32 if wide else dtype) if added else None
        weight, bias = normal(width, dtype=dtype), None if rms else normal(width + skip, dtype=dtype)[skip:]
        got, _ = check(function, partial(plain_add_norm, rms=rms), x, residual, weight, bias)
        assert [x.dtype for x in got] == [dtype, torch.float32 if wide else dtype]


@pytest.mark.parametrize("used", [0, 1], ids=["the norm", "the sum"])
def test_one_result_of_add_norm_and_a_frozen_weight(used):
    weight, x = normal(12), normal(3, 12).requires_grad_()
    got, want = add_norm(x, x, weight, None, 0.5, rms=True, wide=True), plain_add_norm(x, x, weight, None, True)
    close(*(torch.autograd.grad(y[used].sin().sum(), x) for y in (got, want)))


@dtypes
def test_swiglu(dtype):
    for width, skip in ((2, 1), (3, 1), (1024, 1), (1032, 8), (3842, 1)):
        x = normal(3, 1, 2 * width + skip, dtype=dtype)[..., :-skip]
        x[0, 0, -2:] = torch.tensor([-200.0, 200.0])
        check(lambda x: [swiglu(x)], lambda x: [plain_swiglu(x)], x)


@dtypes
def test_swiglu_linear_keeps_only_its_inputs(dtype, backend):
    x, weight = normal(2, 5, 48, dtype=dtype).requires_grad_(), normal(7, 24, dtype=dtype).requires_grad_()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        got = swiglu_linear(x, weight)
    assert (kept == [x.shape, weight.shape]) == (backend == "cuda")
    want, dy = functional.linear(swiglu(x), weight), normal(2, 5, 7, dtype=dtype)
    assert torch.equal(got, want)
    close(*(torch.autograd.grad(y, (x, weight), dy) for y in (got, want)))


@dtypes
@pytest.mark.parametrize(
    "S, vectors, N, H", [(11, 4, 128, 64), (11, 1, 18, 3), (11, 3, 200, 33), (4501 if GPU else 37, 1, 16, 40)]
)  # in the last, a warp takes several tiles
@pytest.mark.parametrize("skip", [2, 8])
def test_scan_inputs(S, vectors, N, H, skip, dtype):
    def formula(x, k_weight, q_weight, dt_bias):
        k, q, dt, a = x.split([vectors * N, vectors * N, H, H], dim=-1)
        k, q = (
            functional.rms_norm(x.unflatten(-1, (vectors, N)), (N,), weight, 0.1)
            for x, weight in ((k, k_weight), (q, q_weight))
        )
        dt = functional.softplus(dt + dt_bias)
        return k, q, dt, -torch.where(a >= 0, 1 + a, 1 / (1 + a.abs())).clamp(min=0.26) * dt

    x = normal(2, S, 2 * (vectors * N + H) + skip, dtype=dtype)[..., skip:]
    x[0, 0, -2 * H :], x[0, 1, -2 * H :] = 30, -30
    inputs = x, *normal(2, N, dtype=dtype), normal(H)
    got, want = check(lambda *given: scan_inputs(InputArgs(*given, 0.1, 0.26)), formula, *inputs)
    assert [x.dtype for x in got] == [dtype, dtype, torch.float32, torch.float32]
    close([x[0, 1] * 1e12 for x in got[2:]], [x[0, 1] * 1e12 for x in want[2:]])  # the tiny steps alone


@pytest.mark.parametrize("rms", [True, False])
def test_double_backward(rms):
    """A model with the user's own mixers may have one."""

    def penalty(norm, gate, gate_linear, x, weight, bias, matrix):
        normed, total = norm(x, x.cos(), weight, None if rms else bias)
        y = gate_linear(normed, matrix).tanh().sum() + gate(total).square().sum()
        leaves = (x, weight, matrix) if rms else (x, weight, bias, matrix)
        squares = sum(grad.square().sum() for grad in torch.autograd.grad(y, leaves, create_graph=True))
        return torch.autograd.grad(squares, leaves)

    inputs = [x.requires_grad_() for x in (normal(3, 8), normal(8), normal(9)[1:], normal(5, 4) / 4)]
    got = penalty(partial(add_norm, eps=0.5, rms=rms, wide=True), swiglu, swiglu_linear, *inputs)
    plain = partial(plain_add_norm, rms=rms), plain_swiglu, lambda x, matrix: plain_swiglu(x) @ matrix.T
    close(got, penalty(*plain, *(x.detach().double().requires_grad_() for x in inputs)), 10)


def test_tangents_take_the_pytorch_form():
    x, tangent = normal(2, 8), normal(2, 8)
    swiglu(x)
    with forward_ad.dual_level():
        got = forward_ad.unpack_dual(swiglu(forward_ad.make_dual(x, tangent))).tangent
    close([got], [torch.func.jvp(lambda x: x[:, :4] * functional.silu(x[:, 4:]), (x,), (tangent,))[1]])
