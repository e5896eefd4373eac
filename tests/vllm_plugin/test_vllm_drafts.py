"""Speculative decoding: a SISO model that `mamba3.hf` saved, and a hybrid."""

import itertools

import pytest
import torch

from engines import BLOCK, DRAFTS, random_checkpoint, running
from mamba3.vllm.config import pages_copy

VOCABULARY = 20
SISO = {"ssm_cfg": {"d_state": 16, "headdim": 16, "ngroups": 2, "is_outproj_norm": True}, "d_intermediate": 40}
HYBRID = {
    "n_layer": 3,
    "ssm_cfg": {"d_state": 16, "headdim": 16, "is_mimo": True, "mimo_rank": 2},
    "attn_layer_idx": [1],
    "attn_cfg": {"num_heads": 4, "num_heads_kv": 2, "head_dim": 32, "causal": True, "rotary_emb_dim": 8, "d_conv": 3},
}
CASES = {"siso": (SISO, True), "siso without a prefix cache": (SISO, False), "hybrid": (HYBRID, True)}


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
    """In turn, the drafts are right in their first 3, 0, 2, 1 and 3 tokens. A random model repeats no n-grams."""
    (speculator,) = engine.llm.collective_rpc(lambda worker: worker.model_runner.speculator)
    requests, rights = speculator.req_states, itertools.cycle([3, 0, 2, 1, 3])

    def propose(input_batch, *args, **kwargs):
        drafts = []
        for i in input_batch.idx_mapping.tolist():
            so_far = requests.all_token_ids.gpu[i, : requests.total_len.gpu[i]].tolist()
            wrong = torch.arange(3) == next(rights)
            drafts.append((engine.model.generate([so_far], 3)[0][-3:] + wrong) % VOCABULARY)
        return torch.stack(drafts)

    monkeypatch.setattr(speculator, "propose", propose)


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
