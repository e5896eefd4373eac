"""One rank's extra work in a split scan, and the bytes that it exchanges. Needs one GPU.

It plays a middle rank, whose collectives are replaced by copies on the card. So it times no network.
"""

import functools
from typing import Any

import torch

from harness import meters
from harness.cases import Case
from harness.inputs import make_arguments, make_call
from harness.package import DEVICE, load_package

TOKENS = 2**20


def middle_rank(case: Case, ranks: int, sent: list[int]) -> Any:
    class Copied(load_package().distributed.pieces.Pieces):  # type: ignore[misc]
        def gather(self, x: torch.Tensor) -> torch.Tensor:
            sent.append(x.nbytes)
            return x.expand(ranks, *x.shape).clone()

    return Copied(None, ranks // 2, (case.S,) * ranks)


def main() -> None:
    package = load_package()
    print(f"{torch.cuda.get_device_name()}; {TOKENS} tokens at B = 1, H = 32, R = 4; times in ms")
    print("| ranks | tokens a rank | direction | alone | split | extra | split, eager | MiB sent | MiB received |")
    for ranks in (8, 64):
        case, sent = Case(B=1, S=TOKENS // ranks), list[int]()
        arguments = make_arguments(case, DEVICE) | {"backend": "cuda"}
        split = functools.partial(package.distributed.forward, group=middle_rank(case, ranks, sent))
        for direction in ("forward", "both"):
            calls = [make_call(forward, arguments, direction) for forward in (package.forward, split)]
            sent.clear()
            for call in calls:
                call()
            mib = sum(sent) / 2**20
            alone, ours = (meters.graph_ms(call, DEVICE) for call in calls)
            times = f"{alone:.2f} | {ours:.2f} | {ours / alone - 1:.0%} | {meters.eager_ms(calls[1], DEVICE):.2f}"
            print(f"| {ranks} | {case.S} | {direction} | {times} | {mib:.2f} | {mib * (ranks - 1):.0f} |")


if __name__ == "__main__":
    main()
