"""The operators: their choice of backend, their fakes and their gradients."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import jit
from .._ops import add_op_namespace_prefix, ops
from ..dispatch import is_plain, needs_gradient
from . import portable
from .format import State, new_state


class Operator:
    """An opaque operator whose tensors come first. Plain eager calls go straight to `run`."""

    def __init__(self, name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
        self.name, self.run = add_op_namespace_prefix(name), run
        self.tensors = schema.partition("->")[0].count("Tensor")
        torch.library.define(self.name, schema, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(self.name, "default", run)
        torch.library.register_fake(self.name, fake)
        self.operator = getattr(ops, name).default

    def __call__(self, *arguments: Any) -> Any:
        tensors = arguments[: self.tensors]
        dual = forward_ad._current_level >= 0
        if dual and any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            raise RuntimeError("mamba3.det has no forward-mode derivative")
        if is_plain(tensors) and not needs_gradient(tensors):
            return self.run(*arguments)
        return self.operator(*arguments)


def _backend(*tensors: Tensor) -> ModuleType:
    """The kernels may assume that there is something to read."""
    if all(x.numel() for x in tensors) and jit.serves(tensors[0].device, "mamba3.det"):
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
    "det_gemm",
    "(Tensor x, Tensor w, Tensor? bias, ScalarType dtype) -> Tensor",
    _gemm,
    lambda x, w, bias, dtype: x.new_empty((x.shape[0], w.shape[0]), dtype=dtype),
)
PARTIAL = Operator(
    "det_gemm_partial",
    "(Tensor x, Tensor w) -> (Tensor, Tensor)",
    _partial,
    lambda x, w: new_state(x, x.shape[0], w.shape[0]),
)
MERGE = Operator(
    "det_merge",
    "(Tensor bins, Tensor tags, Tensor other_bins, Tensor other_tags) -> (Tensor, Tensor)",
    _merge,
    lambda bins, tags, *other: new_state(tags, *tags.shape),
)
FINALIZE = Operator(
    "det_finalize",
    "(Tensor bins, Tensor tags) -> Tensor",
    _finalize,
    lambda bins, tags: tags.new_empty(tags.shape, dtype=torch.float64),
)
SUM = Operator(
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
