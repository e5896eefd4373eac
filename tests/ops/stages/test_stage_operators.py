"""The stages under autograd, compilers, CUDA graphs and other GPUs' compilers."""

import sys
import warnings
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from harness import DEVICE, GPU, assert_close, assert_same_bits, mamba3, needs_gpu
from recording import Recorder, opcheck, replayed
from ssd_recurrence import draw_scan, with_gradients
from stage_chains import draw_packed, draw_stages, packing, scan, serve, ssd

KERNELS = {"_cumsum", "_chunk_states", "_final_states", "_forward", "_backward", "_mix"}
KERNELS |= {"_scores", "_reads", "_pairs", "_add_parts", "_key_gradient"}


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="a GPU's time is better spent running them")
@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [
        *((gpu, torch.bfloat16) for gpu in ("sm_80", "sm_90", "gfx942")),
        ("gfx942", torch.float16),  # the widest operands in the least shared memory
        ("gfx942", torch.float32),
        ("sm_80", torch.float32),
    ],
    ids=str,
)
def test_the_kernels_compile(gpu, dtype, monkeypatch):
    pytest.importorskip("triton")
    from triton_tools import assert_shared_memory_fits, compiled_for

    monkeypatch.setattr(torch.version, "hip", "7.0" if gpu == "gfx942" else None)
    with compiled_for(gpu) as kernels:
        with_gradients(partial(scan, L=256), draw_scan(dtype, S=300, P=64, N=128))
        serve(**draw_packed(dtype, [5, 70], P=64, N=128))
        count = sum(map(len, kernels.values()))
        with_gradients(partial(scan, L=128), draw_scan(dtype, batch=1, S=16, H=8, P=64, N=128))
        serve(**draw_packed(dtype, [16], H=8, P=64, N=128))
    assert set(kernels) == KERNELS
    assert sum(map(len, kernels.values())) == count, "other counts of tokens, rows or heads compiled more"
    assert_shared_memory_fits(kernels, gpu)
    if dtype == torch.float32:
        code = [x.asm.get("ptx") or x.asm["amdgcn"] for binaries in kernels.values() for x in binaries.values()]
        assert not any(".tf32" in text or "_xf32" in text for text in code)


def test_the_same_call_gives_the_same_bits(form):
    inputs = draw_scan(torch.bfloat16, **{"S": 2000, "H": 16} if GPU else {"batch": 1, "S": 20, "H": 2, "G": 1})
    assert_same_bits(with_gradients(scan, inputs), with_gradients(scan, inputs))


