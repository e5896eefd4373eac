"""The addition to the residual stream, and the norm of the sum."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._runtime import compiled
from .._runtime.op import Gradients, operator
from .rowwise import dense_or_rows, differentiable_gradients, rms_norm, rows, use_kernel, widened

_WIDEST = 8192  # row that the kernels keep in registers
_LIMIT = f"the CUDA norm needs a width up to {_WIDEST}, and no broadcasting"


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, *, rms: bool, wide: bool
) -> tuple[Tensor, Tensor]:
    """The RMS or layer norm of x + residual, in x's dtype, and that sum: in `weight`'s dtype, unless it is `wide`."""
    width = x.shape[-1:]
    fits = weight.shape == width and (bias is None or bias.shape == width) and width[0] <= _WIDEST
    fits = fits and (residual is None or residual.shape == x.shape)
    if use_kernel(None if fits else _LIMIT, x, residual, weight, bias):
        return _forward(x, residual, weight, bias, eps, rms, wide)
    total = widened(x) if residual is None else widened(x) + residual
    normed = _norm(total, weight, eps, rms)
    return (normed if bias is None else normed + bias).to(x.dtype), total if wide else total.to(weight.dtype)


def _norm(total: Tensor, weight: Tensor, eps: float, rms: bool) -> Tensor:
    total = widened(total)
    return rms_norm(total if rms else total - total.mean(-1, keepdim=True), weight, eps)


def _fill_forward(*operands: Any) -> None:
    x, residual, weight, bias, eps, rms, _, normed, total = operands
    compiled.launch("cuda_add_norm", x, total, weight, eps, rms, *map(dense_or_rows, (x, residual)), bias, normed)


@operator("add_norm", fill=_fill_forward, results=("normed", "total"), any_strides=True)
def _forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, rms: bool, wide: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.float32 if wide else weight.dtype)


def _fill_backward(*operands: Any) -> None:
    total, weight, _, eps, rms, dnormed, dtotal, _, _, _, dx, dresidual, dweight, dbias = operands
    matrices = map(rows, (dnormed, dtotal, dx, dresidual))
    compiled.launch("cuda_add_norm_backward", total, rows(total), weight, eps, rms, *matrices, dweight, dbias)


@operator("add_norm_backward", fill=_fill_backward, any_strides=True)
def _backward(
    total: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    dnormed: Tensor | None,
    dtotal: Tensor | None,
    x_dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
    needs_weight: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of x, the residual, the weight and the bias."""
    return (
        total.new_empty(total.shape, dtype=x_dtype),
        None if residual_dtype is None else total.new_empty(total.shape, dtype=residual_dtype),
        weight.new_empty(weight.shape) if needs_weight else None,
        None if bias is None else bias.new_empty(bias.shape),
    )


def _keep(*values: Any) -> dict[str, Any]:
    """The sum alone, which the next norm reads anyway."""
    x, residual, weight, bias, eps, rms, _, _, total = values
    dtypes = {"x_dtype": x.dtype, "residual_dtype": None if residual is None else residual.dtype}
    return {"total": total, "weight": weight, "bias": bias, "eps": eps, "rms": rms, **dtypes}


def _gradient(
    total: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    dnormed: Tensor | None,
    dtotal: Tensor | None,
    x_dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
    needs_weight: bool,
) -> Gradients:
    dresidual = None
    if torch.is_grad_enabled():
        dnormed = torch.zeros_like(total) if dnormed is None else dnormed
        dx, dweight = differentiable_gradients(partial(_norm, eps=eps, rms=rms), (total, weight), dnormed)
        dx, dbias = dx if dtotal is None else dx + dtotal, None if bias is None else rows(widened(dnormed)).sum(0)
    else:
        dtypes = x_dtype, None if residual_dtype is x_dtype else residual_dtype
        dx, dresidual, dweight, dbias = _backward(total, weight, bias, eps, rms, dnormed, dtotal, *dtypes, needs_weight)
    if residual_dtype is not None and dresidual is None:
        dresidual = dx
    return {"x": dx, "residual": dresidual, "weight": dweight, "bias": dbias}


_forward.differentiate(_gradient, _keep)
