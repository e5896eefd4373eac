"""The layer's forward and backward passes, below autograd.

Backward computes the convolution and the norm again rather than keep them, and each stage writes its gradient straight
into its columns of the projection's.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._runtime.op import Gradients, empty_gradients, operator
from .. import gated_norm, mamba2_scan, mamba2_steps
from ..conv import api as conv
from ..conv.args import Conv, empty_result
from ..gated_norm import Norm
from ..mamba2_steps import Steps
from ..scan import backends, cuda
from ..scan.args import ScanArgs
from ..scan.state import State
from .args import Columns, Mixer

# The result, the final states if asked for, and with `save` the scan's output and its checkpoints as needed.
Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


def _fake_forward(m: Mixer, save: bool) -> Results:
    x, weight, (batch, S, _) = m.zxbcdt, m.out_weight, m.zxbcdt.shape
    out = x.new_empty(batch, S, m.M + m.width) if weight is None else weight.new_empty(batch, S, weight.shape[0])
    wide = torch.promote_types(x.dtype, torch.float32)
    final = x.new_empty(batch, m.H, m.P, m.N, dtype=wide) if m.return_final else None
    given = Columns.of(m, x)
    args = _scan_args(m, given, given.xBC)
    saved = cuda.empty_checkpoints(args) if save and backends.uses_cuda(args, m.backend) else None
    return out, final, x.new_empty(batch, S, m.width) if save and m.keeps_y else None, saved


@operator(
    "split_scan_forward",
    fake=_fake_forward,
    results=["out", "final", "y", "saved"],
    user="mamba_split_conv1d_scan_combined",
)
def forward(m: Mixer, save: bool) -> Results:
    given = Columns.of(m, m.zxbcdt)
    y, state, saved = backends.forward(_scan_args(m, given, _convolved(m, given)), m.backend, m.return_final, save)
    y = y.flatten(2)
    if m.norm_weight is None:
        out = _beside_mlp(m, given, y)
    else:
        out = _empty_beside_mlp(m, given)
        gated_norm.fill_forward(_norm(m, given, y, m.norm_weight), m.backend, _rows(out)[:, m.M :])
    if m.out_weight is not None:
        out = functional.linear(out.to(m.out_weight.dtype), m.out_weight, m.out_bias)
    final = None if state is None else state.ssm[..., : m.N].contiguous()
    # Autograd forbids changing an operator's result in place if that is a view.
    return out.detach(), final, y if save and m.keeps_y else None, saved


def _fake_backward(m: Mixer, y: Any, saved: Any, dout: Any, dfinal: Any, needs_out_weight: bool) -> Gradients:
    learners = m._replace(seq_idx=None, out_weight=m.out_weight if needs_out_weight else None)
    return empty_gradients(**{name: x for name, x in learners._asdict().items() if isinstance(x, Tensor)})


@operator("split_scan_backward", fake=_fake_backward, backward_of=forward)
def _backward(
    m: Mixer, y: Tensor | None, saved: Tensor | None, dout: Tensor, dfinal: Tensor | None, needs_out_weight: bool
) -> Gradients:
    """A frozen output projection gets no gradient, which would be a whole matrix product in vain."""
    dzxbcdt = m.zxbcdt.new_empty(m.zxbcdt.shape)
    given, d = Columns.of(m, m.zxbcdt), Columns.of(m, dzxbcdt)
    grads: Gradients = {"zxbcdt": dzxbcdt}
    with torch.autocast(dout.device.type, enabled=False):  # the products keep forward's dtype
        dy = _after_scan(m, given, y, _rows(dout), needs_out_weight, d, grads)
    dx, dBC = _through_scan(m, given, saved, dy, dfinal, d, grads)
    del dy
    _through_conv(m, given, dx, dBC, d, grads)
    return {name: x.to(getattr(m, name).dtype).contiguous() for name, x in grads.items() if x is not None}


def _scan_args(m: Mixer, given: Columns, xBC: Tensor) -> ScanArgs:
    x, B, C = xBC.split([m.width, m.G * m.N, m.G * m.N], dim=-1)
    x, B, C = x.unflatten(2, (m.H, m.P)), B.unflatten(2, (m.G, m.N)), C.unflatten(2, (m.G, m.N))
    z = given.z.unflatten(2, (m.H, m.P)) if m.norm_weight is None else None
    return mamba2_scan.scan_args(
        x, _steps(m, given), B, C, m.D, z=z, state_ssm=m.initial, seq_idx=m.seq_idx, chunk_size=m.chunk_size
    )


def _steps(m: Mixer, given: Columns) -> Steps:
    return Steps(given.dt, m.A, m.dt_bias, True, m.dt_min, m.dt_max, m.zxbcdt.dtype, m.backend)


def _after_scan(
    m: Mixer, given: Columns, y: Tensor | None, dout: Tensor, needs_out_weight: bool, d: Columns, grads: Gradients
) -> Tensor:
    """The gradient of the scan's output, by rows."""
    dmixed = dout if m.out_weight is None else (dout @ m.out_weight).to(m.zxbcdt.dtype)
    if m.M:
        wide = torch.promote_types(dmixed.dtype, torch.float32)
        dmlp, gate, value = (x.to(wide) for x in (dmixed[:, : m.M], _rows(given.mlp_gate), _rows(given.mlp_value)))
        _rows(d.mlp_gate).copy_(torch.ops.aten.silu_backward(dmlp * value, gate))
        _rows(d.mlp_value).copy_(dmlp * functional.silu(gate))
    dy = dmixed[:, m.M :]
    if y is None:
        return dy
    if m.norm_weight is None:
        mixed = _rows(_beside_mlp(m, given, y)) if needs_out_weight else None
    else:
        mixed = _rows(_empty_beside_mlp(m, given)) if needs_out_weight else None
        n, normed = _norm(m, given, y, m.norm_weight), None if mixed is None else mixed[:, m.M :]
        dnormed, dy = dy, n.x.new_empty(n.x.shape)
        grads |= empty_gradients(norm_weight=m.norm_weight)
        gated_norm.fill_backward(n, m.backend, dnormed, dy, _rows(d.z), grads["norm_weight"], None, out=normed)
    if mixed is not None:
        grads["out_weight"] = dout.T @ mixed.to(dout.dtype)
    if m.out_bias is not None:
        grads["out_bias"] = dout.sum(0)
    return dy


