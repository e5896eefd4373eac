"""The choice of backend for the gated norm, and the opaque operators through which autograd and tracers see it."""

from typing import Any

import torch
from torch import Tensor

from ..._ops import ops
from ..._runtime import opaque
from ..scan.backends import accepts
from . import cuda, portable
from .args import Norm, empty_gradients

_FIELDS = len(Norm._fields)
_RECORD = "Tensor x, Tensor? z, Tensor weight, Tensor? bias, float eps, SymInt size, bool norm_before_gate"


def forward(n: Norm, backend: str, out: Tensor | None = None) -> Tensor:
    out = n.x.new_empty(n.x.shape) if out is None else out
    (cuda if _uses_cuda(n, backend) else portable).forward(n, out)
    return out


def backward(
    n: Norm, backend: str, dout: Tensor, dz: Tensor | None = None, out: Tensor | None = None
) -> list[Tensor | None]:
    """The gradients of the four tensors. z's goes into `dz` if that is given, and the forward's result into `out`."""
    grads = empty_gradients(n, dz)
    (cuda if _uses_cuda(n, backend) else portable).backward(n, dout, grads, out)
    return grads


def _uses_cuda(n: Norm, backend: str) -> bool:
    if backend == "portable" or n.x.numel() == 0:
        return False
    return accepts(cuda.refusal(n), backend, n.x.is_cuda and n.x.dtype is not torch.float64)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _gradients(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    return *opaque.spread(ops.gated_norm_backward.default(*tensors, *ctx.options, dout), tensors), *[None] * 4


_FORWARD = opaque.define(
    "gated_norm_forward",
    f"({_RECORD}, str backend) -> Tensor",
    lambda *inputs: forward(Norm._make(inputs[:_FIELDS]), *inputs[_FIELDS:]),
    lambda x, *others: x.new_empty(x.shape),
)
_BACKWARD = opaque.define(
    "gated_norm_backward",
    f"({_RECORD}, str backend, Tensor dout) -> Tensor[]",
    lambda *inputs: opaque.present(backward(Norm._make(inputs[:_FIELDS]), *inputs[_FIELDS:])),
    lambda *inputs: opaque.present(empty_gradients(Norm._make(inputs[:_FIELDS]))),
)
opaque.differentiate("rmsnorm_fn", _FORWARD, _BACKWARD, _keep, _gradients)
FAKE_OPS = (_FORWARD, _BACKWARD)
