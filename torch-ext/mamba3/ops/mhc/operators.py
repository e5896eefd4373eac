"""The operators: their schemas, the layouts of their results, and their gradients. All tokens are on one axis."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from ..._runtime.operation import Forms, Operation
from . import portable
from .args import Kept, Pre

Gradients = tuple[Tensor | None, ...]

_FIELDS = len(Pre._fields)
_POST = "Tensor x, Tensor residual, Tensor post, Tensor comb"
_PRE = (
    "Tensor residual, Tensor fn, Tensor scale, Tensor base, "
    "float norm_eps, float pre_eps, float post_mult, float sinkhorn_eps, int repeat"
)


@functools.cache
def _kernels() -> ModuleType:
    from . import kernels

    return kernels


def _like(*tensors: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors]


def _pre_results(*arguments: Any) -> list[Tensor]:
    p = Pre(*arguments)
    T, n, h = p.residual.shape
    width = 0 if p.head else n
    shapes = (T, width), (T, width, width), (T, n), (T, p.fn.shape[0]), (T,)
    return [p.residual.new_empty(T, h), *(p.fn.new_empty(shape) for shape in shapes)]


_FORMS = Forms("mhc", portable, _kernels, first_decides=True)  # the head's dpost and dcomb are empty

EXPAND = Operation(
    _FORMS, "expand", "Tensor hidden, SymInt n", 1, lambda x, n: [x.new_empty(x.shape[0], n, x.shape[1])]
)
POST = Operation(_FORMS, "post", _POST, 1, lambda x, residual, *mixes: _like(residual))
SINKHORN = Operation(_FORMS, "sinkhorn", "Tensor x, int repeat, float eps", 1, lambda x, *options: _like(x))
PRE = Operation(_FORMS, "pre", _PRE, 6, _pre_results, lambda x: (Pre(*x[:_FIELDS]), *x[_FIELDS:-3], Kept(*x[-3:])))

_EXPAND_BACKWARD = Operation(
    _FORMS, "expand_backward", "Tensor dout", 1, lambda x: [x.new_empty(x.shape[0], x.shape[2])]
)
_POST_BACKWARD = Operation(_FORMS, "post_backward", f"{_POST}, Tensor dout", 4, lambda *x: _like(*x[:4]))
_SINKHORN_BACKWARD = Operation(
    _FORMS, "sinkhorn_backward", "Tensor x, Tensor dout, int repeat, float eps", 1, lambda x, *others: _like(x)
)
_PRE_BACKWARD = Operation(
    _FORMS,
    "pre_backward",
    f"{_PRE}, Tensor pre, Tensor m, Tensor rstd, Tensor dinput, Tensor dpost, Tensor dcomb",
    4,
    lambda *x: _like(*x[:4]),
    lambda x: (Pre(*x[:_FIELDS]), Kept(*x[_FIELDS : _FIELDS + 3]), *x[_FIELDS + 3 :]),
)

FAKE_OPS: tuple[str, ...] = tuple(
    x.name for x in (EXPAND, POST, SINKHORN, PRE, _EXPAND_BACKWARD, _POST_BACKWARD, _SINKHORN_BACKWARD, _PRE_BACKWARD)
)


def _keep_inputs(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*(x for x in inputs if isinstance(x, Tensor)))
    ctx.options = [x for x in inputs if not isinstance(x, Tensor)]


def _keep_pre(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[3:])
    ctx.options = inputs[4:]
    ctx.mark_non_differentiable(*output[3:])
    ctx.set_materialize_grads(False)  # each tensor of zeros would be a launch


def _pre_gradients(ctx: Any, *grads: Tensor | None) -> Gradients:
    saved = ctx.saved_tensors
    p = Pre(*saved[:4], *ctx.options)
    given = grads[:3]
    if any(x is None for x in given):
        given = tuple(room.zero_() if x is None else x for x, room in zip(given, _pre_results(*p), strict=False))
    return *_PRE_BACKWARD(*p, *saved[4:], *given), *[None] * len(ctx.options)


def _sinkhorn_gradients(ctx: Any, dout: Tensor) -> Gradients:
    return _SINKHORN_BACKWARD(*ctx.saved_tensors, dout, *ctx.options), None, None


EXPAND.differentiate(_EXPAND_BACKWARD, lambda ctx, inputs, output: None, lambda _, dout: (_EXPAND_BACKWARD(dout), None))
POST.differentiate(_POST_BACKWARD, _keep_inputs, lambda ctx, dout: _POST_BACKWARD(*ctx.saved_tensors, dout))
SINKHORN.differentiate(_SINKHORN_BACKWARD, _keep_inputs, _sinkhorn_gradients)
PRE.differentiate(_PRE_BACKWARD, _keep_pre, _pre_gradients)
