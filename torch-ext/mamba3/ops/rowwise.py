"""What the small operations around the scan and the projections share. All compute in float32 or more.

Each is a compiled kernel with and without gradients, so a recomputed activation has the bits of the first. Where the
kernels do not serve, it is plain PyTorch with no operator around it, which torch can transform and compile as it likes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.backends import use_cuda
from .._runtime.op import suits_operator

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def use_kernel(limit: str | None, x: Tensor, *others: Tensor | None, warn: bool = True) -> bool:
    """`limit` is what the kernel needs of the shapes, if they fall short of it."""
    warn = warn and not torch.compiler.is_compiling()  # which fuses the PyTorch form
    return use_cuda("auto", x, _refusal, limit, (x, *others), warn=warn, warn_device=False)


def _refusal(limit: str | None, tensors: Sequence[Any]) -> str | None:
    if not suits_operator(tensors):
        return "the CUDA norms and SwiGLU take no tensor subclass, transform or tangent"
    device = tensors[0].device
    for tensor in tensors:
        if tensor is not None and (tensor.dtype not in DTYPES or tensor.device != device):
            return "the CUDA norms and SwiGLU need floats of 16 or 32 bits on one device"
    return limit


def differentiable_gradients(formula: Callable[..., Tensor], inputs: Sequence[Tensor], dout: Tensor) -> Any:
    """For a backward pass with `create_graph`, which a kernel cannot serve."""
    out, pull_back = torch.func.vjp(formula, *inputs)[:2]
    return pull_back(dout.to(out.dtype))


def rows(x: Tensor | None) -> Any:
    return x if x is None or x.dim() == 2 else x.reshape(-1, x.shape[-1])


def dense_or_rows(x: Tensor | None) -> Tensor | None:
    """For a binding that takes a contiguous tensor as its rows, which saves the host a view."""
    return x if x is None or x.is_contiguous() else rows(x)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight
