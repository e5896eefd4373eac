"""The engine on a GPU, on the CUDA kernels and with its CUDA graphs. The model beside it runs on the CPU."""

from contextlib import closing

import pytest
import torch
from vllm import SamplingParams

from engines import (
    BLOCK,
    BUDGET,
    DRAFTS,
    HYBRID,
    MAMBA2,
    SISO,
    VOCABULARY,
    Engine,
    preemptions,
    random_checkpoint,
    running,
)

MIMO = {"ssm_cfg": {"d_state": 32, "headdim": 16, "is_mimo": True}}
OPTIONS = {"enable_prefix_caching": True}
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
        engine.check(engine.prompts(1, BLOCK - 6, BUDGET + 12, 12, BLOCK - 2, seed=0), TOKENS)
        assert any(map(any, engine.calls("prefill")))

        (prompt,) = engine.prompts(2 * BLOCK - 5, seed=1)
        (first,) = engine.check([prompt], TOKENS)
        assert len(engine.steps) < 6, "a step that only decodes runs no Python"
        (second,) = engine.check([[*prompt, *first.outputs[0].token_ids, 1, 2]], 4)
        assert second.num_cached_tokens >= BLOCK


def test_requests_come_and_go_without_a_prefix_cache(tmp_path):
    """These are a MIMO model's defaults. Three requests replay the graph for four, and slots are used again."""
    path = random_checkpoint(tmp_path, vocab_size=VOCABULARY, tie_embeddings=False, **MIMO)
    with running(path, num_gpu_blocks_override=5) as engine:
        counts = [TOKENS, 9, 40, 1, 17, 4, 30]
        engine.check(engine.prompts(1, 5, BUDGET + 12, 2, 17, 1, 9, seed=0), counts)
        assert len(engine.steps) < 12, "a step that only decodes runs no Python"


def test_a_preempted_request_resumes(tmp_path):
    path = random_checkpoint(tmp_path, vocab_size=VOCABULARY, tie_embeddings=False, **MIMO)
    with running(path, **OPTIONS, disable_log_stats=False, num_gpu_blocks_override=7) as engine:
        engine.check(engine.prompts(*[BLOCK // 4] * 4, seed=2), BLOCK + 8)
        assert preemptions(engine)


def test_prompts_replay_graphs_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
    path = random_checkpoint(tmp_path, vocab_size=VOCABULARY, tie_embeddings=False, **MIMO)
    sizes = {"cudagraph_capture_sizes": [1, 4, 16, BUDGET]}
    with closing(Engine(path, **OPTIONS, compilation_config=sizes)) as engine:
        eager_steps = []
        engine.llm.apply_model(lambda model: model.backbone.register_forward_pre_hook(lambda *_: eager_steps.append(1)))
        engine.check(engine.prompts(1, BLOCK - 6, BUDGET + 12, 12, BLOCK - 2, seed=0), TOKENS)
        assert not eager_steps


def test_bfloat16_is_as_accurate_as_the_model(tmp_path):
    """A hybrid with heads of the usual sizes, on vLLM's default attention."""
    attention = HYBRID["attn_cfg"] | {"head_dim": 64}
    entries = HYBRID | {"d_model": 128, "d_intermediate": 256, "ssm_cfg": {"is_mimo": True}, "attn_cfg": attention}
    path = random_checkpoint(tmp_path, vocab_size=256, tie_embeddings=False, **entries)
    with running(path, **OPTIONS, dtype="bfloat16") as engine:
        prompts = engine.prompts(1, BLOCK - 6, BUDGET + 12, 12, 3 * BLOCK, seed=0)
        sampling = SamplingParams(temperature=0, max_tokens=TOKENS, logprobs=0, detokenize=False)
        results = engine.llm.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
        outputs, model = [result.outputs[0] for result in results], engine.model

    def scores():
        for prompt, output in zip(prompts, outputs, strict=True):
            logits = model(torch.tensor([[*prompt, *output.token_ids]])).logits[0, len(prompt) - 1 : -1]
            yield logits.float().log_softmax(-1)[range(TOKENS), output.token_ids].tolist()

    served = [[top[token].logprob for top, token in zip(x.logprobs, x.token_ids, strict=True)] for x in outputs]
    exact = torch.tensor(list(scores()))
    model.bfloat16()
    assert (torch.tensor(served) - exact).norm() < 2 * (torch.tensor(list(scores())) - exact).norm()
