"""mHC under autograd, compilers, CUDA graphs and other GPUs' compilers, and what it refuses."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from harness import DEVICE, GPU, assert_same_bits, mamba3, needs_gpu
from mhc_problems import BF16, NAMES, assert_near, check, connection, draw, each_tensor, mhc, with_gradients
from recording import Recorder, opcheck, replayed


def chain(residual, fn, scale, base, mhc_mult):
    """Every operator once."""
    layer_input, (post, comb) = mhc.mhc_pre(residual, fn, scale, base)
    stream = mhc.mhc_post(layer_input, residual, post, mhc.sinkhorn_normalize(comb))
    stream = connection(stream, fn, scale, base, mhc_mult)
    return mhc.expand_to_mhc(mhc.mhc_head(stream, fn[:4], scale[0], base[:4]), mhc_mult)


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="a GPU's time is better spent running them")
@pytest.mark.parametrize(
    ("gpu", "n", "dtype"),
    [
        ("sm_80", 4, BF16),
        ("sm_90", 4, BF16),
        ("gfx942", 4, BF16),
        ("sm_80", 4, torch.float32),
        ("sm_80", 8, torch.float32),
    ],
)
def test_the_kernels_compile(gpu, n, dtype, monkeypatch):
    pytest.importorskip("triton")
    from triton_tools import assert_shared_memory_fits, compiled_for

    monkeypatch.setattr(torch.version, "hip", "7.0" if gpu == "gfx942" else None)
    with compiled_for(gpu) as kernels:
        counts = []
        for T in (300, 1, 16):
            with_gradients(mhc.mhc_pre, draw("mhc_pre", (T,), n, 256, dtype))
            with_gradients(connection, draw("mhc_pre", (T,), n, 256, dtype))
            with_gradients(mhc.mhc_post, draw("mhc_post", (T,), n, 256, dtype))
            counts.append(sum(map(len, kernels.values())))
    assert ("_linked_backward" in kernels) == (n == 4 and gpu != "gfx942")
    assert len(kernels.keys() - {"_linked_backward"}) == 7 and len(set(counts)) == 1, (
        "another count of tokens compiled more"
    )
    assert_shared_memory_fits(kernels, gpu)
    code = [x.asm.get("ptx") or x.asm["amdgcn"] for binaries in kernels.values() for x in binaries.values()]
    assert not any(word in text for text in code for word in (".tf32", "_xf32", "atom.", "_atomic_"))


def test_the_heads_empty_gradients_do_not_keep_it_from_the_kernels(triton_kernels, monkeypatch):
    monkeypatch.delattr(mamba3.ops.mhc.portable, "pre")
    monkeypatch.delattr(mamba3.ops.mhc.portable, "pre_backward")
    check("mhc_head", draw("mhc_head", (3,)))


def test_autocast_changes_nothing():
    arguments = draw("mhc_pre")
    with torch.autocast(DEVICE, BF16):
        got = with_gradients(chain, arguments)
    assert_same_bits(got, with_gradients(chain, arguments))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_one_input_to_train(reentrant):
    arguments = draw("mhc_pre")
    x = arguments.pop("residual").requires_grad_()
    y = chain(x, **arguments)
    want, again = (torch.autograd.grad(y, x, y, retain_graph=True)[0] for _ in range(2))
    checkpoint(lambda x: chain(x, **arguments), x, use_reentrant=reentrant).backward(y.detach())
    assert_same_bits({"again": again, "checkpointed": x.grad}, {"again": want, "checkpointed": want})


def test_derivatives_that_do_not_exist_are_refused():
    x = draw("sinkhorn_normalize")["x"].requires_grad_()
    y = mhc.sinkhorn_normalize(x)
    (dx,) = torch.autograd.grad(y, x, y, create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        dx.sum().backward()
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode"):
        mhc.sinkhorn_normalize(forward_ad.make_dual(x.detach(), x.detach()))


def test_opcheck():
    with Recorder() as recorder:
        with_gradients(chain, draw("mhc_pre"))
    calls = recorder.first_calls()
    assert set(calls) == set(mamba3.ops.mhc.operators.FAKE_OPS)
    for name, (op, args) in calls.items():
        opcheck(op, args, trained=not name.endswith("backward"))


def test_fake_and_meta_tensors():
    arguments = draw("mhc_pre")
    with FakeTensorMode() as mode:
        fake = chain(**each_tensor(mode.from_tensor, arguments))
    for y in (fake, chain(**each_tensor(lambda x: x.to("meta"), arguments))):
        assert (y.shape, y.dtype) == (arguments["residual"].shape, BF16)


def test_training_compiles_whole_for_any_length(fresh_compiler):
    compiled = torch.compile(chain, fullgraph=True, dynamic=True, backend="aot_eager")
    for S in (7, 11):
        arguments = draw("mhc_pre", (2, S))
        with torch.compiler.set_stance("default" if S == 7 else "fail_on_recompile"):
            assert_near(with_gradients(compiled, arguments), with_gradients(chain, arguments))


def test_a_compiled_call_writes_out(fresh_compiler):
    arguments = draw("mhc_post")
    out = torch.zeros_like(arguments["residual"])
    torch.compile(mhc.mhc_post, fullgraph=True, backend="aot_eager")(**arguments, out=out)
    assert torch.equal(out, mhc.mhc_post(**arguments))


@needs_gpu
def test_a_cuda_graph_follows_new_inputs():
    arguments = draw("mhc_pre")
    grad = torch.randn_like(arguments["residual"])
    replay = replayed(lambda: with_gradients(chain, arguments, lambda _: grad))
    arguments["residual"].neg_()
    arguments["fn"].mul_(2)
    assert_same_bits(replay(), with_gradients(chain, arguments, lambda _: grad))


@pytest.mark.parametrize("name", NAMES)
def test_a_bad_tensor_is_named(name):
    arguments = draw(name, weighted=True)
    tensors = {key: x for key, x in arguments.items() if torch.is_tensor(x)}
    for key, x in tensors.items():
        alone = key == "residual" or len(tensors) == 1
        bad = [(TypeError, x.int()), (TypeError, 1.0), (ValueError, x[..., :0])]
        for error, value in bad + ([] if alone else [(ValueError, x.to("meta")), (ValueError, x[None])]):
            with pytest.raises(error, match=f"^{key} must"):
                getattr(mhc, name)(**arguments | {key: value})


@pytest.mark.parametrize(
    ("name", "key", "value", "error"),
    [
        ("mhc_pre", "mhc_mult", 3, ValueError),
        ("mhc_pre", "sinkhorn_repeat", 0, ValueError),
        ("mhc_pre", "sinkhorn_eps", float("nan"), ValueError),
        ("mhc_pre", "post_mult_value", "2", TypeError),
        ("mhc_head", "norm_eps", -1, ValueError),
        ("mhc_head", "n_splits", 0, ValueError),
        ("mhc_post", "residual", torch.zeros(9, 4), ValueError),
        ("mhc_post", "out", torch.zeros(3), ValueError),
        ("expand_to_mhc", "mhc_mult", 9, ValueError),
        ("sinkhorn_normalize", "repeat", 2.0, TypeError),
    ],
)
def test_a_bad_option_is_named(name, key, value, error):
    with pytest.raises(error, match=f"^{key} "):
        getattr(mhc, name)(**draw(name) | {key: value})
