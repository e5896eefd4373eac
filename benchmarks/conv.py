"""Time Mamba-2's convolution, its update and the gated norm beside a copy of as many bytes. Needs a GPU."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness import meters, tables
from harness.package import DEVICE, load_package

B, S, WIDTH, N, H = 8, 2048, 4096, 128, 64  # the layer of a model 2048 wide
C = WIDTH + 2 * N
BF16 = torch.bfloat16


def normal(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def projected(batch: int, tokens: int, start: int, width: int, dtype: torch.dtype) -> Tensor:
    """Columns of the input projection, whose order is z, x, B, C, dt."""
    return normal(batch, tokens, WIDTH + C + H, dtype=dtype)[..., start : start + width]


def report(name: str, call: meters.Call, moved: int, kernels: bool) -> None:
    """`moved` is the bytes that the call must read and write."""
    call()
    ours, copy = meters.graph_ms(call, DEVICE), meters.copy_ms(moved, DEVICE)
    share = f"{copy / ours:.0%}"
    print(f"| {name} | {moved / 1e6:.0f} | {ours * 1e3:.1f} | {copy * 1e3:.1f} | {moved / ours / 1e9:.2f} | {share} |")
    if kernels:
        tables.print_kernels_under_row(meters.kernel_ms(call, DEVICE))


def both_ways(
    name: str, function: Callable[..., Tensor], big: list[Tensor], small: list[Tensor], kernels: bool
) -> None:
    """Forward reads the big tensors and writes one. Backward reads them and one more, and writes their gradients."""
    leaves, size = [x.requires_grad_() for x in (*big, *small)], big[0].numel() * big[0].element_size()
    with torch.no_grad():
        report(f"{name}, forward", lambda: function(*leaves), (len(big) + 1) * size, kernels)
    out = function(*leaves)
    backward = functools.partial(torch.autograd.grad, out, leaves, torch.randn_like(out), retain_graph=True)
    report(f"{name}, backward", backward, (2 * len(big) + 1) * size, kernels)


def convolution(name: str, x: Tensor, kernels: bool, **options: Any) -> None:
    function = functools.partial(load_package().ssd.causal_conv1d_fn, activation="silu", backend="cuda", **options)
    both_ways(f"conv, {name}", function, [x], [normal(C, 4, dtype=x.dtype), normal(C, dtype=x.dtype)], kernels)


def norm(width: int, size: int, dtype: torch.dtype, kernels: bool, norm_before_gate: bool = False) -> None:
    def function(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        return load_package().ssd.rmsnorm_fn(x, weight, None, z, 1e-5, size, norm_before_gate, backend="cuda")

    name = f"norm, {width // size} × {size}, {dtype}{', gate last' * norm_before_gate}".replace("torch.", "")
    big = [normal(B, S, width, dtype=dtype), projected(B, S, 0, width, dtype)]
    both_ways(name, function, big, [normal(width, dtype=dtype)], kernels)


def update(name: str, state: Tensor, kernels: bool, **options: Any) -> None:
    x = projected(len(state), 1, WIDTH, C, BF16).mT
    arguments = x, state, normal(C, 4, dtype=BF16), normal(C, dtype=BF16), "silu"
    call = functools.partial(load_package().ssd.causal_conv1d_update, *arguments, backend="cuda", **options)
    report(f"update, B = {len(state)}, {name}", call, 4 * (x.numel() + state.numel()), kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", action="store_true", help="list each GPU kernel's time under its row")
    kernels = parser.parse_args().kernels
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}; B = {B}, S = {S}, C = {C}, W = 4, bfloat16 unless a row says otherwise")
    print("| Kernel | MB | µs | copy, µs | TB/s | Share of the copy rate |\n|---|---|---|---|---|---|")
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
