"""Models on caches with delayed writes: steps, drafts, saved slots and `generate`."""

import pytest
import torch

from harness import DEVICE, assert_close, assert_same_bits, mamba3, offsets
from models import HYBRID, LAYER, VOCABULARY, ids, limit, small

KINDS = {
    "mimo": {},
    "siso": {"ssm_cfg": {"d_state": 16, "headdim": 16, "ngroups": 2, "is_outproj_norm": True}},
    "odd width": {"ssm_cfg": LAYER | {"rope_fraction": 0.1875, "mimo_rank": 3}},
    "usual mimo": {"d_model": 256, "n_layer": 1, "ssm_cfg": {"is_mimo": True}},
    "usual siso": {"d_model": 256, "n_layer": 1, "ssm_cfg": {}},
    "hybrid of Mamba-2": HYBRID,
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def varied(backend, dtype=torch.float32, **changed):
    """No two heads, ranks or columns have the same parameters."""
    model, generator = small((backend, dtype), **changed), torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.dim() != 2:
            parameter.add_(0.2 * torch.randn(parameter.shape, generator=generator).to(parameter))
    return model


def exact_logits(model, tokens):
    twin = mamba3.Mamba3LM(model.config, DEVICE, torch.float64, backend="portable").double()
    twin.load_state_dict(model.state_dict())
    return twin(tokens).logits


def in_pieces(model, tokens, cache, lengths):
    return torch.cat([model(piece, cache=cache).logits for piece in tokens.split(lengths, dim=1)], dim=1)


def ints(*values):
    return torch.tensor(values, device=DEVICE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_prefills_and_steps(kind, dtype, backend):
    model, tokens = varied(backend, dtype, **KINDS[kind]), ids(2, 32)
    cache = model.allocate_inference_cache(3, 40, delayed_writes=True).at(ints(2, 0))
    got = in_pieces(model, tokens, cache, [1, 5, *[1] * 19, 6, 1])
    assert_close({"logits": got}, {"logits": exact_logits(model, tokens)}, dtype, limit=limit(dtype))


def test_a_hooked_norm_still_steps(backend):
    model, tokens, seen = varied(backend), ids(2, 4), []
    model.backbone.layers[0].mixer.B_norm.register_forward_hook(lambda *_: seen.append(1))
    got = in_pieces(model, tokens, model.allocate_inference_cache(2, delayed_writes=True), 1)
    assert len(seen) == 4
    assert_close({"logits": got}, {"logits": exact_logits(model, tokens)}, torch.float32, limit=1e-4)


@pytest.mark.parametrize("fused", [False, True], ids=["accept", "num_accepted"])
def test_drafts(fused, backend):
    model, tokens, wrong = varied(backend), ids(2, 12), ids(1, 8, seed=1)[0]
    cache = model.allocate_inference_cache(3, delayed_writes=True).at(ints(2, 0))
    model(tokens[:, :3], cache=cache)
    packed = torch.cat((tokens[0, 3:5], wrong[:3], tokens[1, 3:8]))[None]  # of which 2 and all 5 are right
    first = model(packed, cu_seqlens=offsets((5, 5)), cache=cache.draft()).logits[0]
    if not fused:
        cache.accept(ints(2, 5))
    second = model(
        torch.stack((tokens[0, 5:9], tokens[1, 8:])), cache=cache.draft(ints(2, 5) if fused else None)
    ).logits
    exact = exact_logits(model, tokens)
    got, want = torch.cat((first[:2], second[0], first[5:], second[1])), torch.cat((exact[0, 3:9], exact[1, 3:]))
    assert_close({"logits": got}, {"logits": want}, torch.float32, limit=1e-4)


def test_what_cannot_draft_says_so():
    for model, delayed in ((small(), False), (small(**HYBRID), True)):
        with pytest.raises(ValueError, match="Mamba3 layers only, and a cache allocated with delayed_writes=True"):
            model.allocate_inference_cache(1, 8, delayed_writes=delayed).draft()
    model = small()
    cache = model.allocate_inference_cache(1, delayed_writes=True).draft()
    with pytest.raises(ValueError, match="a draft may have 8 tokens"):
        model(ids(1, 9), cache=cache)
    with torch.enable_grad(), pytest.raises(RuntimeError, match="a draft needs a call without gradients"):
        model(ids(1, 2), cache=cache)
    with pytest.raises(ValueError, match="delayed_writes must be True, False or 'auto'"):
        model.allocate_inference_cache(1, delayed_writes=4)


@pytest.mark.parametrize("kind", ["mimo", "hybrid of Mamba-2"])
def test_saved_and_copied_slots_are_complete(kind, backend):
    model, tokens = varied(backend, **KINDS[kind]), ids(2, 7)
    delayed, plain, again = (model.allocate_inference_cache(3, 8, delayed_writes=x) for x in (True, False, True))
    for cache in (delayed, plain):
        in_pieces(model, tokens[:, :6], cache.at(ints(2, 0)), [2, 1, 1, 1, 1])
        cache.copy_slots([2], [1])
        cache.clear([2])
    saved, want = delayed.state_dict([1, 2, 0]), plain.state_dict([1, 2, 0])
    assert {name: x.dtype for name, x in saved.items()} == {name: x.dtype for name, x in want.items()}
    del want["seqlen_offset"]
    assert_close(saved, want, torch.float32, limit=1e-4)
    again.load_state_dict(saved, [0, 1, 2])
    assert_same_bits(again.state_dict(), saved)
    got = model(tokens[:, 6:], cache=again.at(ints(0, 2))).logits
    assert_close({"logits": got}, {"logits": exact_logits(model, tokens)[:, 6:]}, torch.float32, limit=1e-4)


@pytest.mark.parametrize("kind", ["mimo", "hybrid of Mamba-2"])
def test_generate_delays_its_writes_on_the_kernels(kind, backend, monkeypatch):
    model, prompts, made = varied(backend, **KINDS[kind]), ids(2, 3), []
    allocate = model.allocate_inference_cache
    monkeypatch.setattr(model, "allocate_inference_cache", lambda *a, **k: made.append(allocate(*a, **k)) or made[-1])
    tokens = model.generate(prompts, 20)
    state = made[0].key_value_memory_dict[0]
    assert isinstance(state.ssm if hasattr(state, "ssm") else state, mamba3.DelayedPool) == (backend == "cuda")
    assert torch.equal(tokens[:, 3:], exact_logits(model, tokens)[:, 2:-1, :VOCABULARY].argmax(-1))
    given = allocate(2, 32, delayed_writes=True)
    assert torch.equal(model.generate(prompts, 20, cache=given, ssm_dtype=torch.float32), tokens)
