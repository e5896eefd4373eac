"""Train one model on real text twice, on the CUDA backend under bfloat16 autocast and on the portable one in float64.

In float64 none of the compiled kernels runs, so the norms, the gate and the loss are compared too.

The noise is how far the curve moves with other initial weights on the same batches. The exit status is 1 if the two
backends are further apart than that, or if either fails to learn.
"""

import argparse
import math
import sys
import time
from itertools import combinations
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor

from harness.package import DEVICE, load_package

SEEDS = 3
STRETCHES = 10  # a curve is compared as the means of this many stretches of steps
LEARNED = 0.8  # the last stretch's loss must be under this share of the first step's


class Size(NamedTuple):
    width: int
    headdim: int
    d_state: int
    batch: int
    length: int
    steps: int
    learning_rate: float


# Sequences span several chunks and saved states. Two layers, because the host's time for each sets a step's.
FULL = Size(width=128, headdim=64, d_state=128, batch=8, length=320, steps=300, learning_rate=2e-3)
TINY = Size(width=32, headdim=16, d_state=16, batch=4, length=32, steps=30, learning_rate=5e-3)


def train(size: Size, batches: Tensor, seed: int, backend: str, mixed_precision: bool) -> Tensor:
    """Each step's loss, in bits a byte."""
    began, mamba3 = time.perf_counter(), load_package()
    layer = {"is_mimo": True, "headdim": size.headdim, "d_state": size.d_state}
    torch.manual_seed(seed)
    config = mamba3.Mamba3Config(size.width, 2, 256, d_intermediate=2 * size.width, ssm_cfg=layer)
    model = mamba3.Mamba3LM(config, DEVICE, backend=backend)
    model = model if mixed_precision else model.double()
    parameters, losses = list(model.parameters()), []
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.95), weight_decay=0, fused=True)
    for step, batch in enumerate(batches):
        warm_up, decay = (step + 1) / (0.05 * size.steps), 2 * (1 - step / size.steps)
        optimizer.param_groups[0]["lr"] = size.learning_rate * min(warm_up, 1, decay)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=mixed_precision):
            loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        losses.append(loss.detach())
    curve = torch.stack(losses).cpu() / math.log(2)
    cells = [backend, "bfloat16" if mixed_precision else "float64", str(seed), *(f"{x:.3f}" for x in means(curve))]
    print("|", " | ".join(cells), f"| {time.perf_counter() - began:.1f} |", flush=True)
    return curve


def means(curve: Tensor) -> Tensor:
    return curve.view(STRETCHES, -1).mean(1)


def distance(a: Tensor, b: Tensor) -> float:
    return (means(a) - means(b)).square().mean().sqrt().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a shrunken model and few steps; needs no GPU")
    args = parser.parse_args()
    on_gpu = DEVICE.type == "cuda"
    if not (on_gpu or args.tiny):
        parser.error("there is no GPU; --tiny runs without one, on the portable backend alone")
    size = TINY if args.tiny else FULL

    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    windows = text.unfold(0, size.length, 1)
    starts = torch.randint(len(windows), (size.steps, size.batch), generator=torch.Generator().manual_seed(0))
    batches = windows[starts].to(DEVICE)

    stretch = size.steps // STRETCHES
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}; Python's reference manual, {len(text):,} bytes")
    print(f"Bits a byte, as the mean of the {stretch} steps up to each\n")
    print("| Backend | Precision | Seed |", *(f"{stretch * (i + 1)} |" for i in range(STRETCHES)), "Seconds |")
    print("|---" * (STRETCHES + 4) + "|")
    mixed = [train(size, batches, seed, "cuda" if on_gpu else "portable", True) for seed in range(SEEDS)]
    exact = train(size, batches, 0, "portable", False)

    gap, noise = (
        distance(mixed[0], exact),
        sum(distance(*pair) for pair in combinations(mixed, 2)) / math.comb(SEEDS, 2),
    )
    print(f"\nRMS distance between the curves of seed 0: {gap:.4f}. Between seeds, on average: {noise:.4f}.")
    if not all(means(curve)[-1] < LEARNED * curve[0] for curve in (*mixed, exact)):
        sys.exit("FAILED: a run did not learn")
    if not gap <= noise:
        sys.exit("FAILED: the curves differ by more than the noise")
    print("The curves agree within the noise.")


if __name__ == "__main__":
    main()
