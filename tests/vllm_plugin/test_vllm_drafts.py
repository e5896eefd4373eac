"""Speculative decoding: a SISO model that `mamba3.hf` saved, and a hybrid."""

import pytest

from engines import BLOCK, DRAFTS, HYBRID, MAMBA2, SISO, VOCABULARY, random_checkpoint, running
from mamba3.vllm.config import pages_copy

CASES = {"siso": (SISO, True), "siso without a prefix cache": (SISO, False), "hybrid": (HYBRID, True)}
CASES["mamba2"] = (MAMBA2, True)


@pytest.fixture(scope="module", params=CASES)
def engine(request, tmp_path_factory):
    entries, caches = CASES[request.param]
    if caches and pages_copy() is None:
        pytest.skip("this vLLM cannot keep drafts in a prefix cache")
    folder = tmp_path_factory.mktemp("drafts")
    path = random_checkpoint(folder, through_transformers=True, vocab_size=VOCABULARY, tie_embeddings=False, **entries)
    with running(path, speculative_config=dict(DRAFTS), enable_prefix_caching=caches) as engine:
        engine.caches = caches
        yield engine


@pytest.fixture
def scripted(engine, monkeypatch):
    engine.script_drafts(monkeypatch)


def test_drafts_from_ngrams(engine):
    engine.check([[1, 2, 3] * 3, [5]], 4)
    assert engine.calls("draft")


def test_any_part_of_a_draft_is_accepted(engine, scripted):
    engine.check(engine.prompts(1, BLOCK - 6, 60, 12, BLOCK - 2, seed=0), 14)
    assert {count for accepted in engine.calls("draft") for count in accepted} == {1, 2, 3, 4}
    assert ["draft", "prefill"] in [[call.kind for call in step] for step in engine.steps]


def test_the_next_turn_of_a_conversation(engine, scripted):
    """The first turn's drafts cross the end of a block."""
    (prompt,) = engine.prompts(2 * BLOCK - 5, seed=1)
    (first,) = engine.check([prompt], 12)
    (second,) = engine.check([[*prompt, *first.outputs[0].token_ids, 1, 2]], 4)
    assert (second.num_cached_tokens >= BLOCK) == engine.caches
