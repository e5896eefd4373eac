"""The scan as two opaque operators with fakes and a gradient, and the shorter way past them for plain eager calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._ops import ops
from ..._runtime import opaque
from ..._runtime.dispatch import is_plain, needs_gradient
from . import backends, cuda
from .args import DIFFERENTIABLE, ScanArgs, output_shape, state_layout
from .checks import check_tensors
from .state import State

_USER, _HINT = "mamba3.forward", "; mamba3.reference.forward has"
_FIELDS = len(ScanArgs._fields)
_TENSORS = ScanArgs._fields.index("interleaved")
_CONSTANTS = _FIELDS - DIFFERENTIABLE + 3  # the arguments of the forward operator that have no gradient

# Both operators begin with the fields of ScanArgs.
_RECORD = (
    "Tensor q, Tensor k, Tensor v, Tensor? q_bias, Tensor? k_bias, Tensor? mimo_v, Tensor? mimo_o, Tensor? angles, "
    "Tensor adt, Tensor dt, Tensor? trap, Tensor? z, Tensor? mimo_z, Tensor? D, Tensor? norm_weight, "
    "Tensor? state_angle, Tensor? state_ssm, Tensor? state_k, Tensor? state_v, Tensor? cu_seqlens, "
    "Tensor? seq_idx, bool interleaved, float norm_eps, bool by_rank, bool batch_invariant, int chunk_size"
)
# -> y, the state's four fields, the bytes kept for backward. A result that was not asked for is empty.
_FORWARD_SCHEMA = f"({_RECORD}, str backend, bool return_state, bool save) -> ({', '.join(['Tensor'] * 6)})"
# -> the gradients of the floating fields that are not None.
_BACKWARD_SCHEMA = (
    f"({_RECORD}, str backend, Tensor? saved, Tensor dy, "
    "Tensor? dstate_angle, Tensor? dstate_ssm, Tensor? dstate_k, Tensor? dstate_v) -> Tensor[]"
)


def run(args: ScanArgs, backend: str, return_state: bool) -> tuple[Tensor, State | None]:
    """Check the tensors, and scan by the cheapest way that every active tracer, mode and subclass can still see."""
    direct = not (return_state or backend == "portable" or needs_gradient(args[:DIFFERENTIABLE]))
    if direct and is_plain(args[:_TENSORS]) and (y := cuda.attempt(args)) is not None:
        return y, None
    check_tensors(args)
    return run_checked(args, backend, return_state)


def run_checked(args: ScanArgs, backend: str, return_state: bool) -> tuple[Tensor, State | None]:
    save = needs_gradient(args[:DIFFERENTIABLE])
    if not is_plain(args[:_TENSORS]):
        opaque.refuse_tangents(_USER, args[:DIFFERENTIABLE], _HINT)
        results = _forward_op(*args, backend, return_state, save)
    elif save:
        results = _Scan.apply(*args, backend, return_state, save)
    else:
        return backends.forward(args, backend, return_state, False)[:2]
    return results[0], State(*results[1:5]) if return_state else None


def _forward(*inputs: Any) -> tuple[Tensor, ...]:
    y, state, saved = backends.forward(ScanArgs._make(inputs[:_FIELDS]), *inputs[_FIELDS:])
    fields = [y.new_empty(0) for _ in State._fields] if state is None else state
    return y, *fields, y.new_empty(0, dtype=torch.uint8) if saved is None else saved


def _fake_forward(*inputs: Any) -> tuple[Tensor, ...]:
    args, (backend, return_state, save) = ScanArgs._make(inputs[:_FIELDS]), inputs[_FIELDS:]
    v = args.v
    state = [v.new_empty(shape, dtype=dtype) if return_state else v.new_empty(0) for shape, dtype in state_layout(args)]
    size = cuda.saved_size(args) if backends.uses_cuda(args, backend) and save else 0
    return v.new_empty(output_shape(args)), *state, v.new_empty(size, dtype=torch.uint8)


def _backward(*inputs: Any) -> list[Tensor]:
    backend, saved, dy, *dstate = inputs[_FIELDS:]
    grads = backends.backward(ScanArgs._make(inputs[:_FIELDS]), backend, saved, dy, dstate)
    return [grad for grad in grads if grad is not None]


def _fake_backward(*inputs: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs[:DIFFERENTIABLE] if x is not None]


def _keep(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor | None]) -> None:
    *ctx.options, ctx.return_state, save = inputs[_TENSORS:]
    ctx.save_for_backward(*inputs[:_TENSORS], output[5] if save else None)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dy: Tensor | None, *doutputs: Tensor | None) -> tuple[Tensor | None, ...]:
    *tensors, saved = ctx.saved_tensors
    if dy is None:  # only the state was used
        dy = tensors[2].new_zeros(output_shape(ScanArgs._make((*tensors, *ctx.options[:-1]))))
    dstate = doutputs[:4] if ctx.return_state else (None,) * 4
    if tensors[3] is None:  # Mamba-2, whose other fields are empty
        dstate = None, dstate[1], None, None
    # With create_graph the operator must be recorded, so that a second backward meets its refusal.
    direct = is_plain((*tensors, dy, *dstate)) and not torch.is_grad_enabled()
    grads = iter((_backward if direct else _backward_op)(*tensors, *ctx.options, saved, dy, *dstate))
    return *[None if x is None else next(grads) for x in tensors[:DIFFERENTIABLE]], *(None,) * _CONSTANTS


class _Scan(torch.autograd.Function):
    """The forward operator's autograd node, without the two trips through the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor | None, ...]:
        y, state, saved = backends.forward(ScanArgs._make(inputs[:_FIELDS]), *inputs[_FIELDS:])
        outputs = (y, *(state or (None,) * 4), saved)
        _keep(ctx, inputs, outputs)
        return outputs[:5]

    @staticmethod
    def backward(ctx: Any, *doutputs: Any) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, *doutputs)


_FORWARD = opaque.define("scan_forward", _FORWARD_SCHEMA, _forward, _fake_forward)
_BACKWARD = opaque.define("scan_backward", _BACKWARD_SCHEMA, _backward, _fake_backward)
opaque.differentiate(_USER, _FORWARD, _BACKWARD, _keep, _gradients, _HINT)
FAKE_OPS: tuple[str, ...] = (_FORWARD, _BACKWARD)

_forward_op = ops.scan_forward.default
_backward_op = ops.scan_backward.default
