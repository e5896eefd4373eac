"""The layer's passes as two opaque operators with fakes and a gradient."""

from typing import Any

import torch
from torch import Tensor

from ..._ops import ops
from ..._runtime import opaque
from ..scan import backends, cuda
from . import passes
from .args import DIFFERENTIABLE, TENSORS, Columns, Mixer

_FUNCTION = "mamba_split_conv1d_scan_combined"
_FIELDS = len(Mixer._fields)
_OUT_WEIGHT = Mixer._fields.index("out_weight")
_RECORD = (
    "Tensor zxbcdt, Tensor conv_weight, Tensor? conv_bias, Tensor dt_bias, Tensor A, Tensor D, Tensor? initial, "
    "Tensor? norm_weight, Tensor? out_weight, Tensor? out_bias, Tensor? seq_idx, SymInt P, SymInt G, float dt_min, "
    "float dt_max, bool silu, float eps, bool norm_before_gate, int chunk_size, bool return_final, str backend"
)


def run(m: Mixer) -> tuple[Tensor, Tensor | None]:
    """The result, and the final states if asked for."""
    if not opaque.needs_operator(_FUNCTION, m[:TENSORS]):
        return passes.forward(m, False)[:2]
    out, final, _, _ = ops.split_scan_forward.default(*m)
    return out, final if m.return_final else None


def _forward(*inputs: Any) -> tuple[Tensor, ...]:
    """It always saves, since a graph traced without gradients may still be trained. What is absent is empty."""
    out, final, y, saved = passes.forward(Mixer._make(inputs), True)
    states, kept = (inputs[0].new_empty(0) if x is None else x for x in (final, y))
    return out, states, kept, out.new_empty(0, dtype=torch.uint8) if saved is None else saved


def _fake_forward(*inputs: Any) -> tuple[Tensor, ...]:
    m = Mixer._make(inputs)
    x, (batch, S, _) = m.zxbcdt, m.zxbcdt.shape
    wide = torch.promote_types(x.dtype, torch.float32)
    final = x.new_empty(batch, m.H, m.P, m.N, dtype=wide) if m.return_final else x.new_empty(0)
    args = passes.scan_args(m, Columns.of(m, x).xBC)
    saved = x.new_empty(cuda.saved_size(args) if backends.uses_cuda(args, m.backend) else 0, dtype=torch.uint8)
    return _empty_result(m), final, x.new_empty((batch, S, m.width) if m.keeps_y else (0,)), saved


def _empty_result(m: Mixer) -> Tensor:
    lead, weight = m.zxbcdt.shape[:2], m.out_weight
    return m.zxbcdt.new_empty(*lead, m.M + m.width) if weight is None else weight.new_empty(*lead, weight.shape[0])


def _backward(*inputs: Any) -> list[Tensor]:
    return opaque.present(passes.backward(Mixer._make(inputs[:_FIELDS]), *inputs[_FIELDS:]))


def _fake_backward(*inputs: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in opaque.present(_learners(inputs, inputs[-1]))]


def _learners(inputs: tuple[Any, ...], out_weight_learns: bool) -> list[Tensor | None]:
    """The inputs that get a gradient. A frozen output projection's would be a whole matrix product in vain."""
    return [x if i != _OUT_WEIGHT or out_weight_learns else None for i, x in enumerate(inputs[:DIFFERENTIABLE])]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:TENSORS], *output[2:])
    ctx.options = inputs[TENSORS:]
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dout: Tensor | None, dfinal: Tensor | None, *unused: Any) -> tuple[Tensor | None, ...]:
    *tensors, y, saved = ctx.saved_tensors
    m, learns = Mixer._make((*tensors, *ctx.options)), ctx.needs_input_grad[_OUT_WEIGHT]
    dout = _empty_result(m).zero_() if dout is None else dout
    grads = ops.split_scan_backward.default(*m, y, saved, dout, dfinal if m.return_final else None, learns)
    return *opaque.spread(grads, _learners(m, learns)), *[None] * (_FIELDS - DIFFERENTIABLE)


# -> the result, the final states, the scan's output, the scan's checkpoints.
_FORWARD = opaque.define(
    "split_scan_forward", f"({_RECORD}) -> (Tensor, Tensor, Tensor, Tensor)", _forward, _fake_forward
)
_BACKWARD = opaque.define(
    "split_scan_backward",
    f"({_RECORD}, Tensor y, Tensor saved, Tensor dout, Tensor? dfinal, bool out_weight_learns) -> Tensor[]",
    _backward,
    _fake_backward,
)
opaque.differentiate(_FUNCTION, _FORWARD, _BACKWARD, _keep, _gradients)
FAKE_OPS = (_FORWARD, _BACKWARD)
