"""`DetLinear`, and the operators under autograd, compilers and CUDA graphs."""

import importlib
import warnings

import pytest
import torch
from torch.autograd import forward_ad

from det_oracle import assert_bits, det, draw, shards
from harness import DEVICE, GPU, mamba3, needs_gpu
from recording import replayed

KERNELS = {"_cut", "_products", "_flags", "_fold", "_merge", "_finalize", "_sweep"}


def test_sgd_repeats_and_equals_a_sharded_run_by_hand():
    out_features = 256 if GPU else 16
    start = draw(out_features, 2048) / 45
    x, target = draw(32, 2048), draw(32, out_features, dtype=torch.float64)

    def train():
        layer = det.DetLinear(2048, out_features, device=DEVICE)
        layer.load_state_dict({"weight": start})
        optimizer = torch.optim.SGD(layer.parameters(), lr=2**-7)
        for step in range(50):
            optimizer.zero_grad()
            ((layer(x.roll(step, 0)) - target.roll(step, 0)).square().sum() / 64).backward()
            optimizer.step()
        return layer.weight

    w = start.clone()
    for step in range(50):
        rows = x.roll(step, 0)
        y = det.det_finalize(*det.det_combine(shards(rows, w, [1024])))
        w -= 2**-7 * det.det_gemm(((y - target.roll(step, 0)) / 32).T, rows.T).float()
    assert (y - target.roll(49, 0)).abs().max() < 1e-4
    assert_bits(train(), w)
    assert_bits(train(), w)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_layers_output_and_gradients_under_autocast(form, dtype):
    layer = det.DetLinear(48, 16, bias=True, device=DEVICE)
    x, dy = draw(2, 8, 48, dtype=dtype).requires_grad_(), draw(16, 16, dtype=torch.float64)
    with torch.autocast(DEVICE, torch.bfloat16):
        y = layer(x)
        grads = torch.autograd.grad(y, (x, layer.weight, layer.bias), dy.view(2, 8, 16))
    rows = x.view(16, 48)
    assert_bits(y, (det.det_gemm(rows, layer.weight) + layer.bias.double()).view(2, 8, 16))
    dx, dw = det.det_gemm(dy, layer.weight.T), det.det_gemm(dy.T, rows.T)
    assert_bits(grads, (dx.to(dtype).view(2, 8, 48), dw.float(), det.det_sum(dy, 0).float()))


def test_the_layer_takes_any_leading_shape_and_the_meta_device():
    layer = det.DetLinear(16, 3, device=DEVICE, dtype=torch.bfloat16)
    assert layer.bias is None and layer.weight.dtype == torch.bfloat16
    x = draw(16)
    assert_bits(layer(x), det.det_gemm(x[None], layer.weight)[0])
    layer(draw(0, 2, 16)).sum().backward()
    assert not layer.weight.grad.any()
    y = det.DetLinear(16, 3, device="meta")(x.to("meta"))
    assert (y.shape, y.dtype, y.is_meta) == ((3,), torch.float64, True)


def test_first_and_second_derivatives():
    x, w = (draw(rows, 3, dtype=torch.float64).requires_grad_() for rows in (2, 4))
    assert torch.autograd.gradcheck(det.det_gemm, (x, w), eps=0.25, atol=1e-8, rtol=0)
    assert torch.autograd.gradgradcheck(det.det_gemm, (x, w), eps=0.25, atol=1e-8, rtol=0)
    assert not any(part.requires_grad for part in det.det_gemm_partial(x, w))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode"):
        det.det_gemm(forward_ad.make_dual(x.detach(), x.detach()), w)


