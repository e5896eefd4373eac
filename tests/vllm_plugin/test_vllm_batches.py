"""A MIMO checkpoint that `mamba_ssm` wrote, in an engine with few slots."""

import pytest
import torch
from vllm import SamplingParams
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context

from engines import BLOCK, BUDGET, TOLERANCE, preemptions, running, written_by_mamba_ssm


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    path = written_by_mamba_ssm("lm_mimo", tmp_path_factory.mktemp("mimo"))
    with running(path, enable_prefix_caching=True, disable_log_stats=False, num_gpu_blocks_override=7) as engine:
        yield engine


def test_requests_join_and_leave_a_running_batch(engine):
    engine.check(engine.prompts(1, 5, 20, 2, 17, 1, 9, seed=0), [3, 9, 5, 1, 7, 4, 6])
    assert ["step", "prefill"] in [[call.kind for call in step] for step in engine.steps]
    assert max(map(len, engine.calls("step"))) >= 3


@pytest.mark.parametrize("length", [2 * BLOCK + 1, 2 * BUDGET + 7])
def test_a_long_prompt_comes_in_chunks(engine, length):
    engine.check(engine.prompts(length, seed=length), 3)
    assert engine.calls("prefill")[:2] == [[False], [True]]


def test_a_cached_prefix_is_not_scanned_again(engine):
    (first,) = engine.prompts(2 * BLOCK + 5, seed=1)
    assert engine.check([first], 3)[0].num_cached_tokens == 0
    results = engine.check([first[: 2 * BLOCK] + [7, 8], first], 3)
    assert [result.num_cached_tokens for result in results] == [2 * BLOCK] * 2
    assert all(map(all, engine.calls("prefill")))


def test_a_preempted_request_resumes(engine):
    """Each needs a second slot as it enters its second block."""
    before = preemptions(engine)
    engine.check(engine.prompts(*[BLOCK // 4] * 4, seed=2), BLOCK)
    assert preemptions(engine) > before


def test_the_log_probabilities_of_a_prompt(engine):
    (prompt,) = engine.prompts(BUDGET + 3, seed=3)
    sampling = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    (result,) = engine.llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
    logits = engine.model(torch.tensor([prompt])).logits[0, :-1, : engine.model.config.vocab_size]
    exact = logits.log_softmax(-1)[range(len(logits)), prompt[1:]]
    got = [entry[token].logprob for entry, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)]
    assert got == pytest.approx(exact.tolist(), abs=TOLERANCE)


def test_a_batch_padded_for_a_piecewise_graph(engine):
    """The CPU has no graphs, so the hooks give the model what vLLM gives it for one."""

    def pad(module, args):
        get_forward_context().cudagraph_runtime_mode = CUDAGraphMode.PIECEWISE
        return torch.nn.functional.pad(args[0], (0, 0, 0, 3), value=torch.nan), args[1]

    backbone = engine.served.backbone
    with backbone.register_forward_pre_hook(pad), backbone.register_forward_hook(lambda _, args, y: y[:-3]):
        engine.check(engine.prompts(3, BUDGET, seed=4), 3)


def test_the_run_that_measures_memory_has_the_most_sequences_and_touches_no_state(engine):
    pages = [block.mixer.kv_cache[0] for block in engine.served.backbone.layers]
    before = [x.clone() for x in pages]
    engine.steps.clear()
    engine.llm.collective_rpc(lambda worker: worker.model_runner._dummy_run(BUDGET, skip_attn=True, is_profile=True))
    assert engine.calls("prefill") == [[False] * 4]
    assert all(map(torch.equal, pages, before))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"backbone.layers.0.mixer.in_proj.weight": torch.zeros(2000, 128)}, r"has shape \(2000, 128\), but must"),
        ({"backbone.layers.2.norm.weight": torch.zeros(128)}, "no place for backbone.layers.2.norm.weight"),
        ({"lm_head.weight": torch.zeros(256, 128), "backbone.embedding.weight": torch.ones(256, 128)}, "differs"),
    ],
)
def test_weights_that_do_not_fit_are_refused(engine, weights, message):
    with pytest.raises(ValueError, match=message):
        engine.served.load_weights(weights.items())
