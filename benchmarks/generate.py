"""Tokens a second through `Mamba3LM.generate` for the 1.5B MIMO shape, beside the bound that memory sets."""

import argparse
import time
from typing import Any

import torch

from harness import meters, tables
from harness.package import DEVICE, load_package

BYTES_A_SECOND = 3.0e12  # what an H100 reads
REQUIRED = 0.5  # of the bound's speed, with graphs
PROMPT = 16
SETTLING = 8  # tokens before the steady state: the prefill, the capture and the graph's upload
FULL = {"d_model": 2048, "n_layer": 24, "d_intermediate": 3824, "vocab_size": 128_256}
TINY = {"d_model": 64, "n_layer": 2, "d_intermediate": 128, "vocab_size": 512}


class Clock:
    """A streamer that notes when each token reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def bound_ms(model: Any, batch: int, ssm_dtype: torch.dtype) -> float:
    """Reading every weight and every state once. A step must also write the states."""
    states = model.allocate_inference_cache(1, ssm_dtype=ssm_dtype).key_value_memory_dict.values()
    size = sum(p.nbytes for p in model.parameters()) + batch * sum(x.nbytes for state in states for x in state)
    return size / BYTES_A_SECOND * 1e3


def print_row(
    model: Any, batch: int, graph: bool, ssm_dtype: torch.dtype, tokens: int, options: dict[str, Any]
) -> None:
    prompts, clock = torch.randint(model.config.vocab_size, (batch, PROMPT), device=DEVICE), Clock()
    options = options | {"cuda_graph": graph, "ssm_dtype": ssm_dtype}
    model.generate(prompts, SETTLING, **options)
    whole = meters.wall_ms(lambda: model.generate(prompts, SETTLING + tokens + 1, streamer=clock, **options), DEVICE)
    # times[0] is the prompt's. The last token is left out, since the host reads it without queueing another step.
    ms = (clock.times[SETTLING + tokens] - clock.times[SETTLING]) / tokens * 1e3
    bound = bound_ms(model, batch, ssm_dtype)
    cells = (
        batch,
        str(ssm_dtype).removeprefix("torch."),
        "yes" if graph else "no",
        f"{ms:.3f}",
        f"{batch / ms * 1e3:,.0f}",
        f"{batch / bound * 1e3:,.0f}",
        f"{bound / ms:.1%}",
        f"{whole - ms * (SETTLING + tokens):.0f}",
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_kernels(model: Any, batch: int) -> None:
    cache, tokens = model.allocate_inference_cache(batch), torch.zeros(batch, 1, dtype=torch.long, device=DEVICE)
    times = meters.kernel_ms(lambda: model(tokens, cache=cache).logits.argmax(-1), DEVICE)
    print(f"\nOne greedy step at batch {batch}: {sum(times.values()):.4f} ms in {len(times)} different kernels")
    for line in tables.kernel_lines(times):
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a shrunken model; needs no GPU")
    parser.add_argument("--kernels", action="store_true", help="also each GPU kernel's time in one step")
    parser.add_argument("--batches", type=int, nargs="+", help="by default 1 and 128")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    parser.add_argument("--top-p", type=float)
    args = parser.parse_args()
    on_gpu = DEVICE.type == "cuda"
    if not (on_gpu or args.tiny):
        parser.error("there is no GPU; --tiny runs without one")
    batches, tokens = args.batches or ([1, 4] if args.tiny else [1, 128]), 4 if args.tiny else 64
    if min(batches) < 1:
        parser.error(f"--batches must be at least 1, got {min(batches)}")

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    mamba3 = load_package()
    config = mamba3.Mamba3Config(**TINY if args.tiny else FULL, ssm_cfg={"is_mimo": True, "mimo_rank": 4})
    model = mamba3.Mamba3LM(config, DEVICE, torch.bfloat16, backend="cuda" if on_gpu else "portable")
    card = torch.cuda.get_device_name() if on_gpu else "CPU, where no graph is captured"
    print(f"{card}; {sum(p.numel() for p in model.parameters()):,} parameters in bfloat16\n")
    print("| Batch | ssm | Graph | ms a step | Tokens/s | Bound, tokens/s | Of the bound | Start, ms |")
    print("|---" * 8 + "|")
    options = {"temperature": args.temperature, "top_p": args.top_p}
    for batch in batches:
        for graph, ssm_dtype in ((False, torch.float32), (True, torch.float32), (True, torch.bfloat16)):
            print_row(model, batch, graph, ssm_dtype, tokens, options)
    print(f"\nBound: the weights and the states read once at {BYTES_A_SECOND / 1e12} TB/s.", end=" ")
    print(f"Required with a graph: {REQUIRED:.0%} of it.")
    print(f"Start: the rest of a call, which is the states, the prefill of {PROMPT} tokens a row and the capture.")
    for batch in batches if args.kernels else ():
        print_kernels(model, batch)


if __name__ == "__main__":
    main()
