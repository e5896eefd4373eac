"""The operators: their choice of backend, their fakes and their gradients."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._runtime import jit
from ..._runtime.opaque import Operator
from . import portable
from .format import State, new_state

_USER = "mamba3.det"


def _backend(*tensors: Tensor) -> ModuleType:
    """The kernels may assume that there is something to read."""
    if all(x.numel() for x in tensors) and jit.serves(tensors[0].device, _USER):
        from . import kernels

        return kernels
    return portable


def _gemm(x: Tensor, w: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The cast is in here, where a compiler cannot fuse it away or round it differently."""
    y = _backend(x, w).gemm(x, w)
    return (y if bias is None else y.add_(bias)).to(dtype)


def _partial(x: Tensor, w: Tensor) -> State:
    return _backend(x, w).partial(x, w)


def _merge(*parts: Tensor) -> State:
    return _backend(*parts).merge(*(x.contiguous() for x in parts))


def _finalize(bins: Tensor, tags: Tensor) -> Tensor:
    return _backend(tags).finalize(bins.contiguous(), tags.contiguous())


def _sum(x: Tensor, dim: int) -> Tensor:
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    return _backend(x).total(x.reshape(math.prod(before), x.shape[dim], math.prod(after))).view(before + after)


GEMM = Operator(
    _USER,
    "det_gemm",
    "(Tensor x, Tensor w, Tensor? bias, ScalarType dtype) -> Tensor",
    _gemm,
    lambda x, w, bias, dtype: x.new_empty((x.shape[0], w.shape[0]), dtype=dtype),
)
PARTIAL = Operator(
    _USER,
    "det_gemm_partial",
    "(Tensor x, Tensor w) -> (Tensor, Tensor)",
    _partial,
    lambda x, w: new_state(x, x.shape[0], w.shape[0]),
)
MERGE = Operator(
    _USER,
    "det_merge",
    "(Tensor bins, Tensor tags, Tensor other_bins, Tensor other_tags) -> (Tensor, Tensor)",
    _merge,
    lambda bins, tags, *other: new_state(tags, *tags.shape),
)
FINALIZE = Operator(
    _USER,
    "det_finalize",
    "(Tensor bins, Tensor tags) -> Tensor",
    _finalize,
    lambda bins, tags: tags.new_empty(tags.shape, dtype=torch.float64),
)
SUM = Operator(
    _USER,
    "det_sum",
    "(Tensor x, int dim) -> Tensor",
    _sum,
    lambda x, dim: x.new_empty((*x.shape[:dim], *x.shape[dim + 1 :]), dtype=torch.float64),
)

FAKE_OPS: tuple[str, ...] = tuple(operator.name for operator in (GEMM, PARTIAL, MERGE, FINALIZE, SUM))


def _keep_factors(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, w, bias, _ = inputs
    ctx.dtypes = x.dtype, w.dtype, None if bias is None else bias.dtype
    ctx.save_for_backward(x if w.requires_grad else None, w if x.requires_grad else None)


def _gemm_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, w = ctx.saved_tensors
    dx = GEMM(dy, w.T, None, ctx.dtypes[0]) if ctx.needs_input_grad[0] else None
    dw = GEMM(dy.T, x.T, None, ctx.dtypes[1]) if ctx.needs_input_grad[1] else None
    dbias = SUM(dy, 0).to(ctx.dtypes[2]) if ctx.needs_input_grad[2] else None
    return dx, dw, dbias, None


def _keep_axis(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, ctx.dim = inputs
    ctx.shape, ctx.dtype = x.shape, x.dtype


def _sum_gradient(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
    return dy.to(ctx.dtype).unsqueeze(ctx.dim).expand(ctx.shape), None


torch.library.register_autograd(GEMM.name, _gemm_gradients, setup_context=_keep_factors)
torch.library.register_autograd(SUM.name, _sum_gradient, setup_context=_keep_axis)
