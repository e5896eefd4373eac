"""The choice of backend for the convolution, and the opaque operators through which autograd and tracers see it."""

from typing import Any

import torch
from torch import Tensor

from ..._ops import ops
from ..._runtime import opaque
from ..pools.checks import check_slots
from ..scan.backends import accepts
from . import cuda, portable
from .args import Conv, Update, empty_gradients, empty_result

_FIELDS = len(Conv._fields)
_RECORD = "Tensor x, Tensor weight, Tensor? bias, Tensor? initial, Tensor? seq_idx, bool silu, bool channel_last"


def forward(c: Conv, backend: str) -> Tensor:
    out = empty_result(c.x, c.channel_last)
    (cuda if _uses_cuda(backend, *c[:4]) else portable).forward(c, out)
    return out


def backward(c: Conv, backend: str, dout: Tensor, dx: Tensor | None = None) -> list[Tensor | None]:
    """The gradients of the first four fields. With `channel_last`, x's may be written into a given tensor."""
    grads = empty_gradients(c, dx)
    (cuda if _uses_cuda(backend, *c[:4]) else portable).backward(c, dout, grads)
    return grads


def update(u: Update, backend: str) -> Tensor:
    out = empty_result(u.x, True)
    if u.indices is not None and u.indices.is_cpu:
        check_slots(u.indices, len(u.state), distinct=True, name="conv_state_indices")
    if out.numel():
        (cuda if _uses_cuda(backend, u.x, u.weight, u.bias, u.state) else portable).update(u, out)
    return out


def _uses_cuda(backend: str, x: Tensor, weight: Tensor, *others: Tensor | None) -> bool:
    if backend == "portable" or x.numel() == 0:
        return False
    return accepts(cuda.refusal(x, weight, *others), backend, x.is_cuda and x.dtype is not torch.float64)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _gradients(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    return *opaque.spread(ops.conv_backward.default(*tensors, *ctx.options, dout), tensors[:4]), *[None] * 4


_FORWARD = opaque.define(
    "conv_forward",
    f"({_RECORD}, str backend) -> Tensor",
    lambda *inputs: forward(Conv._make(inputs[:_FIELDS]), *inputs[_FIELDS:]),
    lambda *inputs: empty_result(inputs[0], Conv._make(inputs[:_FIELDS]).channel_last),
)
_BACKWARD = opaque.define(
    "conv_backward",
    f"({_RECORD}, str backend, Tensor dout) -> Tensor[]",
    lambda *inputs: opaque.present(backward(Conv._make(inputs[:_FIELDS]), *inputs[_FIELDS:])),
    lambda *inputs: opaque.present(empty_gradients(Conv._make(inputs[:_FIELDS]))),
)
_UPDATE = opaque.define(
    "conv_update",
    "(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, Tensor? lengths, Tensor? indices, bool silu, "
    "str backend) -> Tensor",
    lambda *inputs: update(Update._make(inputs[:-1]), inputs[-1]),
    lambda x, *others: empty_result(x, True),
)
opaque.differentiate("causal_conv1d_fn", _FORWARD, _BACKWARD, _keep, _gradients)
FAKE_OPS = (_FORWARD, _BACKWARD, _UPDATE)
