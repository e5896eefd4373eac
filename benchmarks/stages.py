"""Time Mamba-2's stages in bfloat16, beside `mamba_ssm`'s and a copy of the bytes that the forward call must move."""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness import meters, peer
from harness.package import DEVICE, load_package

PEER_MODULES = [f"mamba_ssm.ops.triton.ssd_{x}" for x in ("chunk_state", "state_passing", "chunk_scan")]


def time_ms(call: meters.Call) -> str:
    call()
    return f"{(meters.graph_ms if DEVICE.type == 'cuda' else meters.eager_ms)(call, DEVICE):.3f}"


def times(function: Callable[..., Any], arguments: Sequence[Any], grads: Any) -> str:
    """Forward, and with the results' `grads` both."""

    def both() -> None:
        leaves = [x.detach().requires_grad_() for x in arguments]
        torch.autograd.grad(function(*leaves), leaves, grads)

    return f"{time_ms(lambda: function(*arguments))} | {'' if grads is None else time_ms(both)}"


def report(name: str, *arguments: Any, note: str = "", backward: bool = False, beside: bool) -> Any:
    """Print a row, and return the stage's result."""
    function = getattr(load_package().ssd, name)
    result = function(*arguments)
    held = sum(x.nbytes for x in (*arguments, *as_sequence(result)) if isinstance(x, Tensor))
    source, target = torch.empty(2, held // 8, device=DEVICE)
    grads, other = result if backward else None, peer.namesake(name, *PEER_MODULES) if beside else None
    ours, theirs = times(function, arguments, grads), times(other, arguments, grads) if other else " | "
    print(f"| `{name}`{note} | {time_ms(lambda: target.copy_(source))} | {ours} | {theirs} |")
    return result


def as_sequence(result: Any) -> Sequence[Tensor]:
    return result if isinstance(result, tuple) else (result,)


def draw(batch: int, S: int, H: int, P: int, N: int, L: int) -> tuple[Tensor, ...]:
    print(f"\nbatch = {batch}, S = {S}, H = {H}, P = {P}, G = 1, N = {N}, L = {L}; times in ms")
    print("| Stage | copy | forward | both | `mamba_ssm`, forward | `mamba_ssm`, both |\n" + "|---" * 6 + "|")
    x = torch.randn(batch, S, H, P, dtype=torch.bfloat16, device=DEVICE)
    B, C = torch.randn(2, batch, S, 1, N, dtype=torch.bfloat16, device=DEVICE)
    dt = torch.nn.functional.softplus(torch.randn(batch, S, H, device=DEVICE) - 2)
    return x, dt, -torch.rand(H, device=DEVICE), B, C


def training(row: Callable[..., Any], batch: int, S: int, H: int, P: int, N: int, L: int) -> None:
    x, dt, A, B, C = draw(batch, S, H, P, N, L)
    sums, dt = row("_chunk_cumsum_fwd", dt, A, L)
    states = row("chunk_state", B, x, dt, sums, backward=True)
    totals = sums[..., -1].contiguous()
    entering, _ = row("state_passing", states.flatten(3), totals, backward=True)
    tokens, entering = (B, C, x, dt, sums), entering.view_as(states)
    row("chunk_scan", *tokens, entering, backward=True)
    row("chunk_scan", *tokens, entering.bfloat16(), note=", bfloat16 states", backward=True)
    D, z = torch.randn(H, device=DEVICE), torch.randn_like(x)
    row("chunk_scan", *tokens, entering.bfloat16(), D, z, note=", bfloat16 states, `D` and `z`", backward=True)


def serving(row: Callable[..., Any], count: int, H: int, P: int, N: int, L: int) -> None:
    lengths = torch.randint(1, 200, (count,)).to(DEVICE)
    cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    seq_idx = torch.repeat_interleave(lengths).int()[None]
    x, dt, A, B, _ = draw(1, seq_idx.shape[1], H, P, N, L)
    sums, dt = row("_chunk_cumsum_fwd", dt, A, L)
    states = row("_chunk_state_fwd", B, x, dt, sums, seq_idx)
    passing = (states.flatten(3), sums[..., -1], None, seq_idx, L)
    entering = row("_state_passing_fwd", *passing)[0].view_as(states)
    row("chunk_state_varlen", B[0], x[0], dt[0], sums[0], cu_seqlens, entering[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="small sizes, for a machine without a GPU")
    parser.add_argument("--no-peer", action="store_true", help="leave out mamba_ssm, which tunes for minutes")
    options = parser.parse_args()
    tiny, row = options.tiny, functools.partial(report, beside=DEVICE.type == "cuda" and not options.no_peer)
    torch.manual_seed(0)
    if DEVICE.type == "cuda":
        print(torch.cuda.get_device_name())
    training(row, *((1, 64, 2, 16, 16, 32) if tiny else (8, 2048, 64, 64, 128, 256)))
    serving(row, *((3, 2, 16, 16, 32) if tiny else (300, 64, 64, 32, 128)))


if __name__ == "__main__":
    main()
