"""`generate` in a cache of the caller's, and a cache's slots as plain tensors."""

import io

import pytest
import safetensors.torch
import torch

from harness import DEVICE, mamba3
from models import Attention, ids, small
from test_generation import PROMPTS, Echo, Streamer, assert_greedy, lists, recordings, seeded  # noqa: F401

ATTENTION = {"num_heads": 2, "causal": True, "rotary_emb_dim": 8, "d_conv": 2}
MAMBA2 = {"layer": "Mamba2", "d_state": 16, "headdim": 16}
KINDS = {"mamba3": {}, "hybrid": {"ssm_cfg": MAMBA2, "attn_layer_idx": [1], "attn_cfg": ATTENTION}}
pytestmark = pytest.mark.filterwarnings("ignore:mamba3 (falls back|takes a slower path)")


@pytest.fixture(params=list(KINDS))
def model(request):
    return small(tie_embeddings=False, **KINDS[request.param])


@pytest.fixture(autouse=True)
def reading_behind(monkeypatch):
    """The host queues a step before it reads the last, as it does on a GPU."""
    monkeypatch.setattr(mamba3.nn.generation.decoding, "_is_asynchronous", lambda device: True)


def slots(*numbers):
    return torch.tensor(numbers, device=DEVICE)


def assert_same(got, want, tolerance=0.0):
    got, want = ({name: x for name, x in each.items() if name != "seqlen_offset"} for each in (got, want))
    torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)


@torch.no_grad()
def assert_holds(model, cache, slot, tokens):
    """The slot is what one call on these tokens leaves."""
    fresh = model.allocate_inference_cache(1, 40)
    if tokens:
        model(torch.tensor([tokens], device=DEVICE), cache=fresh)
    assert_same(cache.state_dict([slot]), fresh.state_dict(), 1e-3)


def test_turns_continue_one_text(model):
    cache = mamba3.Cache()
    first = lists(model.generate(PROMPTS, 3, cache=cache))
    assert first == lists(model.generate(PROMPTS, 3))
    replies = [[], [7, 8], [9]]
    second = model.generate([row[-1:] + reply for row, reply in zip(first, replies, strict=True)], 4, cache=cache)
    for slot, (row, reply, more) in enumerate(zip(first, replies, second, strict=True)):
        text = row[:-1] + more.tolist()
        assert_greedy(model, row + reply, torch.tensor(text, device=DEVICE), 4)
        assert_holds(model, cache, slot, text[:-1])


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_row_that_stops_leaves_its_slot_alone(model, recordings, cuda_graph):  # noqa: F811
    free = [row[-7:] for row in lists(model.generate(PROMPTS, 7, cuda_graph=False))]
    pool, chosen = model.allocate_inference_cache(5), slots(4, 0, 2)
    cache, stops = pool.at(chosen), [free[0][0], free[1][2], free[2][4]]
    rows = lists(model.generate(PROMPTS, 7, eos_token_id=stops, cache=cache, cuda_graph=cuda_graph))
    counts = [len(row) - len(prompt) for row, prompt in zip(rows, PROMPTS, strict=True)]
    assert min(counts) < max(counts) < 7 and len(recordings) == cuda_graph
    assert chosen.tolist() == [4, 0, 2] and cache.seqlen_offset == 18 + max(counts) - 1
    for slot, row in zip((4, 0, 2, 1, 3), (*rows, [], []), strict=True):
        assert_holds(model, pool, slot, row[:-1])


@pytest.mark.parametrize("count", [0, 1])
def test_the_last_token_stays_out_however_short_the_turn(model, count):
    cache = model.allocate_inference_cache(3, 17 + count)
    for slot, row in enumerate(lists(model.generate(PROMPTS, count, cache=cache))):
        assert_holds(model, cache, slot, row[:-1])


def test_a_streamer_that_ends_the_call_has_the_next_turns_first_token(model):
    class Impatient(Streamer):
        def put(self, tokens):
            super().put(tokens)
            if len(self.values) == 4:
                raise KeyboardInterrupt

    cache, streamer = model.allocate_inference_cache(1), Impatient()
    with pytest.raises(KeyboardInterrupt):
        model.generate(PROMPTS[:1], 9, cache=cache, streamer=streamer)
    assert_holds(model, cache, 0, torch.column_stack(streamer.values)[0, :-1].tolist())
    assert cache.seqlen_offset == 5


def test_a_processor_that_fails_leaves_the_tokens_that_it_saw(model):
    cache, seen = model.allocate_inference_cache(1), []

    def fail(input_ids, logits):
        seen[:] = input_ids[0].tolist()
        return logits if len(seen) < 5 else logits[1]

    with pytest.raises(IndexError):
        model.generate(PROMPTS[:1], 9, cache=cache, logits_processor=fail)
    assert_holds(model, cache, 0, seen)
    assert cache.seqlen_offset == 5


