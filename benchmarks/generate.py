"""Tokens a second through `Mamba3LM.generate` for two MIMO shapes, beside the bound that memory sets."""

import argparse
import statistics
import time
from typing import Any, NamedTuple

import torch

from harness import meters, tables
from harness.package import DEVICE, load_package

BYTES_A_SECOND = 3.0e12  # what an H100 reads
PROMPT = 16
SETTLING = 8  # tokens before the steady state: the prefill, the capture and the graph's upload
SHAPES = {
    "1.5B": {"d_model": 2048, "n_layer": 24, "d_intermediate": 3824, "vocab_size": 128_256},
    "187M": {"d_model": 768, "n_layer": 12, "d_intermediate": 1264, "vocab_size": 128_256},
}
TINY = {"d_model": 64, "n_layer": 2, "d_intermediate": 128, "vocab_size": 512}


class Row(NamedTuple):
    shape: str
    batch: int
    graph: bool = True
    ssm_dtype: torch.dtype = torch.float32
    temperature: float = 0.0
    top_p: float | None = None


def variants(row: Row) -> list[Row]:
    return [row._replace(graph=False), row, row._replace(ssm_dtype=torch.bfloat16)]


ROWS = [
    *variants(Row("1.5B", 1)),
    Row("1.5B", 16),
    *variants(Row("1.5B", 128)),
    Row("1.5B", 128, temperature=0.8, top_p=0.9),
    Row("187M", 1),
]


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


def print_row(model: Any, row: Row, tokens: int) -> None:
    prompts, clock = torch.randint(model.config.vocab_size, (row.batch, PROMPT), device=DEVICE), Clock()
    options = {"cuda_graph": row.graph, "ssm_dtype": row.ssm_dtype, "temperature": row.temperature, "top_p": row.top_p}
    model.generate(prompts, SETTLING, **options)
    model.generate(prompts, SETTLING + tokens + 1, streamer=clock, **options)
    # times[0] is the prompt's. The last token is left out, since the host reads it without queueing another step.
    ms = (clock.times[SETTLING + tokens] - clock.times[SETTLING]) / tokens * 1e3
    short = [meters.wall_ms(lambda: model.generate(prompts, SETTLING, **options), DEVICE) for _ in range(3)]
    bound = bound_ms(model, row.batch, row.ssm_dtype)
    cells = (
        row.shape,
        row.batch,
        str(row.ssm_dtype).removeprefix("torch."),
        "yes" if row.graph else "no",
        f"temperature {row.temperature}, top_p {row.top_p or 1}" if row.temperature else "greedy",
        f"{ms:.3f}",
        f"{bound:.3f}",
        f"{bound / ms:.1%}",
        f"{row.batch / ms * 1e3:,.0f}",
        f"{statistics.median(short) - ms * (SETTLING - 1):.1f}",
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_kernels(model: Any, shape: str, batch: int) -> None:
    """Of an eager step. In a graph the kernels overlap, which hides part of each one's time."""
    cache = model.allocate_inference_cache(batch, delayed_writes="auto")
    tokens, likeliest = (
        torch.zeros(batch, 1, dtype=torch.long, device=DEVICE),
        load_package().ops.sampling.api.likeliest,
    )
    times = meters.kernel_ms(lambda: likeliest(model(tokens, cache=cache).logits[:, 0]), DEVICE)
    print(f"\nA greedy {shape} step at batch {batch}: {sum(times.values()):.4f} ms in {len(times)} different kernels")
    for line in tables.kernel_lines(times):
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a shrunken model; needs no GPU")
    parser.add_argument("--kernels", action="store_true", help="also each GPU kernel's time in one step")
    parser.add_argument("--batches", type=int, nargs="+", help="these batches of the 1.5B shape, in place of the rows")
    parser.add_argument("--temperature", type=float, help="for every row; 0 is greedy")
    parser.add_argument("--top-p", type=float, help="for every row")
    args = parser.parse_args()
    on_gpu = DEVICE.type == "cuda"
    if not (on_gpu or args.tiny):
        parser.error("there is no GPU; --tiny runs without one")
    if args.batches and min(args.batches) < 1:
        parser.error(f"--batches must be at least 1, got {min(args.batches)}")
    rows = [row for batch in args.batches for row in variants(Row("1.5B", batch))] if args.batches else ROWS
    sampling = {name: x for name in ("temperature", "top_p") if (x := getattr(args, name)) is not None}
    rows = list(dict.fromkeys(row._replace(**sampling, shape="tiny" if args.tiny else row.shape) for row in rows))

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    mamba3, models = load_package(), {}
    print(torch.cuda.get_device_name() if on_gpu else "CPU, where no graph is captured")
    for shape in dict.fromkeys(row.shape for row in rows):
        config = mamba3.Mamba3Config(**SHAPES.get(shape, TINY), ssm_cfg={"is_mimo": True, "mimo_rank": 4})
        models[shape] = mamba3.Mamba3LM(config, DEVICE, torch.bfloat16, backend="cuda" if on_gpu else "portable")
        print(f"{shape}: {sum(p.numel() for p in models[shape].parameters()):,} parameters in bfloat16")
    print("\n| Model | Batch | ssm | Graph | Choice | ms a step | Bound, ms | Of the bound | Tokens/s | Start, ms |")
    print("|---" * 10 + "|")
    for row in rows:
        print_row(models[row.shape], row, 4 if args.tiny else 64)
    print(f"\nBound: the weights and the states read once at {BYTES_A_SECOND / 1e12} TB/s.")
    print(f"Start: what a repeated call costs besides its steps, with the prefill of {PROMPT} tokens a row.")
    for shape, batch in dict.fromkeys(row[:2] for row in rows) if args.kernels else ():
        print_kernels(models[shape], shape, batch)


if __name__ == "__main__":
    main()