def _through_scan(
    m: Mixer, given: Columns, saved: Tensor | None, dy: Tensor, dfinal: Tensor | None, d: Columns, grads: Gradients
) -> tuple[Tensor, Tensor]:
    """The gradients of the convolution's x, and of its B and C."""
    args = _scan_args(m, given, _convolved(m, given))
    if dfinal is not None and m.N % 2 != 0:
        dfinal = functional.pad(dfinal, (0, 1))
    dstate = None if dfinal is None else State._make((None, dfinal, None, None))
    results = backends.backward(args, m.backend, saved, dy.reshape(args.v.shape), dstate)
    scan = {name: grad for name, grad in results.items() if grad is not None}
    if "z" in scan:
        d.z.copy_(scan["z"].flatten(2))
    if "state_ssm" in scan:
        grads["initial"] = scan["state_ssm"][..., : m.N]
    grads["D"] = scan["D"] if m.D.dim() == 2 else scan["D"].sum(1)
    grads |= empty_gradients(A=m.A, dt_bias=m.dt_bias)
    mamba2_steps.backward.fill(_steps(m, given), scan["dt"], scan["adt"], d.dt, grads["A"], grads["dt_bias"])
    return scan["v"].flatten(2), torch.cat([scan[name][..., : m.N].flatten(2) for name in ("k", "q")], dim=2)


def _through_conv(m: Mixer, given: Columns, dx: Tensor, dBC: Tensor, d: Columns, grads: Gradients) -> None:
    """Channels are independent, so x's take a call of their own, which spares a copy of their gradient."""
    grads |= empty_gradients(conv_weight=m.conv_weight, conv_bias=m.conv_bias)
    for channels, dout in ((slice(m.width), dx), (slice(m.width, None), dBC)):
        dweight, dbias = (None if x is None else x[channels] for x in (grads["conv_weight"], grads["conv_bias"]))
        conv.fill_backward(_conv(m, given, channels), m.backend, dout.mT, d.xBC[..., channels].mT, dweight, dbias, None)


def _conv(m: Mixer, given: Columns, channels: slice) -> Conv:
    bias = None if m.conv_bias is None else m.conv_bias[channels]
    return Conv(given.xBC[..., channels].mT, m.conv_weight[channels], bias, None, m.seq_idx, m.silu, True)


def _convolved(m: Mixer, given: Columns) -> Tensor:
    c = Conv(given.xBC.mT, m.conv_weight, m.conv_bias, None, m.seq_idx, m.silu, True)
    conv.fill_forward(c, m.backend, out := empty_result(c.x, c.channel_last))
    return out.mT


def _norm(m: Mixer, given: Columns, y: Tensor, weight: Tensor) -> Norm:
    return Norm(_rows(y), _rows(given.z), weight, None, m.eps, m.width // m.G, m.norm_before_gate)


def _empty_beside_mlp(m: Mixer, given: Columns) -> Tensor:
    """The output projection's input, with only the MLP's columns filled."""
    mixed = m.zxbcdt.new_empty(*m.zxbcdt.shape[:2], m.M + m.width)
    if m.M:
        gate = given.mlp_gate.to(torch.promote_types(mixed.dtype, torch.float32))
        mixed[..., : m.M] = functional.silu(gate) * given.mlp_value
    return mixed


def _beside_mlp(m: Mixer, given: Columns, y: Tensor) -> Tensor:
    if not m.M:
        return y
    mixed = _empty_beside_mlp(m, given)
    mixed[..., m.M :] = y
    return mixed


def _rows(x: Tensor) -> Tensor:
    """A view, if x is some columns of a contiguous tensor."""
    return x.flatten(0, 1)