@pytest.mark.parametrize("mixer", [Attention, Echo])
def test_a_users_mixer_takes_no_step_past_the_stop(mixer):
    model, options = small(mixers={0: mixer}), {"cuda_graph": False, "temperature": 1.0}
    whole = model.generate(PROMPTS[:1], 8, generator=seeded(), **options)[0].tolist()
    cache, options["generator"] = model.allocate_inference_cache(1, 40), seeded()
    first = model.generate(PROMPTS[:1], 8, eos_token_id=whole[5], cache=cache, **options)[0].tolist()
    assert 4 < len(first) < 8
    assert_holds(model, cache, 0, first[:-1])
    assert first[:-1] + model.generate([first[-1:]], 11 - len(first), cache=cache, **options)[0].tolist() == whole
    with pytest.raises(ValueError, match="mixers that honour state_indices"):
        model.generate(ids(2, 3), eos_token_id=1, cache=model.allocate_inference_cache(2, 40))


def test_an_unfit_cache_is_refused_before_it_changes():
    model = small(**KINDS["hybrid"])
    cache = model.allocate_inference_cache(3, 20)
    for given, options, kind, message in [
        ({}, {}, TypeError, "cache must be a Cache"),
        (cache, {"max_new_tokens": 4}, ValueError, "max_seqlen = 20 tokens a slot, but needs 21"),
        (cache, {"ssm_dtype": torch.bfloat16}, ValueError, "allocated with torch.float32"),
        (cache.at(slots(0, 1)), {}, ValueError, "each of the 3 prompts, got 2"),
        (cache.at(slots(0, 1, 1)), {}, ValueError, "must not repeat a slot"),
        (cache.at(slots(0, 1, -1)), {}, ValueError, "0 or more and below the cache's 3"),
        (small(n_layer=1).allocate_inference_cache(3), {}, ValueError, "the model's 2 layers, got 1"),
    ]:
        with pytest.raises(kind, match=message):
            model.generate(PROMPTS, cache=given, **options)
    assert not any(x.any() for x in cache.state_dict().values())


def filled(model):
    cache = model.allocate_inference_cache(3)
    model.generate(PROMPTS, 1, cache=cache)
    return cache


def test_slots_are_copied_at_once(model):
    cache = filled(model)
    want = cache.state_dict([2, 0, 0])
    cache.copy_slots(slots(0, 2, 0), [2, 0, 1])
    assert_same(cache.state_dict(), want)
    cache.copy_slots([], [])
    for sources, targets, message in [([0], [1, 2], "equally long"), ([0, 1], [2, 2], "repeat"), ([3], [0], "below")]:
        with pytest.raises(ValueError, match=message):
            cache.copy_slots(sources, targets)


def through_torch(tensors):
    file = io.BytesIO()
    torch.save(tensors, file)
    return torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)


@pytest.mark.parametrize("stored", [through_torch, lambda x: safetensors.torch.load(safetensors.torch.save(x))])
def test_a_saved_slot_goes_on_in_another_cache(model, stored):
    cache, other, empty = filled(model), filled(model), model.allocate_inference_cache(3)
    whole, one = cache.state_dict(), stored(cache.state_dict([0]))
    want = lists(model.generate([[5]] * 3, 3, cache=cache))

    empty.load_state_dict(stored(whole))
    assert empty.seqlen_offset == 18
    assert lists(model.generate([[5]] * 3, 3, cache=empty)) == want
    other.load_state_dict(one, [2])  # over a longer text
    for slot, prompt in enumerate([*PROMPTS[:2], PROMPTS[0]]):
        assert_holds(model, other, slot, prompt)


def test_a_bad_state_dict_changes_nothing():
    model = small(**KINDS["hybrid"])
    good, cache = filled(model).state_dict(), model.allocate_inference_cache(3, 17)
    for tensors, kind, message in [
        (good, ValueError, "max_seqlen = 17 tokens a slot, but needs 18"),
        ([], TypeError, "a dictionary of tensors"),
        ({}, ValueError, "must have seqlen_offset"),
        (filled(small()).state_dict(), ValueError, "lacks layers.0.conv"),
        (good | {"layers.2.ssm": torch.ones(3)}, ValueError, "has no layers.2.ssm"),
        (good | {"layers.1.conv": good["layers.1.conv"][:2]}, ValueError, "layers.1.conv must have shape"),
        (good | {"layers.1.lengths": torch.ones(3)}, TypeError, "layers.1.lengths must be a tensor like"),
        (good | {"layers.1.kv": good["layers.1.kv"][:, :5]}, ValueError, "counts 18 tokens"),
    ]:
        with pytest.raises(kind, match=message):
            cache.load_state_dict(tensors)
    assert not any(x.any() for x in cache.state_dict().values())
