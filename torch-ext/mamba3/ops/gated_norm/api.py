"""The gated norm's public entry."""

import torch
from torch import Tensor

from ..._ops import ops
from ..._runtime import opaque
from .. import shapes
from ..scan.checks import check_backend
from . import operators
from .args import Norm, check_eps


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    *,
    backend: str = "auto",
) -> Tensor:
    """norm(x) ⊙ silu(z), or without `norm_before_gate` norm(x ⊙ silu(z)), with every gradient.

    norm(u) = u / sqrt(mean(u²) + `eps`) ⊙ weight + bias. `x` and `z` are (..., width), and `weight` and
    `bias` (width,). The mean is over `group_size` adjacent columns, a divisor of the width and by default all of it.
    `backend` is as in `mamba3.forward`. Returns x's shape and dtype.

    >>> mamba3.ssd.rmsnorm_fn(torch.tensor([3.0, -3.0]), torch.ones(2))
    tensor([ 1.0000, -1.0000])
    """
    check_backend(backend)
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have shape (..., width) with width ≥ 1, got {tuple(x.shape)}")
    width, device = x.shape[-1], x.device
    shapes.check("x", x, device, {"..., width": tuple(x.shape)})
    shapes.check_optional("z", z, device, {"..., width": tuple(x.shape)})
    shapes.check("weight", weight, device, {"width,": (width,)})
    shapes.check_optional("bias", bias, device, {"width,": (width,)})
    check_eps("eps", eps)
    size = width if group_size is None else group_size
    if not isinstance(size, (int, torch.SymInt)):
        raise TypeError(f"group_size must be an int or None, got {type(group_size).__name__}")
    if size <= 0 or width % size != 0:
        raise ValueError(f"group_size must divide the width {width}, got {group_size}")
    dtype = x.dtype if z is None else torch.promote_types(x.dtype, z.dtype)
    gate = None if z is None else z.reshape(-1, width).to(dtype)
    n = Norm(x.reshape(-1, width).to(dtype), gate, weight, bias, float(eps), size, bool(norm_before_gate))
    watched = opaque.needs_operator("rmsnorm_fn", n[:4])
    out = ops.gated_norm_forward.default(*n, backend) if watched else operators.forward(n, backend)
    return out.view(x.shape).to(x.dtype)