def test_autocast_changes_nothing():
    inputs = draw_scan(torch.float32, S=70)
    with torch.autocast(DEVICE, torch.bfloat16):
        got = with_gradients(scan, inputs)
    assert_same_bits(got, with_gradients(scan, inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_one_input_to_train(reentrant):
    inputs = draw_scan(torch.bfloat16, S=70)
    x = inputs.pop("x").requires_grad_()
    y = scan(x, **inputs)["y"]
    want, again = (torch.autograd.grad(y, x, y, retain_graph=True)[0] for _ in range(2))
    checkpoint(lambda x: scan(x, **inputs)["y"], x, use_reentrant=reentrant).backward(y.detach())
    assert_same_bits({"again": again, "checkpointed": x.grad}, {"again": want, "checkpointed": want})


def test_the_serving_stages_record_no_gradient():
    inputs = draw_packed(torch.bfloat16, [5, 70])
    with torch.inference_mode():
        want = serve(**inputs)
        dA_cumsum, dt = ssd._chunk_cumsum_fwd(inputs["dt"], inputs["A"], 64)
        states = ssd._chunk_state_fwd(inputs["B"], inputs["x"], dt, dA_cumsum)
        assert torch.equal(ssd._chunk_state_fwd(inputs["B"], inputs["x"], dt, dA_cumsum, None, 0 * states), states)
    got = serve(**inputs | {name: torch.nn.Parameter(inputs[name]) for name in ("A", "x")})
    assert not got.requires_grad and torch.equal(got, want)


def test_derivatives_that_do_not_exist_are_refused():
    inputs = draw_scan(torch.float32)
    x = inputs.pop("x").requires_grad_()
    y = scan(x, **inputs)["y"]
    (dx,) = torch.autograd.grad(y, x, y, create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        dx.sum().backward()
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode"):
        scan(forward_ad.make_dual(x.detach(), x.detach()), **inputs)


def test_opcheck():
    with Recorder() as recorder:
        with_gradients(scan, draw_scan(torch.float32, S=70))
        serve(**draw_packed(torch.float32, [5, 70]))
    calls = recorder.first_calls()
    assert set(calls) == {name for name in mamba3.FAKE_OPS if "::ssd_" in name}
    for name, (op, args) in calls.items():
        opcheck(op, args, trained=name.endswith(("chunk_state", "state_passing", "chunk_scan")))


def test_fake_tensors():
    inputs, packed = draw_scan(torch.bfloat16), draw_packed(torch.bfloat16, [5, 70])
    with FakeTensorMode() as mode:
        y = scan(**{name: mode.from_tensor(x) for name, x in inputs.items()})["y"]
        finals = serve(**{name: mode.from_tensor(x) for name, x in packed.items()})
    assert (y.shape, y.dtype) == (inputs["x"].shape, torch.bfloat16)
    assert (finals.shape, finals.dtype) == ((2, 4, 32, 32), torch.float32)


def test_training_compiles_whole_for_any_length(fresh_compiler):
    compiled = torch.compile(scan, fullgraph=True, dynamic=True, backend="aot_eager")
    for S in (150, 333):
        inputs = draw_scan(torch.float32, S=S)
        with torch.compiler.set_stance("default" if S == 150 else "fail_on_recompile"):
            assert_close(with_gradients(compiled, inputs), with_gradients(scan, inputs), torch.float32, limit=1e-5)


@pytest.mark.slow
def test_serving_compiles_whole_for_any_packing(fresh_compiler):
    compiled = torch.compile(serve, fullgraph=True, dynamic=True)
    for lengths in ([5, 70, 130, 1, 1], [100, 0, 1, 200, 9, 8, 7]):
        inputs = draw_packed(torch.float32, lengths)
        with torch.compiler.set_stance("default" if lengths[0] == 5 else "fail_on_recompile"):
            assert_same_bits({"finals": compiled(**inputs)}, {"finals": serve(**inputs)})


def test_a_compiled_call_writes_the_callers_states(fresh_compiler):
    arguments = draw_stages(torch.float32)
    inputs = [arguments[name] for name in ("B", "x", "dt", "dA_cumsum")]
    states = torch.zeros_like(arguments["prev_states"])
    torch.compile(ssd._chunk_state_fwd, fullgraph=True, backend="aot_eager")(*inputs, states=states)
    assert torch.equal(states, ssd.chunk_state(*inputs))


@needs_gpu
def test_a_cuda_graph_follows_new_inputs_and_a_new_packing():
    packed, dense = draw_packed(torch.bfloat16, [5, 70, 130]), draw_scan(torch.bfloat16, S=70)

    def work():
        leaves = {name: x.detach().requires_grad_() for name, x in dense.items()}
        results = list(scan(**leaves).values())
        grads = torch.autograd.grad(results, list(leaves.values()), results)
        return {"finals": serve(**packed), "y": results[0].detach()} | dict(zip(leaves, grads, strict=True))

    replay = replayed(work)
    for name, x in packing([100, 0, 105]).items():
        packed[name].copy_(x)
    dense["x"].neg_()
    assert_same_bits(replay(), work())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    inputs = draw_packed(torch.bfloat16, [5, 70])
    assert torch.equal(serve(**{name: x.to("cuda:1") for name, x in inputs.items()}).cpu(), serve(**inputs).cpu())


def test_a_gpu_without_triton_warns_once(unwarned, monkeypatch):
    jit, device = mamba3._runtime.jit, torch.device("cuda", 0)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(jit, "unavailable", jit.unavailable.__wrapped__)
    if not GPU:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    inputs = draw_packed(torch.float32, [5, 70])
    with pytest.warns(UserWarning, match="mamba3.ssd falls back.*triton cannot be imported") as caught:
        serve(**inputs)
        assert not any(mamba3._runtime.backends.use_triton(device, "mamba3.ssd") for _ in range(2))
    assert len(caught) == 1


def test_neither_float64_nor_the_cpu_warns(unwarned):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert serve(**draw_packed(torch.float64, [5, 70])).dtype == torch.float64
        assert serve(**{name: x.cpu() for name, x in draw_packed(torch.float32, [5, 70]).items()}).is_cpu
