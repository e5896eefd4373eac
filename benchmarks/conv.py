"""Time Mamba-2's convolution, its update and the gated norm beside a copy of as many bytes. Needs a GPU.

The peers are `causal_conv1d` and `mamba_ssm`, where they can be imported.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness import meters, peer, tables
from harness.package import DEVICE, load_package

B, S, WIDTH, N, H = 8, 2048, 4096, 128, 64  # the layer of a model 2048 wide
C = WIDTH + 2 * N
BF16 = torch.bfloat16


def normal(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def projected(batch: int, tokens: int, start: int, width: int, dtype: torch.dtype) -> Tensor:
    """Columns of the input projection, whose order is z, x, B, C, dt."""
    return normal(batch, tokens, WIDTH + C + H, dtype=dtype)[..., start : start + width]


def functions(name: str, module: str) -> list[Callable[..., Any]]:
    """Ours, and then the peer's if its module can be imported."""
    ours, theirs = functools.partial(getattr(load_package().ssd, name), backend="cuda"), peer.namesake(name, module)
    return [ours] if theirs is None else [ours, theirs]


def report(name: str, calls: Sequence[meters.Call], moved: int, kernels: bool) -> None:
    """Our call and the peer's, if any. `moved` is the bytes that each must read and write."""
    for call in calls:
        call()
    (ours, *theirs), copy = [meters.graph_ms(call, DEVICE) for call in calls], meters.copy_ms(moved, DEVICE)
    rates = f"{moved / ours / 1e9:.2f} | {copy / ours:.0%}"
    beside = f"{theirs[0] * 1e3:.1f}" if theirs else ""
    print(f"| {name} | {moved / 1e6:.0f} | {ours * 1e3:.1f} | {copy * 1e3:.1f} | {rates} | {beside} |")
    if kernels:
        tables.print_kernels_under_row(meters.kernel_ms(calls[0], DEVICE))


def both_ways(name: str, calls: Sequence[meters.Call], big: list[Tensor], small: list[Tensor], kernels: bool) -> None:
    """Forward reads the big tensors and writes one. Backward reads them and one more, and writes their gradients."""
    leaves, size = [x.requires_grad_() for x in (*big, *small)], big[0].numel() * big[0].element_size()
    with torch.no_grad():
        report(f"{name}, forward", calls, (len(big) + 1) * size, kernels)
    outs: list[Any] = [call() for call in calls]
    grads = [functools.partial(torch.autograd.grad, x, leaves, torch.randn_like(x), retain_graph=True) for x in outs]
    report(f"{name}, backward", grads, (2 * len(big) + 1) * size, kernels)


def convolution(name: str, x: Tensor, kernels: bool, **options: Any) -> None:
    taps = [normal(C, 4, dtype=x.dtype), normal(C, dtype=x.dtype)]
    each = functions("causal_conv1d_fn", "causal_conv1d")
    calls = [functools.partial(function, x, *taps, activation="silu", **options) for function in each]
    both_ways(f"conv, {name}", calls, [x], taps, kernels)


def norm(width: int, size: int, dtype: torch.dtype, kernels: bool, norm_before_gate: bool = False) -> None:
    name = f"norm, {width // size} × {size}, {dtype}{', gate last' * norm_before_gate}".replace("torch.", "")
    x, z, weight = normal(B, S, width, dtype=dtype), projected(B, S, 0, width, dtype), normal(width, dtype=dtype)
    each = functions("rmsnorm_fn", "mamba_ssm.ops.triton.layernorm_gated")
    calls = [functools.partial(function, x, weight, None, z, 1e-5, size, norm_before_gate) for function in each]
    both_ways(name, calls, [x, z], [weight], kernels)


def update(name: str, state: Tensor, kernels: bool, **options: Any) -> None:
    x = projected(len(state), 1, WIDTH, C, BF16).mT
    arguments = x, state, normal(C, 4, dtype=BF16), normal(C, dtype=BF16), "silu"
    each = functions("causal_conv1d_update", "causal_conv1d")
    calls = [functools.partial(function, *arguments, **options) for function in each]
    report(f"update, B = {len(state)}, {name}", calls, 4 * (x.numel() + state.numel()), kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", action="store_true", help="list each GPU kernel's time under its row")
    kernels = parser.parse_args().kernels
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}; B = {B}, S = {S}, C = {C}, W = 4, bfloat16 unless a row says otherwise")
    print("| Kernel | MB | µs | copy, µs | TB/s | Share of the copy rate | Peer, µs |\n" + "|---" * 7 + "|")
    seq_idx = (torch.arange(B * S, device=DEVICE) // 300).view(B, S).int()
    convolution("projection", projected(B, S, WIDTH, C, BF16).mT, kernels)
    convolution("projection, seq_idx", projected(B, S, WIDTH, C, BF16).mT, kernels, seq_idx=seq_idx)
    convolution("projection, float16", projected(B, S, WIDTH, C, torch.float16).mT, kernels)
    convolution("projection, float32", projected(B, S, WIDTH, C, torch.float32).mT, kernels)
    convolution("channel-first", normal(B, C, S, dtype=BF16), kernels)
    convolution("channel-first, S + 4", normal(B, C, S + 4, dtype=BF16), kernels)  # as transformers continues a cache
    convolution("channel-first, float32", normal(B, C, S, dtype=torch.float32), kernels)
    for width, size in ((WIDTH, WIDTH), (5120, 5120), (8192, 1024), (WIDTH, 64)):
        norm(width, size, BF16, kernels)
    norm(WIDTH, WIDTH, BF16, kernels, norm_before_gate=True)
    norm(WIDTH, WIDTH, torch.float32, kernels)
    for batch in (128, 1024):
        update("state (C, 4)", normal(batch, C, 4, dtype=BF16), kernels)
        indices = torch.randperm(batch, device=DEVICE).int()
        update("pool (3, C)", normal(batch, 3, C, dtype=BF16).mT, kernels, conv_state_indices=indices)


if __name__ == "__main__":
    main()
