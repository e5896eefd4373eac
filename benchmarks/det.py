"""Time the deterministic reductions beside torch's in float64, with their working memory and their errors."""

import argparse
from collections.abc import Callable
from typing import Any

import torch

from harness import meters
from harness.package import DEVICE, load_package

GEMMS = [
    (4096, 4096, 4096, torch.float32),
    (4096, 4096, 4096, torch.bfloat16),
    (4096, 4096, 4096, torch.float64),
    (4096, 4096, 16384, torch.float32),
    (1024, 1024, 1024, torch.float32),
    (128, 256, 4096, torch.float32),
    (32, 4096, 4096, torch.float32),
]


def measure(call: Callable[[], Any], kernels: bool = False) -> str:
    """The cells for the time in ms, and for the MiB allocated beyond the results."""
    results = call()
    held = sum(x.nbytes for x in (results if isinstance(results, tuple) else (results,))) / 2**20
    if DEVICE.type != "cuda":
        return f"{meters.eager_ms(call, DEVICE):.3f} | -"
    cells = f"{meters.graph_ms(call, DEVICE):.3f} | {meters.peak_mib(call) - held:.0f}"
    if kernels:
        cells += " (" + ", ".join(f"{name[:20]} {ms:.3f}" for name, ms in meters.kernel_ms(call, DEVICE).items()) + ")"
    return cells


def gemm(det: Any, M: int, N: int, K: int, dtype: torch.dtype, kernels: bool) -> None:
    x, w = (torch.randn(rows, K, dtype=dtype, device=DEVICE) for rows in (M, N))
    wide_x, wide_w = x.double(), w.double()
    want = wide_x @ wide_w.T
    error = ((det.det_gemm(x, w) - want).abs().max() / want.abs().max()).log2().item()
    ours, theirs = measure(lambda: det.det_gemm(x, w), kernels), measure(lambda: wide_x @ wide_w.T)
    print(f"| {M}, {N}, {K} | {str(dtype).removeprefix('torch.')} | {ours} | {theirs} | 2^{error:.1f} |")


def others(det: Any, size: int, kernels: bool) -> None:
    x, w = torch.randn(2, size, size, device=DEVICE)
    state = det.det_gemm_partial(x, w)
    calls = {
        "det_gemm_partial(x, w)": lambda: det.det_gemm_partial(x, w),
        "det_gemm(x.T, w.T)": lambda: det.det_gemm(x.T, w.T),
        "det_combine([state, state])": lambda: det.det_combine([state, state]),
        "det_finalize(*state)": lambda: det.det_finalize(*state),
        "det_sum(x, 0)": lambda: det.det_sum(x, 0),
        "x.sum(0, dtype=float64)": lambda: x.sum(0, dtype=torch.float64),
        "det_sum(x, 1)": lambda: det.det_sum(x, 1),
        "x.sum(1, dtype=float64)": lambda: x.sum(1, dtype=torch.float64),
    }
    print(f"\n| x and w ({size}, {size}) float32 | ms | MiB |\n|---|---|---|")
    for name, call in calls.items():
        print(f"| `{name}` | {measure(call, kernels)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="small sizes, for a machine without a GPU")
    parser.add_argument("--kernels", action="store_true", help="add each GPU kernel's time")
    options, det = parser.parse_args(), load_package().det
    torch.manual_seed(0)
    if DEVICE.type == "cuda":
        print(torch.cuda.get_device_name())
    print("| M, N, K | Inputs | `det_gemm` ms | MiB | float64 ms | MiB | Error |\n|---|---|---|---|---|---|---|")
    for shape in [(16, 32, 2048, torch.float32)] if options.tiny else GEMMS:
        gemm(det, *shape, options.kernels)
    others(det, 64 if options.tiny else 4096, options.kernels)


if __name__ == "__main__":
    main()
