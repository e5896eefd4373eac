"""Where Triton kernels run, and their launch. Triton itself is imported when a GPU first needs it."""

import functools
import importlib
from typing import Any

import torch


@functools.cache
def unavailable(device: torch.device) -> str | None:
    """Why no Triton kernel runs on this device, or None. To torch, a ROCm GPU is a CUDA device too."""
    if device.type != "cuda":
        return f"the Triton kernels need a CUDA or ROCm GPU, got {device.type}"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"the Triton kernels need compute capability 8.0 or later, got {major}.{minor}"
    try:
        importlib.import_module("triton")
    except ImportError as error:
        return f"triton cannot be imported ({error})"
    return None


def launch(kernel: Any, programs: int, *arguments: Any, fuse: bool = True, **options: Any) -> None:
    """Run on the current stream of the device of the first argument, a tensor.

    The grid has one axis, since the other two stop at 65,535. `fuse` allows fused multiply-adds, for which Triton's
    default depends on its version.
    """
    if programs:
        with torch.cuda.device(arguments[0].get_device()):
            kernel[(programs,)](*arguments, enable_fp_fusion=fuse, **options)


def cdiv(size: int, block: int) -> int:
    return -(-size // block)
