"""The backward of `HyperConnection`, which writes the stream's gradient once, under all that autograd allows."""

import importlib
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from harness import DEVICE, GPU, assert_same_bits, mamba3, needs_gpu, poisoned, widened
from mhc_problems import BF16, assert_near, connection, cotangent, draw, mhc, with_gradients
from recording import Recorder

F32, F64 = torch.float32, torch.float64


def apart(residual, fn, scale, base, mhc_mult, branch=torch.clone, pre=mhc.mhc_pre, post=mhc.mhc_post):
    x, mixes = pre(residual, fn, scale, base, mhc_mult=mhc_mult, post_mult_value=2.0)
    return post(branch(x), residual, *mixes)


defined = partial(apart, pre=mhc.mhc_pre_ref, post=mhc.mhc_post_ref)


class Rounded(torch.autograd.Function):
    """The branch of a float64 reference: its input and that one's gradient exist only in the stream's dtype."""

    @staticmethod
    def forward(ctx, x, dtype):
        ctx.dtype = dtype
        return x.to(dtype).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad.to(ctx.dtype).to(grad.dtype), None


def check(arguments, cotangent=cotangent):
    """The stream's gradient against float64. The rest against the functions called apart."""
    with nullcontext() if GPU else poisoned():
        got = with_gradients(connection, arguments, cotangent)
    branch = lambda x: Rounded.apply(x, arguments["residual"].dtype)  # noqa: E731
    exact = with_gradients(partial(defined, branch=branch), widened(arguments), cotangent)
    assert_near(*({key: x[key] for key in ("out", "grad.residual")} for x in (got, exact)))
    want = with_gradients(apart, arguments, cotangent)
    assert_near({"grad.fn": got["grad.fn"]}, {"grad.fn": want["grad.fn"]})
    assert_near(*({key: x[key] for key in ("grad.scale", "grad.base")} for x in (got, want)))
    assert torch.equal(got["out"], want["out"])
    with torch.no_grad():
        assert torch.equal(connection(**arguments), got["out"])


@pytest.mark.parametrize(
    ("lead", "n", "h", "dtype"),
    [((2, 9), 4, 80, BF16), ((), 2, 1, BF16), ((3,), 3, 21, torch.float16), ((3,), 4, 70, F32), ((3,), 5, 70, BF16)],
    ids=str,
)
def test_sizes_and_dtypes(form, lead, n, h, dtype):
    check(draw("mhc_pre", lead, n, h, dtype))


@needs_gpu
@pytest.mark.parametrize(("n", "h", "dtype"), [(4, 7168, BF16), (4, 1280, F32), (5, 1280, BF16)], ids=str)
def test_at_full_size(n, h, dtype):
    check(draw("mhc_pre", (2, 1003), n, h, dtype))


def test_tokens_that_are_split_among_programs(triton_kernels, monkeypatch):
    monkeypatch.setattr(importlib.import_module(f"{mamba3.__name__}.ops.mhc.kernels.linked"), "MIN_TOKENS", 32)
    check(draw("mhc_pre", (35,), 2, 70))


def test_a_strided_stream_and_gradient(form):
    arguments = draw("mhc_pre", (3,))
    arguments["residual"] = arguments["residual"].mT.contiguous().mT
    check(arguments, lambda x: cotangent(x[0].T).T.expand(x.shape))


def test_float64_and_no_tokens():
    arguments = draw("mhc_pre", n=3, dtype=F64)
    assert_near(with_gradients(connection, arguments), with_gradients(defined, arguments))
    empty = with_gradients(connection, draw("mhc_pre", (2, 0)))
    assert empty["out"].shape == empty["grad.residual"].shape == (2, 0, 4, 48) and not empty["grad.fn"].any()


@pytest.fixture
def layer():
    torch.manual_seed(0)
    layer = mhc.HyperConnection(8, nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8))).to(DEVICE, F64)
    with torch.no_grad():
        layer.mixing.scale.fill_(1)
        layer.mixing.base.normal_()
    return layer


def definition_of(layer):
    return lambda stream: defined(stream, *layer.mixing.parameters(), 4, layer.sublayer)


def new_stream(tokens=5):
    return draw("mhc_pre", (2, tokens), h=8, dtype=F64)["residual"].requires_grad_()


def gradients(layer, loss, tokens=5):
    """Of the stream and the parameters that have one, after `loss(stream).backward()`."""
    stream = new_stream(tokens)
    layer.zero_grad()
    loss(stream).backward()
    leaves = {"stream": stream, **dict(layer.named_parameters())}
    return {name: x.grad for name, x in leaves.items() if x.grad is not None}


def twice(call):
    """The stream in the middle has another reader too."""

    def loss(stream):
        middle = call(stream)
        return (call(middle) + middle).sin().sum()

    return loss


