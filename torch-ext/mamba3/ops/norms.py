"""The norms around the scan and the projections, and the gate of the MLP.

Each is one compiled kernel in a plain call without gradients, where launches are most of a decoding step's overhead.
Otherwise, and for odd widths and float64, it is PyTorch, which torch.compile fuses with its neighbours. Both compute in
float32 or more.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .._runtime import compiled
from .._runtime.backends import use_cuda
from .._runtime.op import is_direct

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_WIDEST = 8192  # row that add_norm's kernel keeps in registers


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, *, rms: bool, wide: bool
) -> tuple[Tensor, Tensor]:
    """The RMS or layer norm of x + residual, in `weight`'s dtype, and that sum, in float32 or more if `wide`."""
    width = x.shape[-1:]
    fits = weight.shape == width and (bias is None or bias.shape == width) and width[0] % 2 == 0 and width[0] <= _WIDEST
    fits = fits and (residual is None or residual.shape == x.shape)
    if _use_cuda(fits, f"norm needs an even width up to {_WIDEST}, and no broadcasting", x, residual, weight, bias):
        normed = x.new_empty(x.shape, dtype=weight.dtype)
        total = x.new_empty(x.shape, dtype=torch.float32 if wide else weight.dtype)
        earlier = None if residual is None else _rows(residual)
        compiled.launch("cuda_add_norm", x, _rows(x), earlier, weight, bias, eps, rms, _rows(normed), _rows(total))
        return normed, total
    total = _widened(x) if residual is None else _widened(x) + residual
    normed = _rms_norm(total if rms else total - total.mean(-1, keepdim=True), weight, eps)
    return (normed if bias is None else normed + bias).to(weight.dtype), total if wide else total.to(weight.dtype)


def swiglu(x: Tensor) -> Tensor:
    """a ⊙ silu(b), where a and b are the halves of x's last axis."""
    if _use_cuda(x.shape[-1] % 4 == 0, "SwiGLU needs halves of an even width", x):
        result = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
        compiled.launch("cuda_swiglu", x, _rows(x), _rows(result))
        return result
    a, b = x.chunk(2, dim=-1)
    return a * functional.silu(b)


def scan_inputs(
    x: Tensor, k_weight: Tensor, q_weight: Tensor, dt_bias: Tensor, eps: float, A_floor: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """k and q (..., R·G, N) after their norms, and dt and A·dt (..., H), from their columns of the projection.

    x is (..., 2·R·G·N + 2·H), in the order k, q, dt, a.
    """
    lead, N, H = x.shape[:-1], k_weight.shape[0], dt_bias.shape[0]
    width = x.shape[-1] // 2 - H
    fits = q_weight.shape == k_weight.shape and width % N == 0 and N % 2 == 0
    if _use_cuda(fits, "norm of q and k needs weights of one even N", x, k_weight, q_weight, dt_bias):
        keys, steps = x.new_empty(2, *lead, width // N, N), x.new_empty(2, *lead, H, dtype=torch.float32)
        results = keys.view(2, -1, width // N, N), steps.view(2, -1, H)
        compiled.launch("cuda_scan_inputs", x, _rows(x), k_weight, q_weight, dt_bias, eps, A_floor, *results)
        (k, q), (dt, adt) = keys.unbind(), steps.unbind()
        return k, q, dt, adt
    k, q, dt, a = x.split([width, width, H, H], dim=-1)
    k = _rms_norm(_widened(k.unflatten(-1, (width // N, N))), k_weight, eps).to(x.dtype)
    q = _rms_norm(_widened(q.unflatten(-1, (width // N, N))), q_weight, eps).to(x.dtype)
    dt, a = functional.softplus(_widened(dt) + dt_bias), _widened(a)
    rate = torch.where(a >= 0, 1 + a, 1 / (1 - a.clamp(max=0)))
    return k, q, dt, -rate.clamp(min=A_floor) * dt


def _use_cuda(fits: bool, limit: str, x: Tensor, *others: Tensor | None) -> bool:
    """`fits` says whether the shapes are within the kernel's `limit`."""
    return is_direct((x, *others)) and use_cuda("auto", x, _refusal, fits, limit, x, *others, warn_device=False)


def _refusal(fits: bool, limit: str, x: Tensor, *others: Tensor | None) -> str | None:
    device = x.device
    for tensor in (x, *others):
        if tensor is not None and (tensor.dtype not in _DTYPES or tensor.device != device):
            return "the CUDA norms and SwiGLU need floats of 16 or 32 bits on one device"
    return None if fits else f"the CUDA {limit}"


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight
