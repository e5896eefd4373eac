"""The tokens past the last offset of `cu_seqlens` are padding in the layer and in the model."""

import copy

import pytest
import torch

from harness import DEVICE, assert_close, assert_same_bits, offsets
from models import gradients, ids, small
from plain_layer import KINDS, make_input, make_layer

S = 12
FLOAT64 = ("portable", torch.float64)


def trained(layer, u, cu_seqlens):
    u, dy = u.detach().requires_grad_(), make_input(1, S, u.dtype).flip(2)
    y = layer(u, cu_seqlens=cu_seqlens)
    names, parameters = zip(("u", u), *layer.named_parameters(), strict=True)
    grads = torch.autograd.grad(y, parameters, dy[:, : u.shape[1]])
    return {"y": y.detach()} | {f"grad.{name}": x for name, x in zip(names, grads, strict=True)}


@pytest.mark.parametrize("kind", KINDS)
def test_the_layer(kind, backend):
    layer, u = make_layer(kind, torch.bfloat16, backend=backend), make_input(1, S, torch.bfloat16)
    cu_seqlens = offsets((3, 5, 0))
    u[:, 8:] = torch.nan
    got, want = trained(layer, u, cu_seqlens), trained(layer, u[:, :8], cu_seqlens)
    for name in ("y", "grad.u"):
        assert not got[name][:, 8:].any(), name
        got[name] = got[name][:, :8]
    assert_close(got, want, torch.bfloat16)
    with torch.no_grad():
        y = layer(u, cu_seqlens=cu_seqlens)
    assert not y[:, 8:].any()
    assert_close({"y": y[:, :8]}, {"y": want["y"]}, torch.bfloat16)


def test_a_layer_with_nothing_but_padding(backend):
    layer = make_layer(dtype=torch.bfloat16, backend=backend)
    got = trained(layer, make_input(1, S, torch.bfloat16), offsets((0, 0)))
    assert [name for name, x in got.items() if x.any()] == []


@pytest.mark.parametrize("mhc_mult", [1, 2])
def test_the_model(mhc_mult):
    model, tokens, cu_seqlens = small(FLOAT64, mhc_mult=mhc_mult), ids(1, S), offsets((3, 5, 0))

    def results(tokens):
        output = model(tokens, tokens, cu_seqlens)
        last = model(tokens, cu_seqlens=cu_seqlens, last_only=True).logits
        return output.logits, output.loss, last, gradients(model, output.loss + output.logits.sum())

    (logits, *got), want = results(tokens), results(tokens[:, :8])
    assert not logits[:, 8:].any()
    torch.testing.assert_close((logits[:, :8], *got), want)


def test_a_model_with_nothing_but_padding():
    model, tokens = small(FLOAT64), ids(1, S)
    loss = model(tokens, tokens, offsets((0,))).loss
    assert loss == 0 and not gradients(model, loss).any()


def test_a_compiled_model_takes_any_tail(fresh_compiler):
    model, tokens = small(FLOAT64, n_layer=1), ids(1, S)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for lengths in (3, 5), (4, 8), (1, 2):
        real = tokens[:, : sum(lengths)]
        got, want = compiled(tokens, tokens, offsets(lengths)).loss, model(real, real, offsets(lengths)).loss
        torch.testing.assert_close((got, gradients(model, got)), (want, gradients(model, want)))


def states(cache, rows=slice(None)):
    layers = cache.key_value_memory_dict.items()
    return {f"state.{name}.{i}": x[rows] for i, state in layers for name, x in state._asdict().items()}


@pytest.mark.parametrize("slots", [None, (2, 0, -1), (2, 0, 1)], ids=str)
@pytest.mark.parametrize("lengths, padded", [((2, 3, 0), 8), ((4, 5, 0), S)], ids=str)
@torch.no_grad()
def test_a_cache(lengths, padded, slots, backend):
    """Up to 8 tokens a norm runs inside its product and rounds differently, so no padding crosses that size."""
    model, tokens, cu_seqlens = small((backend, torch.bfloat16)), ids(1, padded), offsets(lengths)
    used = sum(lengths)
    before = model.allocate_inference_cache(3)
    model(ids(3, 4, seed=1), cache=before)

    def prefill(tokens):
        cache = copy.deepcopy(before)
        view = cache if slots is None else cache.at(torch.tensor(slots, device=DEVICE))
        return model(tokens, cu_seqlens=cu_seqlens, cache=view).logits, cache

    (got, cache), (want, unpadded) = prefill(tokens), prefill(tokens[:, :used])
    assert not got[:, used:].any()
    assert_close({"y": got[:, :used]} | states(cache), {"y": want} | states(unpadded), torch.bfloat16)
    idle = 2 if slots is None else 1
    assert_same_bits(states(cache, idle), states(before, idle))
