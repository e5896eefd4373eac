"""The gate of the MLP, alone or with the projection behind it."""

import torch
from torch import Tensor
from torch.nn import functional

from .._runtime import compiled
from .._runtime.op import Gradients, is_plain, needs_gradient, operator
from .._runtime.precision import autocast_dtype
from .rowwise import dense_or_rows, differentiable_gradients, rows, use_kernel, widened


def swiglu(x: Tensor) -> Tensor:
    """a ⊙ silu(b), where a and b are the halves of x's last axis."""
    return _swiglu(x) if use_kernel(_limit(x), x) else _formula(x)


def swiglu_linear(x: Tensor, weight: Tensor) -> Tensor:
    """linear(swiglu(x), weight). Backward makes swiglu(x) again as it reads x, so that only x is kept."""
    dtype = autocast_dtype(weight) or weight.dtype
    # A mode that counts or saves matrix products must see this one.
    if needs_gradient((weight,)) and (torch.compiler.is_compiling() or is_plain((x, weight))):
        fits = dtype == x.dtype == (autocast_dtype(x) or x.dtype) and 2 * weight.shape[-1] == x.shape[-1]
        if fits and use_kernel(None, x, weight, warn=False):
            return _swiglu_linear(x, weight.to(dtype))
    return functional.linear(swiglu(x), weight)


def _limit(x: Tensor) -> str | None:
    return "the CUDA SwiGLU needs two halves of one width" if x.shape[-1] % 2 else None


def _formula(x: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return a * functional.silu(b)


@operator("swiglu", fill=lambda x, out: compiled.launch("cuda_swiglu", x, dense_or_rows(x), out), any_strides=True)
def _swiglu(x: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // 2)


def _fill_backward(x: Tensor, dout: Tensor, dx: Tensor) -> None:
    compiled.launch("cuda_swiglu_backward", x, rows(x), rows(dout), rows(dx), None)


@operator("swiglu_backward", fill=_fill_backward, any_strides=True)
def _backward(x: Tensor, dout: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _gradient(x: Tensor, dout: Tensor) -> Gradients:
    if torch.is_grad_enabled():
        return {"x": differentiable_gradients(_formula, (widened(x),), dout)[0]}
    return {"x": _backward(x, dout)}


def _fill_linear(x: Tensor, weight: Tensor, out: Tensor) -> None:
    torch.mm(rows(_swiglu(x.detach())), weight.T, out=rows(out))


@operator("swiglu_linear", fill=_fill_linear, any_strides=True)
def _swiglu_linear(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _fill_linear_backward(x: Tensor, weight: Tensor, dout: Tensor, dx: Tensor, dweight: Tensor) -> None:
    dout = rows(dout)
    gated = torch.mm(dout, weight, out=x.new_empty(len(dout), weight.shape[1]))  # its gradient, and then itself
    compiled.launch("cuda_swiglu_backward", x, rows(x), gated, rows(dx), gated)
    torch.mm(dout.T, gated, out=dweight)


@operator("swiglu_linear_backward", fill=_fill_linear_backward, any_strides=True)
def _linear_backward(x: Tensor, weight: Tensor, dout: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape)


def _linear_gradient(x: Tensor, weight: Tensor, dout: Tensor) -> Gradients:
    if torch.is_grad_enabled():
        return {"x": _gradient(x, dout @ weight)["x"], "weight": rows(dout).T @ rows(_swiglu(x))}
    return dict(zip(("x", "weight"), _linear_backward(x, weight, dout), strict=True))


_swiglu.differentiate(_gradient)
_swiglu_linear.differentiate(_linear_gradient)
