"""Time a language model's training step: forward, loss and backward, in bfloat16 and without an optimizer.

A row is a model, then any of its variants, joined by "+", such as siso+compiled or mimo+autocast+packed.

  siso, mimo                 ours
  peer-siso, peer-mimo       mamba_ssm's, or its recorded figures if it is not installed
  llama                      transformers' Llama of the same size

  compiled    each block is compiled
  autocast    float32 parameters under autocast
  packed      the batch is one row of 32 sequences of random lengths; ours only
  norm        with the output norm; not for Llama

Each row is also written as a JSON line, for plot.py.
"""

import argparse
import gc
import json
import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness import meters, parts, recorded
from harness.package import DEVICE, load_package
from harness.runner import Record

MODELS = ("siso", "mimo", "peer-siso", "peer-mimo", "llama")
VARIANTS = ("compiled", "autocast", "packed", "norm")
SEQUENCES = 32
WARM_UP = 2
DEFAULT_OUT = Path(__file__).resolve().parents[1] / "build/benchmarks/train.jsonl"


class Size(NamedTuple):
    d_model: int
    n_layer: int
    vocab_size: int
    siso_mlp: int
    mimo_mlp: int
    llama_mlp: int
    llama_heads: int


SIZES = {
    "1.5B": Size(2048, 24, 128_256, 4096, 3824, 5632, 16),
    "187M": Size(768, 12, 128_256, 1536, 1264, 2048, 6),
    "tiny": Size(32, 1, 96, 64, 64, 64, 2),
}
PLAIN = ("siso", "mimo", "siso+compiled", "mimo+compiled", "peer-siso", "peer-mimo", "llama+compiled")
OTHERS = tuple(f"{model}+{variant}" for model in ("siso", "mimo") for variant in VARIANTS[1:])
DEFAULT_RUNS = (("1.5B", 4, 2048, PLAIN + OTHERS), ("1.5B", 1, 16384, PLAIN), ("187M", 8, 2048, ("siso", "mimo")))

Built = tuple[nn.Module, Any, Callable[..., Tensor]]  # a model, its blocks, and its loss of a batch


def mamba_config(size: Size, is_mimo: bool, norm: bool) -> dict[str, Any]:
    layer = {"layer": "Mamba3", "is_mimo": is_mimo, "chunk_size": 16 if is_mimo else 64, "is_outproj_norm": norm}
    sizes = {"d_model": size.d_model, "n_layer": size.n_layer, "vocab_size": size.vocab_size}
    return sizes | {"d_intermediate": size.mimo_mlp if is_mimo else size.siso_mlp, "ssm_cfg": layer}


def build_ours(config: dict[str, Any], dtype: torch.dtype) -> Built:
    mamba3 = load_package()
    model = mamba3.Mamba3LM(mamba3.Mamba3Config(**config), DEVICE, dtype)
    return model, model.backbone.layers, lambda ids, **packing: model(ids, labels=ids, **packing).loss


def build_peer(config: dict[str, Any], dtype: torch.dtype) -> Built:
    from mamba_ssm.models.config_mamba import MambaConfig
    from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

    model = MambaLMHeadModel(MambaConfig(**config), device=DEVICE, dtype=dtype)

    def loss(ids: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten())

    return model, model.backbone.layers, loss


def build_llama(size: Size, S: int, dtype: torch.dtype) -> Built:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": size.d_model, "num_hidden_layers": size.n_layer, "vocab_size": size.vocab_size}
    sizes |= {"intermediate_size": size.llama_mlp, "num_attention_heads": size.llama_heads}
    config: Any = LlamaConfig.from_dict(sizes | {"max_position_embeddings": S, "tie_word_embeddings": True})
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    return model, model.model.layers, lambda ids: model(ids, labels=ids, use_cache=False).loss


def make_step(row: str, size: Size, B: int, S: int) -> Callable[[], None]:
    name, *variants = row.split("+")
    dtype = torch.float32 if "autocast" in variants else torch.bfloat16
    config = mamba_config(size, name.endswith("mimo"), "norm" in variants)
    torch.manual_seed(0)
    if name == "llama":
        model, blocks, loss = build_llama(size, S, dtype)
    else:
        model, blocks, loss = (build_peer if name.startswith("peer") else build_ours)(config, dtype)
    for block in blocks if "compiled" in variants else ():
        block.compile(fullgraph=not name.startswith("peer"))
    ids, packing = torch.randint(size.vocab_size, (B, S), device=DEVICE), {}
    if "packed" in variants:
        cuts = sorted(random.Random(0).sample(range(1, B * S), min(SEQUENCES, B * S) - 1))
        ids, packing = ids.view(1, -1), {"cu_seqlens": torch.tensor([0, *cuts, B * S], device=DEVICE).int()}

    def step() -> None:
        model.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled="autocast" in variants):
            total = loss(ids, **packing)
        total.backward()

    return step


