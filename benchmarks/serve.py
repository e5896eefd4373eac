"""vLLM beside `Mamba3LM.generate` for the 1.5B MIMO shape: decoding, the time to the first token, and the error.

vLLM finds the plugin in an installed wheel, so both run on that and not on build/.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import mamba3
from generate import PROMPT, SETTLING, SHAPES, TINY, Clock
from harness import meters
from harness.package import DEVICE

# Before vLLM is imported. It would report its use, and aim a socket at a public address to learn its own.
os.environ.update(dict.fromkeys(("VLLM_NO_USAGE_STATS", "VLLM_DO_NOT_TRACK", "DO_NOT_TRACK"), "1"))
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_LOOPBACK_IP="127.0.0.1")

import vllm

COMPARED = 4  # the requests whose log-probabilities are compared


def greedy(tokens: int, **options: Any) -> Any:
    return vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)


def requests(prompts: torch.Tensor) -> list[dict[str, Any]]:
    return [{"prompt_token_ids": row} for row in prompts.tolist()]


def generate_rate(model: Any, prompts: torch.Tensor, tokens: int) -> float:
    clock = Clock()
    model.generate(prompts, SETTLING + tokens + 1, streamer=clock)
    return len(prompts) * tokens / (clock.times[SETTLING + tokens] - clock.times[SETTLING])


def vllm_rate(llm: Any, prompts: torch.Tensor, tokens: int) -> float:
    """Tokens a second while all requests decode: from when the last has settled until the first ends."""
    engine, marks = llm.llm_engine, []
    counts: dict[str, int] = {}
    for i, request in enumerate(requests(prompts)):
        engine.add_request(str(i), request, greedy(SETTLING + tokens + 1))
    while engine.has_unfinished_requests():
        counts |= {result.request_id: len(result.outputs[0].token_ids) for result in engine.step()}
        if (
            len(counts) == len(prompts)
            and SETTLING <= min(counts.values()) <= max(counts.values()) <= SETTLING + tokens
        ):
            marks.append((time.perf_counter(), sum(counts.values())))
    if len(marks) < 2:
        raise SystemExit(f"error: the engine never decoded all {len(prompts)} requests at once")
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def median_rate(run: Callable[[], float]) -> float:
    """Of three runs, after one that warms up."""
    return statistics.median([run() for _ in range(4)][1:])


def median_ms(call: Callable[[torch.Tensor], Any], prompts: torch.Tensor) -> float:
    """Each call has another prompt, so that no prefix is cached. The first warms up."""
    return statistics.median([meters.wall_ms(partial(call, row[None]), DEVICE) for row in prompts][1:])


def errors(llm: Any, model: Any, exact_model: Any, prompts: torch.Tensor, tokens: int) -> list[float]:
    """vLLM's and the model's largest error in the log-probabilities of vLLM's tokens, against float32."""
    results = llm.generate(requests(prompts), greedy(tokens, logprobs=0), use_tqdm=False)
    outputs = [result.outputs[0] for result in results[:COMPARED]]
    chosen = torch.tensor([list(output.token_ids) for output in outputs], device=DEVICE)
    served = [[top[token].logprob for top, token in zip(x.logprobs, x.token_ids, strict=True)] for x in outputs]

    def scores(scorer: Any) -> torch.Tensor:
        logits = scorer(torch.cat((prompts[:COMPARED], chosen), dim=1)).logits[:, PROMPT - 1 : -1]
        return logits.float().log_softmax(-1).gather(2, chosen[..., None])[..., 0]

    exact = scores(exact_model)
    return [(x - exact).abs().max().item() for x in (torch.tensor(served, device=DEVICE), scores(model))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a shrunken model and load; needs no GPU")
    parser.add_argument("--requests", type=int, help="how many decode at once (default: 128)")
    parser.add_argument("--engine", type=json.loads, default={}, help="more arguments of vllm.LLM, as JSON")
    args = parser.parse_args()
    on_gpu = DEVICE.type == "cuda"
    if not (on_gpu or args.tiny):
        parser.error("there is no GPU; --tiny runs without one")
    if args.requests is not None and args.requests < 1:
        parser.error(f"--requests must be at least 1, got {args.requests}")
    batch, tokens, long = (4, 4, 32) if args.tiny else (128, 128, 2048)
    batch = args.requests or batch

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    shape: dict[str, Any] = TINY if args.tiny else SHAPES["1.5B"]
    config = mamba3.Mamba3Config(**shape, ssm_cfg={"is_mimo": True, "mimo_rank": 4})
    model = mamba3.Mamba3LM(config, DEVICE, torch.bfloat16, backend="cuda" if on_gpu else "portable")
    prompts, documents = (
        torch.randint(config.vocab_size, size, device=DEVICE) for size in ((batch, PROMPT), (6, long))
    )
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, safe_serialization=True)
        exact_model = mamba3.Mamba3LM.from_pretrained(folder, DEVICE, torch.float32, backend="portable")
        # Half of the GPU is for the two models here. `vllm serve` keeps statistics, which `LLM` by default does not.
        limits = {"max_num_seqs": batch, "max_model_len": 2 * long, "gpu_memory_utilization": 0.5}
        settings = limits | {"dtype": "bfloat16", "skip_tokenizer_init": True, "disable_log_stats": False} | args.engine
        llm = vllm.LLM(folder, **settings)

    plain_rate, plain_one = (median_rate(partial(generate_rate, model, x, tokens)) for x in (prompts, prompts[:1]))
    plain_ms = median_ms(lambda prompt: model.generate(prompt, 1), documents)
    rate, one = (median_rate(partial(vllm_rate, llm, x, tokens)) for x in (prompts, prompts[:1]))
    ms = median_ms(lambda prompt: llm.generate(requests(prompt), greedy(1), use_tqdm=False), documents)
    error, plain_error = errors(llm, model, exact_model, prompts, tokens)

    graphs = llm.llm_engine.vllm_config.compilation_config.cudagraph_mode
    print(f"\n{torch.cuda.get_device_name() if on_gpu else 'CPU'}, vLLM {vllm.__version__}, CUDA graphs {graphs}")
    print(", ".join(f"{name}={value}" for name, value in settings.items()))
    print(f"{sum(p.numel() for p in model.parameters()):,} random parameters in bfloat16\n")
    print("| Figure | vLLM | generate | Ratio |\n|---|---|---|---|")
    for name, served, plain, form in (
        (f"Tokens/s, {batch} requests at once", rate, plain_rate, ",.0f"),
        ("Tokens/s, one request", one, plain_one, ",.0f"),
        (f"First token after {long} tokens, ms", ms, plain_ms, ".1f"),
        ("Log-probability error", error, plain_error, ".2e"),
    ):
        print(f"| {name} | {served:{form}} | {plain:{form}} | {served / plain:.2f} |")
    print("\nError: the largest in the log-probabilities of vLLM's tokens, against the model in float32.")
    print("Beside vLLM's is that of the model's own forward pass in bfloat16.")


if __name__ == "__main__":
    main()
