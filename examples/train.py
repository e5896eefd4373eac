"""Train a Mamba-3 on the bytes of a text file, alone or under torchrun. The same command again resumes the run.

python examples/train.py book.txt --out run
torchrun --nproc-per-node 4 examples/train.py book.txt --out run --context-parallel 2

Each rank holds the text in memory, as UTF-8 with newlines for line ends, and all ranks must see the folder --out. On
GPUs each process takes one, and runs under bfloat16 autocast. AdamW's rate rises over the first 5% of the steps, and
falls over the second half. --context-parallel must divide the number of processes, and the quotient must divide
--batch. The batches do not depend on the number of processes. On the CPU, a run that is killed and resumed with the
same command ends with the same bits as one left alone.
"""

import argparse
import hashlib
import json
import math
import os
import random
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from kernels import get_kernel
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from tqdm import tqdm

from train_checkpoints import MODEL, Checkpoints, Progress, RunError

BYTES = 256
LAYER = {"d_state": 32, "headdim": 32, "is_mimo": True, "mimo_rank": 2, "is_outproj_norm": True}
MEMORY = {"dt_min": 0.01, "dt_max": 1.0}  # the heads start with memories from a hundred bytes to one


class Place(NamedTuple):
    """The ranks form a grid. Those of one replica split the same rows, and each replica has rows of its own."""

    device: torch.device
    rank: int = 0
    size: int = 1
    context: DeviceMesh | None = None  # this rank's replica, if that has several ranks

    def share(self, batch: Tensor) -> Tensor:
        pieces = 1 if self.context is None else self.context.size()
        rows = batch.chunk(self.size // pieces)[self.rank // pieces]
        return rows.tensor_split(pieces, dim=1)[self.rank % pieces].to(self.device, torch.int64)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("text", type=Path, help="the text file")
    add("--out", type=Path, required=True, metavar="FOLDER", help="for the checkpoints and the finished model")
    add("--encoding", default="utf-8-sig", help="the file's (default: UTF-8)")
    add("--config", type=Path, metavar="FILE", help="a model's config.json, in place of --width and --layers")
    for name, default, meaning in [
        ("--width", 128, "d_model, a multiple of 16"),
        ("--layers", 4, "blocks"),
        ("--steps", 1000, "optimizer steps in all"),
        ("--batch", 8, "rows a step, on all ranks together"),
        ("--length", 256, "bytes a row"),
        ("--context-parallel", 1, "ranks that split each row"),
        ("--save-every", 100, "steps between checkpoints"),
    ]:
        add(name, type=positive, default=default, metavar="N", help=f"{meaning} (default: {default})")
    add("--learning-rate", type=float, default=4e-3, metavar="X", help="at its peak (default: %(default)s)")
    add("--seed", type=int, default=0, metavar="N", help="of the weights and the batches (default: 0)")
    add("--recompute", action="store_true", help="keep only each block's input for backward")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(arguments)
    if args.length < 2:
        parser.error("--length must be at least 2, since a row's first byte is not predicted")
    if args.width % 16:
        parser.error(f"--width is {args.width}, but must be a multiple of 16")
    if not 0 < args.learning_rate < math.inf:
        parser.error(f"--learning-rate is {args.learning_rate}, but must be above 0 and finite")
    return args


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, got {text}")
    return int(text)


def read_text(path: Path, encoding: str, length: int) -> bytearray:
    """As UTF-8 with \\n for line ends, however the file has it."""
    try:
        text = bytearray(path.read_text(encoding), "utf-8")
    except OSError as error:
        raise RunError(f"cannot read {path}: {error.strerror}") from None
    except (UnicodeError, LookupError) as error:
        raise RunError(f"cannot decode {path} ({error}); name its --encoding, such as utf-16 or cp1252") from None
    if not text:
        raise RunError(f"{path} is empty")
    if len(text) < length:
        raise RunError(f"{path} has {len(text)} bytes of text, fewer than one row of --length {length}")
    return text


def outline(args: argparse.Namespace) -> Any:
    """The model on the meta device."""
    os.environ.setdefault("LOCAL_KERNELS", f"org/mamba3={Path(__file__).resolve().parents[1]}")
    mamba3 = get_kernel("org/mamba3", version=1)
    if args.config is None:
        return mamba3.Mamba3LM(mamba3.Mamba3Config(args.width, args.layers, BYTES, ssm_cfg=LAYER | MEMORY), "meta")
    try:
        config = mamba3.Mamba3Config.from_dict(json.loads(args.config.read_bytes()))
        if config.vocab_size < BYTES:
            raise ValueError(f"vocab_size is {config.vocab_size}, but the tokens are bytes and need {BYTES}")
        return mamba3.Mamba3LM(config, "meta")
    except (OSError, TypeError, ValueError) as error:
        raise RunError(f"cannot use {args.config}: {error}") from None


def choose_device(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    wanted, found = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if wanted > found:
        raise RunError(f"each process needs a GPU, but there are {found} for {wanted}; --device cpu needs none")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def find_place(device: torch.device, pieces: int, batch: int) -> Place:
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if size % pieces:
        raise RunError(f"--context-parallel is {pieces}, but must divide the number of processes, {size}")
    replicas = size // pieces
    if batch % replicas:
        raise RunError(f"--batch is {batch}, but must be a multiple of the {replicas} data-parallel replicas")
    if pieces == 1:
        return Place(device, rank, size)
    grid = init_device_mesh(device.type, (replicas, pieces), mesh_dim_names=("dp", "cp"))
    return Place(device, rank, size, grid["cp"])


def materialise(model: Any, place: Place, args: argparse.Namespace) -> torch.optim.Optimizer:
    if args.recompute:
        model.gradient_checkpointing_enable()
    if dist.is_initialized():  # over all ranks, so that gradients are averaged over pieces and rows alike
        everyone = init_device_mesh(place.device.type, (place.size,))
        for module in (*model.backbone.layers, model):
            fully_shard(module, mesh=everyone)
    torch.manual_seed(args.seed % 2**64)
    model.to_empty(device=place.device).reset_parameters()
    exempt, parameters = model.no_weight_decay(), dict(model.named_parameters())
    groups: list[dict[str, Any]] = [
        {"params": [p for name, p in parameters.items() if name not in exempt]},
        {"params": [p for name, p in parameters.items() if name in exempt], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95))


def take_step(
    model: Any, optimizer: torch.optim.Optimizer, windows: Tensor, step: int, place: Place, args: argparse.Namespace
) -> float:
    """The loss in bits a byte. The batch and the rate depend on the step alone, so no checkpoint need hold them."""
    warm_up, decay = (step + 1) / (0.05 * args.steps), 2 * (1 - step / args.steps)
    for group in optimizer.param_groups:
        group["lr"] = args.learning_rate * min(warm_up, 1, decay)
    starts = random.Random(f"{args.seed} {step}").choices(range(len(windows)), k=args.batch)
    batch = place.share(windows[starts])

    with torch.autocast(place.device.type, torch.bfloat16, enabled=place.device.type == "cuda"):
        loss = model(batch, labels=batch, group=place.context).loss
    loss.backward()
    norm: Any = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    if not math.isfinite(norm.full_tensor() if dist.is_initialized() else norm):
        raise RunError(f"the gradient of step {step + 1} is not finite; try a lower --learning-rate")
    optimizer.step()
    optimizer.zero_grad()

    total = loss.detach().clone()
    if dist.is_initialized():
        dist.all_reduce(total)
    return total.item() / place.size / math.log(2)


def run(args: argparse.Namespace, device: torch.device) -> None:
    def say(line: str) -> None:
        if place.rank == 0:
            print(line, flush=True)

    place = find_place(device, args.context_parallel, args.batch)
    text, model = read_text(args.text, args.encoding, args.length), outline(args)
    settings = model.config.to_dict() | {"the text's SHA-256": hashlib.sha256(text).hexdigest()}
    settings |= {f"--{x}": getattr(args, x.replace("-", "_")) for x in ("batch", "length", "learning-rate", "seed")}
    optimizer = materialise(model, place, args)
    checkpoints = Checkpoints(args.out, settings, model, optimizer)
    progress = checkpoints.resume()
    if progress.step > args.steps:
        raise RunError(f"{args.out} is already at step {progress.step}, past --steps {args.steps}")
    checkpoints.claim_model()
    say(f"{sum(p.numel() for p in model.parameters()):,} parameters, {len(text):,} bytes of text")
    if progress.step:
        say(f"Resuming after step {progress.step}")

    windows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, args.length, 1)
    steps, tokens, began = range(progress.step, args.steps), 0, time.perf_counter()
    with tqdm(steps, "training", args.steps, initial=steps.start, unit="step", disable=place.rank > 0) as bar:
        for step in bar:
            progress = Progress(step + 1, take_step(model, optimizer, windows, step, place, args))
            tokens += args.batch * args.length
            speed = tokens / (time.perf_counter() - began)
            bar.set_postfix_str(f"loss {progress.loss:.3f}, {speed:,.0f} tokens/s", refresh=False)
            if progress.step % args.save_every == 0 or progress.step == args.steps:
                checkpoints.save(progress)

    checkpoints.export()
    say(f"Loss at step {progress.step}: {progress.loss:.6f} bits a byte")
    say(f"The model is in {args.out / MODEL}")


def main() -> None:
    args = parse()
    try:
        device = choose_device(args.device)
        if "WORLD_SIZE" in os.environ:
            dist.init_process_group("gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl")
        run(args, device)
    except (RunError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command resumes from the last checkpoint.")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