def recall(row: str, size: str, B: int, S: int, card: str, error: ImportError) -> Record | None:
    """The recorded figures of a row that cannot run here, if there are any for this card."""
    figures = recorded.PEER_STEPS.get((row, size, B, S))
    if figures is None or card != recorded.CARD:
        print(f"| {row} | not run: {error} |")
        return None
    ms, peak = figures
    print(f"| {row}, recorded from {recorded.PEER_SOURCE} | {ms:.1f} | {B * S / ms * 1e3:,.0f} | {peak:.1f} |")
    return {"ms": ms, "peak_gib": peak, "recorded_from": recorded.PEER_SOURCE}


def measure(row: str, size: str, B: int, S: int, card: str, show_kernels: bool) -> Record | None:
    try:
        step = make_step(row, SIZES[size], B, S)
    except ImportError as error:
        return recall(row, size, B, S, card, error)
    for _ in range(WARM_UP):
        step()
    figures, peak = {}, "-"
    if DEVICE.type == "cuda":
        figures["peak_gib"] = (torch.cuda.memory_allocated() / 2**20 + meters.peak_mib(step)) / 2**10
        peak = f"{figures['peak_gib']:.1f}"
    ms, kernels = meters.eager_ms(step, DEVICE), meters.kernel_ms(step, DEVICE, calls=1)
    times = " | ".join(f"{x:.1f}" for x in (*parts.by_part(kernels), sum(kernels.values())))
    print(f"| {row} | {ms:.1f} | {B * S / ms * 1e3:,.0f} | {peak} | {times} |", flush=True)
    for name, time in kernels.items() if show_kernels else ():
        if time > ms / 1000:
            print(f"    {time:6.2f} {parts.part_of(name):8} {name[:110]}")
    return {"ms": ms} | figures


def checked_row(row: str) -> str:
    name, *variants = row.split("+")
    if name not in MODELS or not set(variants) <= set(VARIANTS):
        raise argparse.ArgumentTypeError(f"{row} is not one of {MODELS} with any of {VARIANTS}")
    if ("packed" in variants and name not in MODELS[:2]) or ("norm" in variants and name == "llama"):
        raise argparse.ArgumentTypeError(f"{name} has no such variant: {row}")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", type=checked_row, help="without any, every table of the manual")
    parser.add_argument("--size", choices=SIZES, default="1.5B", help="of the rows given")
    parser.add_argument("--shape", nargs=2, type=int, default=(4, 2048), metavar=("B", "S"), help="likewise")
    parser.add_argument("--kernels", action="store_true", help="list the GPU kernels of each row")
    parser.add_argument("--tiny", action="store_true", help="a shrunken model; needs no GPU")
    parser.add_argument("--out", type=Path, default=DEFAULT_OUT, help="default: build/benchmarks/train.jsonl")
    args = parser.parse_args()
    if DEVICE.type != "cuda" and not args.tiny:
        parser.error("there is no GPU; --tiny runs without one")
    runs = [(args.size, *args.shape, args.rows)] if args.rows else DEFAULT_RUNS
    if args.tiny:
        runs = [("tiny", 2, 24, args.rows or [row for row in PLAIN + OTHERS if "compiled" not in row] + ["llama"])]

    card = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    print(f"{card}; torch {torch.__version__}")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text("")
    for size, B, S, rows in runs:
        print(f"\n{size}, B = {B}, S = {S}. The last four columns are the profiler's, in ms.\n")
        print("| Model | ms a step | Tokens a second | Peak GiB | Products | Scan or attention | Rest | All kernels |")
        print("|---" * 8 + "|")
        for row in rows:
            if figures := measure(row, size, B, S, card, args.kernels):
                setting = {"suite": "train", "row": row, "size": size, "B": B, "S": S, "card": card}
                with args.out.open("a") as out:
                    print(json.dumps(setting | figures), file=out)
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
