"""transformers' `generate` with the cache, beside the same search without one."""

import copy

import pytest
import torch
import transformers

from harness import DEVICE, error, mamba3
from hf_models import KINDS, WORDS, counting, hf, text, tiny, tokenizer, twin
from models import ids, small

FLOAT64 = ("portable", torch.float64)
pytestmark = pytest.mark.filterwarnings("ignore:mamba3 falls back")


def exact(kind="mamba3", seed=0):
    return twin(small(FLOAT64, seed, **KINDS[kind] | {"vocab_size": 56}))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_greedy_tokens_with_padding_on_either_side(kind, side):
    plain = small(FLOAT64, **KINDS[kind] | {"vocab_size": 56})
    tokens, mask = ids(2, 6), torch.ones_like(ids(2, 6))
    mask[0, slice(2) if side == "left" else slice(4, 6)] = 0
    model, want = twin(plain), plain.generate(tokens, 6, attention_mask=mask, cuda_graph=False)
    for options in ({}, {"use_cache": False}):
        assert torch.equal(model.generate(tokens, attention_mask=mask, max_new_tokens=6, **options), want)
    embeds = model.get_input_embeddings()(tokens)
    assert torch.equal(model.generate(inputs_embeds=embeds, attention_mask=mask, max_new_tokens=6), want[:, 6:])


def test_decoding_takes_the_step(monkeypatch):
    step, steps = mamba3.nn.functional.stepped, []
    monkeypatch.setattr(mamba3.nn.functional, "stepped", lambda *args: steps.append(1) or step(*args))
    tiny().generate(ids(2, 6), attention_mask=ids(2, 6) > 9, max_new_tokens=4)
    assert len(steps) == 2 * 3


@pytest.mark.parametrize("kind", ["mamba3", "hybrid"])
def test_beam_search(kind):
    model, tokens, mask = exact(kind), ids(2, 5), torch.ones_like(ids(2, 5))
    mask[1, :2] = 0
    options = {"attention_mask": mask, "num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 5}
    options |= {"return_dict_in_generate": True, "output_scores": True}
    got, want = (model.generate(tokens, **options, use_cache=cached) for cached in (True, False))
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.sequences_scores, want.sequences_scores)
    assert (got.beam_indices[:, 1:] != got.beam_indices[:, :-1])[:, 1:].any()  # some beam changed its row


@pytest.mark.parametrize("kind", ["mamba3", "hybrid"])
def test_a_cache_is_continued(kind):
    model, tokens = exact(kind), ids(2, 5)
    first = model.generate(tokens, max_new_tokens=3, return_dict_in_generate=True)
    assert first.cache and repr(first.cache) == "Mamba3Cache(layers=2, length=7)"
    longer = torch.cat((first.sequences, ids(2, 4, seed=1)), dim=1)
    want, seen = model.generate(longer, max_new_tokens=4), []
    model.backbone.embedding.register_forward_hook(lambda _, given, __: seen.append(given[0].shape[1]))
    assert torch.equal(model.generate(longer, cache=copy.deepcopy(first.cache), max_new_tokens=4), want)
    assert seen == [5, 1, 1, 1]
    assert torch.equal(model.generate(longer, cache=first.cache, max_new_tokens=4, prefill_chunk_size=2), want)


@pytest.mark.parametrize(("kind", "prompt"), [("mamba3", 5), ("hybrid", 70)])
def test_an_assistant_changes_no_token(kind, prompt, monkeypatch):
    model, assistant, tokens, crops = exact(kind), exact(kind), ids(1, prompt), []
    with torch.no_grad():  # so that it is often right, but not always
        assistant.lm_head.weight = torch.nn.Parameter(assistant.lm_head.weight * (ids(56, 1) > 10))
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    crop = hf.Mamba3Cache.crop
    monkeypatch.setattr(hf.Mamba3Cache, "crop", lambda cache, n: crops.append(int(n)) or crop(cache, n))
    options = {"max_new_tokens": 24, "return_dict_in_generate": True, "output_logits": True}
    got, want = model.generate(tokens, assistant_model=assistant, **options), model.generate(tokens, **options)
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.logits, want.logits)
    assert 0 in crops and min(crops) < 0 and len(set(crops)) > 2


@pytest.mark.parametrize("kind", ["mamba3", "hybrid"])
@torch.no_grad()
def test_cropping_and_choosing_rows(kind):
    model, tokens, cache = exact(kind), ids(2, 90), hf.Mamba3Cache()
    mask = tokens > 5
    want = model(tokens, mask).logits

    def run(start, end, rows=slice(None)):
        assert cache.get_seq_length() == start
        got = model(tokens[rows, start:end], mask[rows, :end], past_key_values=cache).logits
        assert error(got, want[rows, start:end]) < 1e-9

    run(0, 4)
    with pytest.raises(ValueError, match="has recorded 0 tokens"):
        cache.crop(-1)
    cache.activate_past_recording()
    run(4, 9), run(9, 10), cache.crop(-2), cache.crop(-1)
    run(7, 85), cache.crop(-5)
    cache.batch_repeat_interleave(2)
    run(80, 83, [0, 0, 1, 1])
    cache.batch_select_indices(torch.tensor([3]))
    cache.crop(-3)
    run(80, 90, [1])
    with pytest.raises(ValueError, match="holds 1 rows, but the batch has 2"):
        model(tokens, cache=cache)
    cache.reset()
    run(0, 4)


def test_another_kind_of_cache_is_refused():
    with pytest.raises(ValueError, match="cache_implementation cannot be 'static'"):
        tiny().generate(ids(1, 3), max_new_tokens=2, cache_implementation="static")


def test_the_pipeline(tmp_path):
    plain, prompts = small(vocab_size=len(WORDS)), [counting(0, 5), counting(7, 2)]
    twin(plain).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    hf.register()
    pipeline = transformers.pipeline("text-generation", str(tmp_path), device=DEVICE)
    results = pipeline(
        list(map(text, prompts)), max_new_tokens=5, do_sample=False, batch_size=2, return_full_text=False
    )
    for (result,), prompt, want in zip(results, prompts, plain.generate(prompts, 5, eos_token_id=1), strict=True):
        assert result["generated_text"].split() == [WORDS[token] for token in want[len(prompt) :] if token > 2]
