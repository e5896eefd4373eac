"""A few rows times a weight, as in decoding at a small batch, with the norm before it and the gate behind it.

The kernel has no gradient, and tracers do not see it: callers ask `serves` first, and otherwise call their modules.
Where it refuses a weight, such as one whose rows are not aligned, these functions use torch's product, and warn.

With `overlaps` the kernel reads its weight while earlier kernels still run, back to the last call without it. The
caller must know that none of those writes the weight.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .._runtime import compiled, torch_compat
from .._runtime.precision import autocast_dtype
from .._runtime.warnings import warn_slower
from .add_norm import add_norm
from .swiglu import swiglu

MOST_ROWS = 16
MOST_NORMED_ROWS = 8  # every thread block repeats the norm, so with more rows a kernel of its own is faster

_REFUSAL = "decoding's matrix products need weights whose rows are contiguous and 16-byte aligned"


def serves(x: Tensor) -> bool:
    """Whether the kernel is the way to multiply x (..., width) by weights of its dtype, in torch's present modes."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or type(x) is not Tensor:
        return False
    if x.dtype not in (torch.bfloat16, torch.float16) or not 0 < x.numel() <= MOST_ROWS * x.shape[-1]:
        return False
    if x.is_meta or compiled.unavailable(x.device) is not None or autocast_dtype(x) not in (None, x.dtype):
        return False
    return not _is_watched()


def _is_watched() -> bool:
    """Whether a mode or a transform expects to see torch's own products."""
    return torch_compat.is_intercepted(function_modes=False) or torch_compat.overrides_functions()


def linear(x: Tensor, weight: Tensor, *, gated: bool = False, overlaps: bool = False) -> Tensor:
    """x (..., width) times `weight` (outputs, width) transposed, or if `gated` the SwiGLU of that."""
    y = x.new_empty((*x.shape[:-1], weight.shape[0] >> gated))
    if compiled.launch("cuda_matvec", x, x.contiguous(), weight, None, None, 0.0, gated, overlaps, y, None):
        return y
    y = functional.linear(x, weight)
    if x.is_cuda:
        warn_slower(_REFUSAL)
    return swiglu(y) if gated else y


def norm_linear(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    weight: Tensor,
    *,
    gated: bool = False,
    overlaps: bool = False,
) -> tuple[Tensor, Tensor]:
    """`linear` of the RMS norm of x + residual, and that sum in float32."""
    if x.dtype is torch.bfloat16 and x.numel() <= MOST_NORMED_ROWS * x.shape[-1]:
        y, total = x.new_empty((*x.shape[:-1], weight.shape[0] >> gated)), torch.empty_like(x, dtype=torch.float32)
        if compiled.launch("cuda_matvec", x, x, weight, norm_weight, residual, eps, gated, overlaps, y, total):
            return y, total
    x, total = add_norm(x, residual, norm_weight, None, eps, rms=True, wide=True)
    return linear(x, weight, gated=gated, overlaps=overlaps), total
