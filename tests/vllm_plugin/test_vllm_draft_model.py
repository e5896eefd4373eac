"""Speculative decoding with drafts from a second model."""

import pytest
from transformers import LlamaConfig, LlamaForCausalLM

from engines import BLOCK, SISO, VOCABULARY, random_checkpoint, running


@pytest.fixture
def models(tmp_path):
    paths = {"ours": random_checkpoint(tmp_path, vocab_size=VOCABULARY, tie_embeddings=False, **SISO)}
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes)).save_pretrained(tmp_path / "llama")
    return paths | {"llama": tmp_path / "llama"}


def drafts_from(path):
    return {"method": "draft_model", "model": str(path), "num_speculative_tokens": 3}


def test_a_transformer_drafts(models):
    """Its keys grow past a block, so a running request does need more cache."""
    with running(models["ours"], speculative_config=drafts_from(models["llama"])) as engine:
        assert "allocate_slots" not in vars(engine.llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager)
        engine.check(engine.prompts(3, BLOCK - 4, seed=0), 6)
        assert engine.calls("draft")


@pytest.mark.parametrize("main", ["ours", "llama"])
def test_a_model_with_states_is_refused_as_the_draft_model(models, main):
    refusal = pytest.raises(ValueError, match="cannot be the draft model")
    with refusal, running(models[main], speculative_config=drafts_from(models["ours"])):
        pass
