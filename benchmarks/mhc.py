"""`HyperConnection`'s time and memory, and each function's time beside a copy of what it must move. Needs a GPU."""

import argparse
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from harness import meters, tables
from harness.meters import Call
from harness.package import DEVICE, load_package

T, N = 8192, 4
WIDTHS = (1280, 2560, 7168)
# TileKernels' `mhc_post` at 36d9e45 on an H100 80GB HBM3, forward and backward, in ms. Each is the lower of a median
# with L2 flushed and the sum of its kernels in the profiler.
RECORDED = {1280: (0.063, 0.129), 7168: (0.359, 0.613)}


def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def post_inputs(h: int) -> list[Tensor]:
    return [normal(T, h, dtype=torch.bfloat16), normal(T, N, h, dtype=torch.bfloat16), normal(T, N, 1), normal(T, N, N)]


def pre_inputs(h: int, M: int = N * (N + 2), parts: int = 3) -> list[Tensor]:
    return [normal(T, N, h, dtype=torch.bfloat16), normal(M, N * h) / (N * h) ** 0.5, normal(parts), normal(M)]


def calls(function: Callable[..., Any], inputs: list[Tensor]) -> dict[str, Call]:
    leaves = [x.detach().requires_grad_() for x in inputs]

    def results() -> list[Tensor]:
        result = function(*leaves)
        return [result] if isinstance(result, Tensor) else [result[0], *result[1]]

    kept = results()
    grads = [torch.randn_like(x) for x in kept]
    return {
        "forward": torch.no_grad()(results),
        "backward": lambda: torch.autograd.grad(kept, leaves, grads, retain_graph=True),
        "both": lambda: torch.autograd.grad(results(), leaves, grads),
    }


def time_ms(call: Call) -> float:
    call()
    return meters.graph_ms(call, DEVICE)


def report_connection(mhc: ModuleType, h: int, kernels: bool) -> None:
    """Around a sublayer that does nothing. The peak is above the inputs and the result's gradient."""
    layer = mhc.HyperConnection(h, torch.nn.Identity(), N, device=DEVICE)
    stream, dout = normal(T, N, h, dtype=torch.bfloat16).requires_grad_(), normal(T, N, h, dtype=torch.bfloat16)
    ways: dict[str, Call] = {
        "forward": torch.no_grad()(lambda: layer(stream)),
        "both": lambda: torch.autograd.grad(layer(stream), [stream, *layer.parameters()], dout),
    }
    print("| Call | h | graph, ms | kernels, ms | eager, ms | Peak, MiB |\n" + "|---" * 6 + "|")
    for way, call in ways.items():
        ours, eager, each = time_ms(call), meters.eager_ms(call, DEVICE), meters.kernel_ms(call, DEVICE)
        times = f"{ours:.4f} | {sum(each.values()) or ours:.4f} | {eager:.3f}"
        print(f"| HyperConnection, {way} | {h} | {times} | {meters.peak_mib(call):.0f} |")
        if kernels:
            tables.print_kernels_under_row(each)


def report(name: str, h: int, call: Call, rows: int, kernels: bool, peer: float | None = None) -> None:
    """The call must read and write `rows` rows of h bfloat16 values a token."""
    moved = 2 * rows * T * h
    ours, eager, copy = time_ms(call), meters.eager_ms(call, DEVICE), meters.copy_ms(moved, DEVICE)
    each = meters.kernel_ms(call, DEVICE)
    summed = sum(each.values()) or ours
    beside = "" if peer is None else f"{peer:.3f}"
    times = f"{ours:.4f} | {summed:.4f} | {eager:.3f}"
    print(f"| {name} | {h} | {times} | {moved / ours / 1e9:.2f} | {copy / ours:.0%} | {beside} |")
    if kernels:
        tables.print_kernels_under_row(each)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connection", action="store_true", help="measure only HyperConnection")
    parser.add_argument("--kernels", action="store_true", help="list each GPU kernel's time under its row")
    parser.add_argument(
        "--compiled",
        nargs="*",
        type=int,
        default=WIDTHS[:1],
        choices=WIDTHS,
        help="widths at which to compile the peer",
    )
    options, mhc = parser.parse_args(), load_package().mhc
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}; {T} tokens, n = {N}, bfloat16")
    report_connection(mhc, WIDTHS[-1], options.kernels)
    if options.connection:
        return
    print("\nThe peer is TileKernels as recorded for mhc_post, and torch.compile of the reference for mhc_pre.")
    print(
        "| Call | h | graph, ms | kernels, ms | eager, ms | TB/s | Share of the copy rate | Peer, ms |\n"
        + "|---" * 8
        + "|"
    )
    for h in WIDTHS:
        ours, (forward, backward) = calls(mhc.mhc_post, post_inputs(h)), RECORDED.get(h, (None, None))
        report("mhc_post, forward", h, ours["forward"], 2 * N + 1, options.kernels, forward)
        report("mhc_post, backward", h, ours["backward"], 3 * N + 2, options.kernels, backward)
    compiled = torch.compile(mhc.mhc_pre_ref, fullgraph=True, dynamic=False)
    for h in WIDTHS:
        inputs = pre_inputs(h)
        ours, peer = calls(mhc.mhc_pre, inputs), calls(compiled, inputs) if h in options.compiled else None
        for way, rows in (("forward", N + 1), ("both", 3 * N + 2)):
            report(f"mhc_pre, {way}", h, ours[way], rows, options.kernels, time_ms(peer[way]) if peer else None)
    h = WIDTHS[-1]
    report("mhc_head, forward", h, calls(mhc.mhc_head, pre_inputs(h, N, 1))["forward"], N + 1, options.kernels)
    hidden = normal(T, h, dtype=torch.bfloat16)
    report("expand_to_mhc, forward", h, lambda: mhc.expand_to_mhc(hidden, N), N + 1, options.kernels)


if __name__ == "__main__":
    main()