def test_one_operator_writes_one_gradient_of_the_stream(layer):
    out = layer(stream := new_stream())
    written, dout = set(), cotangent(out)

    class Results(Recorder):
        def __torch_dispatch__(self, *call, **kwargs):
            results = super().__torch_dispatch__(*call, **kwargs)
            for x in results if isinstance(results, tuple) else (results,):
                if x is not None and x.numel() == stream.numel():
                    written.add(x.untyped_storage())
            return results

    with Results():
        (grad,) = torch.autograd.grad(out, stream, dout)
    assert {x.data_ptr() for x in written} - {dout.data_ptr()} == {grad.data_ptr()}


SELECTIVE = partial(create_selective_checkpoint_contexts, [mamba3.ops.mhc.operators.linked_pre.overload])


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": SELECTIVE}],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpointing_of_the_layer(layer, options):
    layer.sublayer[0].inplace = False  # a selective checkpoint refuses a change to a result that it keeps
    want = gradients(layer, twice(layer))
    assert_near(want, gradients(layer, twice(definition_of(layer))))
    assert_same_bits(gradients(layer, twice(partial(checkpoint, layer, **options))), want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_of_the_branch_alone(layer, reentrant):
    layer.sublayer[0].inplace = False
    branch = partial(checkpoint, layer.sublayer, use_reentrant=reentrant)
    assert_same_bits(gradients(layer, twice(lambda x: layer.mixing(x, branch))), gradients(layer, twice(layer)))


def test_a_retained_graph_serves_any_part_again(layer):
    def parts(call):
        inner, stream = [], new_stream()
        with layer.sublayer.register_forward_hook(lambda *given: inner.append(given[2])):
            out = call(stream)
        dout, grad = cotangent(out), partial(torch.autograd.grad, retain_graph=True)
        found = {
            "weight alone": grad(out, layer.sublayer[1].weight, 3 * dout)[0],
            "of the branch alone": grad(inner[0].square().sum(), stream)[0],
            "whole": grad(out, stream, dout)[0],
            "again": grad(out, stream, -dout)[0],
        }
        assert torch.equal(dout, cotangent(out))
        return found

    assert_near(parts(layer), parts(definition_of(layer)))


def test_hooks_see_and_replace_whole_gradients(layer):
    def hooked(call):
        seen = {}

        def loss(stream):
            middle = call(stream)
            middle.register_hook(lambda grad: seen.setdefault("middle", grad).flip(-2))
            stream.register_hook(lambda grad: seen.setdefault("first", grad) * 2)
            return call(middle).sin().sum()

        return gradients(layer, loss) | seen

    assert_near(hooked(layer), hooked(definition_of(layer)))


@pytest.mark.parametrize("frozen", ["stream", "mixing", "both"])
def test_some_inputs_are_frozen(layer, frozen):
    layer.mixing.requires_grad_(frozen == "stream")
    got, want = (
        gradients(layer, lambda x, call=call: twice(call)(x if frozen == "mixing" else x.detach()))
        for call in (layer, definition_of(layer))
    )
    assert_near(got, want)


@pytest.mark.parametrize("branch", [torch.Tensor.detach, lambda x: x], ids=["no gradient", "identity"])
def test_unusual_branches(branch):
    arguments = draw("mhc_pre", dtype=F64)
    assert_near(*(with_gradients(partial(call, branch=branch), arguments) for call in (connection, defined)))


def test_a_branch_wider_than_the_stream():
    arguments = draw("mhc_pre", dtype=F32)
    assert_near(*(with_gradients(partial(call, branch=torch.Tensor.double), arguments) for call in (connection, apart)))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "broken in the branch"])
def test_compiled(layer, fresh_compiler, whole, backend, monkeypatch):
    if not whole:
        monkeypatch.setattr(torch, "_debug_has_internal_overlap", lambda x: 0)  # torch 2.12 does not ask
        layer.sublayer[1].forward = torch.compiler.disable(layer.sublayer[1].forward)
    compiled = torch.compile(layer, fullgraph=whole, backend=backend)
    for tokens in (5, 7) if backend == "aot_eager" else (5,):  # the second has a dynamic shape
        assert_near(*(gradients(layer, twice(call), tokens) for call in (compiled, definition_of(layer))))


def test_what_is_refused(layer):
    stream = new_stream().clone()
    out = layer(stream)
    (grad,) = torch.autograd.grad(out.sum(), stream, create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        grad.sum().backward(retain_graph=True)
    stream.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    with pytest.raises(ValueError, match="^x must"):
        layer.mixing(stream, lambda x: x[..., :4])
    with pytest.raises(TypeError, match="^x must"):
        layer.mixing(stream, lambda x: (x, x))