def test_opcheck():
    x, w, bias = (draw(*shape).requires_grad_() for shape in ((16, 32), (32, 32), (32,)))
    state, operators = det.det_gemm_partial(x, w), mamba3.ops.det.operators
    calls = {
        operators.gemm: (x, w, bias, torch.float64),
        operators.partial: (x.detach(), w.detach()),
        operators.merge: (*state, *det.det_gemm_partial(-x, w)),
        operators.finalize: state,
        operators.total: (x, 1),
    }
    assert {operator.name for operator in calls} == set(operators.FAKE_OPS) < set(mamba3.FAKE_OPS)
    for operator, arguments in calls.items():
        torch.library.opcheck(operator.overload, arguments)


def everything(x, w):
    state = det.det_combine([det.det_gemm_partial(x, w), det.det_gemm_partial(x[:, :16], w[:, :16])])
    return det.det_gemm(x, w), det.det_sum(x, -1), det.det_finalize(*state)


def with_gradients(function, x, w):
    leaves = x.detach().requires_grad_(), w.detach().requires_grad_()
    results = function(*leaves)
    cotangents = [y.detach() for y in results[:2]]
    return *(y.detach() for y in results), *torch.autograd.grad(results[:2], leaves, cotangents)


@pytest.mark.slow
def test_it_compiles_whole_for_any_size(fresh_compiler):
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend="inductor" if GPU else "aot_eager")
    for M, K in ((16, 48), (64, 1056)):
        x, w = draw(M, K), draw(32, K)
        with torch.compiler.set_stance("default" if M == 16 else "fail_on_recompile"):
            assert_bits(with_gradients(compiled, x, w), with_gradients(everything, x, w))
    layer = det.DetLinear(K, 32, bias=True, device=DEVICE)
    assert_bits(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


@needs_gpu
def test_a_cuda_graph_follows_new_inputs():
    x, w = draw(64, 1056), draw(32, 1056)
    replay = replayed(lambda: with_gradients(everything, x, w))
    x.mul_(1e9)[3, 5] = torch.inf
    assert_bits(replay(), with_gradients(everything, x, w))


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="a GPU's time is better spent running them")
@pytest.mark.parametrize("gpu", ["sm_80", "sm_90", "gfx942"])
def test_the_kernels_compile(gpu, monkeypatch):
    pytest.importorskip("triton")
    from triton_tools import assert_shared_memory_fits, compiled_for

    terms = importlib.import_module(f"{mamba3.__name__}.ops.det.kernels.terms")
    monkeypatch.setattr(terms, "tiles_for", lambda device: terms.HOPPER if gpu == "sm_90" else terms.ELSEWHERE)
    with compiled_for(gpu) as kernels:
        for rows in (1, 48, 67):  # float64 has the most digits to hold, and the last span resumes a state
            x = torch.empty(1, 257 * 1024, dtype=torch.float64).expand(rows, -1)
            det.det_gemm(x, x)
        assert len(kernels["_products"]) == 1, "another number of rows compiled more"
        state = mamba3.ops.det.format.new_state(x, 4)
        det.det_finalize(*det.det_combine([state, state]))
        det.det_sum(torch.empty(3, 4096, dtype=torch.bfloat16), 1)
    assert set(kernels) == KERNELS
    assert_shared_memory_fits(kernels, gpu)
    (products,) = kernels["_products"].values()
    instruction = {"sm_80": "s32.s8.s8.s32", "sm_90": "m64n64k32.s32.s8.s8", "gfx942": "v_mfma_i32"}[gpu]
    assert instruction in (products.asm.get("ptx") or products.asm["amdgcn"])


def test_a_gpu_without_the_kernels_warns_and_the_cpu_does_not(unwarned, monkeypatch):
    monkeypatch.setattr(mamba3._runtime.jit, "unavailable", lambda device: "triton cannot be imported")
    x = draw(3, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        want = det.det_gemm(x.cpu(), x.cpu())
    with pytest.warns(UserWarning, match="mamba3.det falls back.*triton cannot be imported"):
        if GPU:
            assert_bits(det.det_gemm(x, x), want)
        else:
            assert mamba3.ops.det.operators._backend(x.to("meta")) is mamba3.ops.det.portable
