"""The engine on a GPU, on the CUDA kernels and with its CUDA graphs. The model beside it runs on the CPU."""

import pytest

from engines import BLOCK, BUDGET, DRAFTS, HYBRID, MAMBA2, SISO, VOCABULARY, random_checkpoint, running

MIMO = {"ssm_cfg": {"d_state": 32, "headdim": 16, "is_mimo": True}}
OPTIONS = {"worker_cls": "auto", "gpu_memory_utilization": 0.1, "enable_prefix_caching": True}
TOLERANCE = 1e-3  # of a log-probability; vLLM's attention multiplies float32 as TF32
TOKENS = 24


@pytest.mark.parametrize(
    "entries, drafts",
    [(MIMO, False), (SISO, True), (HYBRID, True), (MAMBA2, True)],
    ids=["mimo", "siso_drafts", "hybrid_drafts", "mamba2_drafts"],
)
def test_decoding_replays_graphs(entries, drafts, tmp_path, monkeypatch):
    path = random_checkpoint(tmp_path, vocab_size=VOCABULARY, tie_embeddings=False, **entries)
    options = {"speculative_config": dict(DRAFTS)} if drafts else {}
    options |= {"attention_backend": "TRITON_ATTN"} if entries is HYBRID else {}  # the one that takes float32
    with running(path, **OPTIONS | options) as engine:
        if drafts:
            engine.script_drafts(monkeypatch)
        engine.check(engine.prompts(1, BLOCK - 6, BUDGET + 12, 12, BLOCK - 2, seed=0), TOKENS, TOLERANCE)
        assert any(map(any, engine.calls("prefill")))

        (prompt,) = engine.prompts(2 * BLOCK - 5, seed=1)
        (first,) = engine.check([prompt], TOKENS, TOLERANCE)
        assert len(engine.steps) < 6, "a step that only decodes runs no Python"
        (second,) = engine.check([[*prompt, *first.outputs[0].token_ids, 1, 2]], 4, TOLERANCE)
        assert second.num_cached_tokens >= BLOCK
