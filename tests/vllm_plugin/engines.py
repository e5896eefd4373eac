"""Small checkpoints, engines that serve them, and the comparison of an engine's results with `Mamba3LM`'s."""

import gc
import itertools
import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from vllm import LLM, SamplingParams

import mamba3

FIXTURES = Path(__file__).parents[1] / "fixtures"
ON_GPU = os.environ["VLLM_TARGET_DEVICE"] == "cuda"
TOLERANCE = 1e-3 if ON_GPU else 1e-5  # of a log-probability in float32, which a GPU may multiply as TF32
BLOCK, BUDGET = 32, 48  # the tokens of a cached block, and of one step
OPTIONS = {
    **({"gpu_memory_utilization": 0.1} if ON_GPU else {"worker_cls": "cpu_worker.Worker"}),
    "dtype": "float32",
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": BUDGET,
    "block_size": BLOCK,
    "kv_cache_memory_bytes": 16 << 20,
}
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
VOCABULARY = 20
SISO = {"ssm_cfg": {"d_state": 16, "headdim": 16, "ngroups": 2, "is_outproj_norm": True}, "d_intermediate": 40}
HYBRID = {
    "n_layer": 3,
    "ssm_cfg": {"d_state": 16, "headdim": 16, "is_mimo": True, "mimo_rank": 2},
    "attn_layer_idx": [1],
    "attn_cfg": {"num_heads": 4, "num_heads_kv": 2, "head_dim": 32, "causal": True, "rotary_emb_dim": 8, "d_conv": 3},
}
MAMBA2 = {"ssm_cfg": {"layer": "Mamba2", "d_state": 16, "headdim": 16, "rmsnorm": False, "D_has_hdim": True}}


def written_by_mamba_ssm(name, folder):
    """Without the fixture's expected results, which vLLM would take for weights."""
    return shutil.copytree(FIXTURES / name, folder / name, ignore=shutil.ignore_patterns("expected.*"))


def random_checkpoint(folder, through_transformers=False, **entries):
    """No two heads have the same parameters, and a state lasts for tens of tokens."""
    torch.manual_seed(0)
    model = mamba3.Mamba3LM(mamba3.Mamba3Config(**{"d_model": 32, "n_layer": 2} | entries))
    with torch.no_grad():
        for name, p in model.named_parameters():
            p.add_(torch.randn_like(p) * 0.1)
            if name.endswith("dt_bias"):
                p.copy_(torch.rand_like(p) - 4)
    model.save_pretrained(folder / "plain")
    if not through_transformers:
        return folder / "plain"
    mamba3.hf.Mamba3ForCausalLM.from_pretrained(folder / "plain").save_pretrained(folder / "hf")
    return folder / "hf"


class Call(NamedTuple):
    """One call of a function of the plugin's `states`."""

    kind: str
    values: list  # `has_state` of a prefill, the slots of a step, and `accepted` of a draft


class Engine:
    def __init__(self, path, **options):
        self.llm = LLM(str(path), skip_tokenizer_init=True, **OPTIONS | options)
        self.model = mamba3.Mamba3LM.from_pretrained(path, dtype=torch.float32)
        self.steps = []  # for each of the last check's steps, the first layer's calls

    def prompts(self, *lengths, seed):
        generator = torch.Generator().manual_seed(seed)
        return [torch.randint(self.model.config.vocab_size, (n,), generator=generator).tolist() for n in lengths]

    def check(self, prompts, counts):
        """Serves the prompts together. Each must get `generate`'s tokens, and the model's log-probabilities."""
        counts = [counts] * len(prompts) if isinstance(counts, int) else counts
        sampling = [SamplingParams(temperature=0, max_tokens=n, logprobs=3, detokenize=False) for n in counts]
        self.steps.clear()
        results = self.llm.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
        for prompt, count, result in zip(prompts, counts, results, strict=True):
            (output,) = result.outputs
            tokens, exact = expected(self.model, prompt, count)
            assert list(output.token_ids) == tokens
            for top, row in zip(output.logprobs, exact, strict=True):
                got = [entry.logprob for entry in top.values()]
                assert got == pytest.approx(row[list(top)].tolist(), abs=TOLERANCE)
        return results

    def calls(self, kind):
        return [call.values for step in self.steps for call in step if call.kind == kind]

    def watch(self, patch):
        """Notes the calls of an engine that runs in this process, and fills its states' memory with NaN."""
        from mamba3.vllm import states

        (served,) = self.llm.apply_model(lambda model: model)
        mixers = [block.mixer for block in served.backbone.layers if hasattr(block.mixer, "D")]
        served.backbone.register_forward_pre_hook(lambda *_: self.steps.append([]))

        def noted(kind, function):
            def call(args, *others):
                if getattr(args, "layer", args).D is mixers[0].D:
                    self.steps[-1].append(Call(kind, others[-1].tolist()))
                return function(args, *others)

            return call

        for kind in ("prefill", "step", "draft"):
            for name in (kind, f"mamba2_{kind}"):
                patch.setattr(states, name, noted(kind, getattr(states, name)))
        for mixer in mixers:
            for part in mixer.kv_cache:
                part[1:] = -1  # every bit set
        self.served = served

    def script_drafts(self, patch):
        """In turn, the drafts are right in their first 3, 0, 2, 1 and 3 tokens. A random model repeats no n-grams."""
        (speculator,) = self.llm.collective_rpc(lambda worker: worker.model_runner.speculator)
        requests, rights = speculator.req_states, itertools.cycle([3, 0, 2, 1, 3])

        def propose(input_batch, *args, **kwargs):
            drafts = []
            for i in input_batch.idx_mapping.tolist():
                so_far = requests.all_token_ids.gpu[i, : requests.total_len.gpu[i]].tolist()
                wrong = torch.arange(3) == next(rights)
                drafts.append((self.model.generate([so_far], 3)[0][-3:] + wrong) % VOCABULARY)
            return torch.stack(drafts).to(input_batch.idx_mapping.device)

        patch.setattr(speculator, "propose", propose)

    def close(self):
        self.llm.llm_engine.engine_core.shutdown()
        del self.llm
        gc.collect()  # now, since the remains of an engine would take the next one's process groups with them


@torch.no_grad()
def expected(model, prompt, count):
    """The greedy continuation, and the log-probabilities (count, vocab_size) before each of its tokens."""
    whole = model.generate([prompt], count)[0]
    logits = model(whole[None]).logits[0, len(prompt) - 1 : -1, : model.config.vocab_size]
    return whole[len(prompt) :].tolist(), logits.log_softmax(-1)


@contextmanager
def running(path, **options):
    engine = Engine(path, **options)
    try:
        with pytest.MonkeyPatch.context() as patch:
            if options.get("tensor_parallel_size", 1) == 1:
                engine.watch(patch)
            yield engine
    finally:
        engine.close()


def preemptions(engine):
    return sum(metric.value for metric in engine.llm.get_metrics() if metric.name == "vllm:num_preemptions")
