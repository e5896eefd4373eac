"""Ragged shapes on the CUDA backend, forward and backward: the program that test_sanitizer.py runs."""

from dataclasses import replace

import torch

from harness import BFLOAT16, DEVICE, FLOAT16, STATEFUL, Case, draw, evaluate, outputs

# Racecheck runs kernels about a hundred times slower, so these are small.
SMALL = replace(STATEFUL, B=1, H=2)
CASES = [
    replace(SMALL, S=1, P=32, N=32, R=1, Na=1),
    replace(SMALL, S=17, P=64, N=128, R=4, Na=32),
    replace(SMALL, S=67, H=3, P=128, N=128, R=2, Na=63, norm=True, rotary="interleaved"),
    replace(SMALL, B=2, S=131, G=2, P=64, N=128, R=1, Na=32, rotary="interleaved", mimo=False),
    replace(SMALL, lengths=(3, 0, 70, 1), P=128, N=32, R=4, Na=7, norm=True),
    Case(lengths=(15, 50), H=3, P=32, N=64, R=2, Na=32, gate=False, skip=False),
    replace(SMALL, S=1031, H=1, P=64, N=128, R=4, Na=32),
    replace(SMALL, lengths=(1100, 0, 5, 333), H=1, P=32, N=64, R=1, Na=16),
]
BAD_OFFSETS = [(0, 70, 3, 40, 74), (0, 3, 3, 73, 10**9), (-(10**9), -1, 0, 50, 60), (74, 0, 74, 0, 74)]


def main():
    for i, case in enumerate(CASES):
        target = (BFLOAT16, FLOAT16)[i % 2]
        problem = draw(case, target.dtype)
        results = [*outputs(target.forward, problem).values(), *evaluate(target.forward, problem).values()]
        assert all(x.cpu().isfinite().all() for x in results), case
    problem = draw(replace(SMALL, lengths=(3, 0, 70, 1)), torch.bfloat16)
    for bad in BAD_OFFSETS:
        cu_seqlens = torch.tensor(bad, dtype=torch.int32, device=DEVICE)
        evaluate(BFLOAT16.forward, problem.with_options(cu_seqlens=cu_seqlens))
    torch.cuda.synchronize()
    print("ran every case")


if __name__ == "__main__":
    main()
