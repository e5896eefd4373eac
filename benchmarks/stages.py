"""Time Mamba-2's stages in bfloat16, each beside a copy that moves as many bytes as its arguments and results hold."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness import meters
from harness.package import DEVICE, load_package


def report(name: str, function: Callable[..., Any], *arguments: Any, backward: bool = False) -> Any:
    """Print a row, and return the function's result."""
    timer = meters.graph_ms if DEVICE.type == "cuda" else meters.eager_ms
    result = function(*arguments)
    held = sum(x.nbytes for x in (*arguments, *as_sequence(result)) if isinstance(x, Tensor))
    source, target = torch.empty(2, held // 8, device=DEVICE)
    times = [timer(lambda: function(*arguments), DEVICE), timer(lambda: target.copy_(source), DEVICE)]

    def both() -> None:
        leaves = [x.detach().requires_grad_() for x in arguments]
        torch.autograd.grad(function(*leaves), leaves, result)

    if backward:
        both()
    last = f"{timer(both, DEVICE):.3f}" if backward else ""
    print(f"| `{name}` | {times[0]:.3f} | {times[1]:.3f} | {last} |")
    return result


def as_sequence(result: Any) -> Sequence[Tensor]:
    return result if isinstance(result, tuple) else (result,)


def draw(batch: int, S: int, H: int, P: int, N: int, L: int) -> tuple[Tensor, ...]:
    print(f"\nbatch = {batch}, S = {S}, H = {H}, P = {P}, G = 1, N = {N}, L = {L}; times in ms")
    print("| Stage | forward | copy | both |\n|---|---|---|---|")
    x = torch.randn(batch, S, H, P, dtype=torch.bfloat16, device=DEVICE)
    B, C = torch.randn(2, batch, S, 1, N, dtype=torch.bfloat16, device=DEVICE)
    dt = torch.nn.functional.softplus(torch.randn(batch, S, H, device=DEVICE) - 2)
    return x, dt, -torch.rand(H, device=DEVICE), B, C


def training(ssd: Any, batch: int, S: int, H: int, P: int, N: int, L: int) -> None:
    x, dt, A, B, C = draw(batch, S, H, P, N, L)
    sums, dt = report("_chunk_cumsum_fwd", ssd._chunk_cumsum_fwd, dt, A, L)
    states = report("chunk_state", ssd.chunk_state, B, x, dt, sums, backward=True)
    totals = sums[..., -1].contiguous()
    entering, _ = report("state_passing", ssd.state_passing, states.flatten(3), totals, backward=True)
    report("chunk_scan", ssd.chunk_scan, B, C, x, dt, sums, entering.view_as(states), backward=True)


def serving(ssd: Any, count: int, H: int, P: int, N: int, L: int) -> None:
    lengths = torch.randint(1, 200, (count,)).to(DEVICE)
    cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    seq_idx = torch.repeat_interleave(lengths).int()[None]
    x, dt, A, B, _ = draw(1, seq_idx.shape[1], H, P, N, L)
    sums, dt = report("_chunk_cumsum_fwd", ssd._chunk_cumsum_fwd, dt, A, L)
    states = report("_chunk_state_fwd", ssd._chunk_state_fwd, B, x, dt, sums, seq_idx)
    passing = (states.flatten(3), sums[..., -1], None, seq_idx, L)
    entering = report("_state_passing_fwd", ssd._state_passing_fwd, *passing)[0].view_as(states)
    report("chunk_state_varlen", ssd.chunk_state_varlen, B[0], x[0], dt[0], sums[0], cu_seqlens, entering[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="small sizes, for a machine without a GPU")
    tiny, ssd = parser.parse_args().tiny, load_package().ssd
    torch.manual_seed(0)
    if DEVICE.type == "cuda":
        print(torch.cuda.get_device_name())
    training(ssd, *((1, 64, 2, 16, 16, 32) if tiny else (8, 2048, 64, 64, 128, 256)))
    serving(ssd, *((3, 2, 16, 16, 32) if tiny else (300, 64, 64, 32, 128)))


if __name__ == "__main__":
    main()
