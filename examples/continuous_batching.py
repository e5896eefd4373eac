"""Serve a queue of requests from a pool of states: a request joins the batch as soon as another has left it."""

import argparse
import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from kernels import get_kernel

ROOT = Path(__file__).resolve().parents[1]
os.environ.setdefault("LOCAL_KERNELS", f"org/mamba3={ROOT}")
mamba3 = get_kernel("org/mamba3", version=1)


@dataclass
class Request:
    prompt: list[int]
    wanted: int  # new tokens, at least 1
    answer: list[int] = field(default_factory=list)


@torch.no_grad()
def serve(model: Any, requests: Iterable[Request], slots: int) -> Iterator[Request]:
    """Answer the requests greedily, and yield each one as it ends."""
    pool = model.allocate_inference_cache(slots)
    waiting, running = deque(requests), dict[int, Request]()

    def tensor(values: Iterable[int]) -> torch.Tensor:
        return torch.tensor(list(values), device=model.device)

    def advance(input_ids: torch.Tensor, indices: torch.Tensor, cu_seqlens: torch.Tensor | None = None) -> torch.Tensor:
        logits = model(input_ids, cu_seqlens=cu_seqlens, cache=pool.at(indices), last_only=True).logits
        return logits[:, 0, : model.config.vocab_size].argmax(-1)

    decode = mamba3.graphs.capture()(advance)  # its shapes never change, so one CUDA graph serves every step

    while waiting or running:
        free = [slot for slot in range(slots) if slot not in running]
        if batch := {slot: waiting.popleft() for slot in free[: len(waiting)]}:
            # The newcomers' prompts are one packed scan, straight into their slots.
            pool.clear(list(batch))
            prompts = [request.prompt for request in batch.values()]
            packed = tensor(token for prompt in prompts for token in prompt)
            tokens = advance(packed[None], tensor(batch), tensor(accumulate(map(len, prompts), initial=0)))
            running |= batch
        else:
            # One token for every running request. The index -1 pads the batch to its fixed size.
            batch, padding = dict(running), slots - len(running)
            last = tensor([request.answer[-1] for request in batch.values()] + [0] * padding)
            tokens = decode(last[:, None], tensor([*batch] + [-1] * padding))
        for (slot, request), token in zip(batch.items(), tokens.tolist(), strict=False):
            request.answer.append(token)
            if len(request.answer) >= request.wanted:
                yield running.pop(slot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?", default=ROOT / "tests/fixtures/lm_mimo", help="a folder or a Hub id")
    parser.add_argument("--slots", type=int, default=4, help="sequences that run at once")
    parser.add_argument("--requests", type=int, default=10, help="random prompts to serve")
    args = parser.parse_args()
    if args.slots < 1:
        parser.error(f"--slots is {args.slots}, but must be at least 1")

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = mamba3.Mamba3LM.from_pretrained(args.checkpoint, device, dtype)
    torch.manual_seed(0)
    sizes = torch.randint(1, 16, (args.requests, 2)).tolist()
    requests = [Request(torch.randint(model.config.vocab_size, (length,)).tolist(), wanted) for length, wanted in sizes]
    for request in serve(model, requests, args.slots):
        print(f"{request.prompt} -> {request.answer}")


if __name__ == "__main__":
    main()
