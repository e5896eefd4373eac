"""Train a small Mamba-3 on the bytes of Python's own reference manual, save it, load it again and sample from it."""

import argparse
import json
import math
import os
import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from types import ModuleType
from typing import Any, NamedTuple

import torch
from kernels import get_kernel
from tqdm import trange

PROMPT = b"The value of the "
LAYER = {"d_state": 32, "headdim": 32, "is_mimo": True, "mimo_rank": 2, "is_outproj_norm": True}
MEMORY = {"dt_min": 0.01, "dt_max": 1.0}  # the heads start with memories from a hundred bytes to one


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
    probe = mamba3.Mamba3(SMALL.width, **LAYER, backend="cuda", device=device, dtype=torch.bfloat16)
    try:
        probe(torch.zeros(1, 2, SMALL.width, dtype=torch.bfloat16, device=device))
    except RuntimeError as error:
        if "cannot serve" not in str(error):
            raise
        return "portable", str(error)
    return "cuda", f"the compiled kernels serve the {torch.cuda.get_device_name(device)}"


def train(model: Any, text: torch.Tensor, size: Size, mixed_precision: bool) -> list[float]:
    """Each step's loss, in bits a byte."""
    windows = text.unfold(0, size.length, 1)
    decayed = [p for p in model.parameters() if not getattr(p, "_no_weight_decay", False)]
    others = [p for p in model.parameters() if getattr(p, "_no_weight_decay", False)]
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    losses = []
    with trange(size.steps, desc="training", unit="step", mininterval=0.5) as steps:
        for step in steps:
            warm_up, decay = (step + 1) / (0.05 * size.steps), 2 * (1 - step / size.steps)
            for group in optimizer.param_groups:
                group["lr"] = size.learning_rate * min(warm_up, 1, decay)
            batch = windows[torch.randint(len(windows), (size.batch,), device=text.device)]
            with torch.autocast(text.device.type, torch.bfloat16, enabled=mixed_precision):
                loss = model(batch, labels=batch).loss
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
            optimizer.step()
            losses.append(loss.item() / math.log(2))
            steps.set_postfix(loss=f"{losses[-1]:.2f}", refresh=False)
    return losses


def holds_another_model(mamba3: ModuleType, folder: Path, config: Any) -> bool:
    if not any((folder / name).exists() for name in ("config.json", "pytorch_model.bin", "model.safetensors")):
        return False
    try:
        return mamba3.Mamba3Config.from_dict(json.loads((folder / "config.json").read_bytes())) != config
    except (OSError, TypeError, ValueError):
        return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="training steps")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep the checkpoint here")
    args = parser.parse_args()
    if args.steps is not None and args.steps < 1:
        parser.error(f"--steps is {args.steps}, but must be at least 1")
    if args.save is not None and args.save.is_file():
        parser.error(f"--save is the file {args.save}, but must be a folder")

    os.environ.setdefault("LOCAL_KERNELS", f"org/mamba3={Path(__file__).resolve().parents[1]}")
    mamba3 = get_kernel("org/mamba3", version=1)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    backend, reason = choose_backend(mamba3, device)
    print(f"Backend: {backend}, from {Path(str(mamba3.__file__)).parent.name} ({reason})")
    compiled = backend == "cuda"  # those kernels take 16-bit tensors

    torch.manual_seed(0)
    size = LARGE if compiled else SMALL
    size = size._replace(steps=args.steps or size.steps)
    config = mamba3.Mamba3Config(size.width, size.depth, vocab_size=256, ssm_cfg=LAYER | MEMORY)
    if args.save is not None and holds_another_model(mamba3, args.save, config):
        parser.error(f"--save is {args.save}, which holds another model than the demo's")
    model = mamba3.Mamba3LM(config, device, backend=backend)
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()), device=device)
    print(f"{sum(p.numel() for p in model.parameters()):,} parameters, {len(text):,} bytes of text", flush=True)

    losses = train(model, text, size, mixed_precision=compiled)
    stretch = math.ceil(len(losses) / 8)
    means = [statistics.mean(losses[start : start + stretch]) for start in range(0, len(losses), stretch)]
    print(f"Loss in bits a byte, every {stretch} steps: {' -> '.join(f'{mean:.2f}' for mean in means)}")

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.save or scratch
        model.save_pretrained(folder)
        model = mamba3.Mamba3LM.from_pretrained(folder, device, torch.bfloat16 if compiled else None, backend=backend)
    print(f"Saved to {args.save or 'a temporary folder'}, and loaded from there\n")
    (tokens,) = model.generate([list(PROMPT)], max_new_tokens=300, temperature=0.6)
    print(bytes(tokens.tolist()).decode(errors="replace"))


if __name__ == "__main__":
    main()
