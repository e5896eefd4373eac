"""Train a small Mamba-3 on the bytes of Python's own reference manual, then sample from it."""

import argparse
import math
import os
import statistics
from pathlib import Path
from pydoc_data.topics import topics
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from kernels import get_kernel
from tqdm import trange

from byte_model import ByteModel

PROMPT = b"The value of the "


class Size(NamedTuple):
    width: int
    depth: int
    batch: int
    length: int
    steps: int
    learning_rate: float


SMALL = Size(width=64, depth=2, batch=8, length=64, steps=400, learning_rate=1e-2)  # what two cores train in a minute
LARGE = Size(width=256, depth=4, batch=32, length=256, steps=400, learning_rate=4e-3)


def choose_backend(mamba3: ModuleType, device: torch.device) -> tuple[str, str]:
    """The backend, and why. `backend="cuda"` raises with the reason where the compiled kernels cannot serve."""
    if device.type != "cuda":
        return "portable", "there is no CUDA GPU"
    probe = ByteModel(mamba3, SMALL.width, depth=1, backend="cuda").to(device)
    try:
        probe(torch.zeros(1, 1, dtype=torch.long, device=device))
    except RuntimeError as error:
        if "cannot serve" not in str(error):
            raise
        return "portable", str(error)
    return "cuda", f"the compiled kernels serve the {torch.cuda.get_device_name(device)}"


def train(model: ByteModel, text: torch.Tensor, size: Size) -> list[float]:
    """Each step's loss, in bits a byte."""
    windows = text.unfold(0, size.length + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), size.learning_rate, betas=(0.9, 0.95))
    losses = []
    with trange(size.steps, desc="training", unit="step", mininterval=0.5) as steps:
        for step in steps:
            warm_up, decay = (step + 1) / (0.05 * size.steps), 2 * (1 - step / size.steps)
            optimizer.param_groups[0]["lr"] = size.learning_rate * min(warm_up, 1, decay)
            batch = windows[torch.randint(len(windows), (size.batch,), device=text.device)]
            logits, _ = model(batch[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
            optimizer.step()
            losses.append(loss.item() / math.log(2))
            steps.set_postfix(loss=f"{losses[-1]:.2f}", refresh=False)
    return losses


@torch.no_grad()
def sample(model: ByteModel, device: torch.device, length: int = 300, temperature: float = 0.6) -> str:
    """The prompt goes in at once. Each later call takes one token and the states that the last one returned."""
    text, states = bytearray(PROMPT), None
    tokens = torch.tensor([list(PROMPT)], device=device)
    for _ in range(length):
        logits, states = model(tokens, states)
        tokens = torch.multinomial((logits[:, -1] / temperature).softmax(-1), 1)
        text.append(int(tokens))
    return text.decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="training steps")
    args = parser.parse_args()
    if args.steps is not None and args.steps < 1:
        parser.error(f"--steps is {args.steps}, but must be at least 1")

    os.environ.setdefault("LOCAL_KERNELS", f"org/mamba3={Path(__file__).resolve().parents[1]}")
    mamba3 = get_kernel("org/mamba3", version=1)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    backend, reason = choose_backend(mamba3, device)
    print(f"Backend: {backend}, from {Path(str(mamba3.__file__)).parent.name} ({reason})")

    torch.manual_seed(0)
    size = LARGE if backend == "cuda" else SMALL
    size = size._replace(steps=args.steps or size.steps)
    model = ByteModel(mamba3, size.width, size.depth, backend).to(device)
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()), device=device)
    print(f"{sum(p.numel() for p in model.parameters()):,} parameters, {len(text):,} bytes of text", flush=True)

    losses = train(model, text, size)
    stretch = math.ceil(len(losses) / 8)
    means = [statistics.mean(losses[start : start + stretch]) for start in range(0, len(losses), stretch)]
    print(f"Loss in bits a byte, every {stretch} steps: {' -> '.join(f'{mean:.2f}' for mean in means)}")
    print(f"\n{sample(model, device)}")


if __name__ == "__main__":
    main()
