"""The layer's forward and backward passes, below autograd.

Backward computes the convolution and the norm again rather than keep them, and each stage writes its gradient straight
into its columns of the projection's.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .. import mamba2_scan as combined
from ..conv import operators as conv
from ..conv.args import Conv
from ..gated_norm import operators as norm
from ..gated_norm.args import Norm
from ..scan import backends
from ..scan.args import ScanArgs
from .args import DIFFERENTIABLE, Columns, Mixer

Gradients = dict[str, Tensor | None]  # by the name of a field


def forward(m: Mixer, save: bool) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The result, the final states if asked for, and with `save` the scan's output and its checkpoints as needed."""
    given = Columns.of(m, m.zxbcdt)
    y, state, saved = backends.forward(scan_args(m, _convolved(m, given)), m.backend, m.return_final, save)
    y = y.flatten(2)
    if m.norm_weight is None:
        out = _beside_mlp(m, given, y)
    else:
        out = _room_beside_mlp(m, given)
        norm.forward(_norm(m, given, y, m.norm_weight), m.backend, _rows(out)[:, m.M :])
    if m.out_weight is not None:
        out = functional.linear(out.to(m.out_weight.dtype), m.out_weight, m.out_bias)
    final = None if state is None else state.ssm[..., : m.N].contiguous()
    # Autograd forbids changing an operator's result in place if that is a view.
    return out.detach(), final, y if save and m.keeps_y else None, saved


def backward(
    m: Mixer, y: Tensor, saved: Tensor, dout: Tensor, dfinal: Tensor | None, out_weight_learns: bool
) -> list[Tensor | None]:
    """A gradient for each differentiable field, None for an absent one."""
    dzxbcdt = m.zxbcdt.new_empty(m.zxbcdt.shape)
    given, d = Columns.of(m, m.zxbcdt), Columns.of(m, dzxbcdt)
    grads: Gradients = {"zxbcdt": dzxbcdt}
    with torch.autocast(dout.device.type, enabled=False):  # the products keep forward's dtype
        dy = _after_scan(m, given, y, _rows(dout), out_weight_learns, d, grads)
    dx, dBC = _through_scan(m, given, saved, dy, dfinal, d, grads)
    del dy
    _through_conv(m, given, dx, dBC, d, grads)
    pairs = ((grads.get(name), getattr(m, name)) for name in Mixer._fields[:DIFFERENTIABLE])
    return [None if grad is None else grad.to(x.dtype).contiguous() for grad, x in pairs]


def scan_args(m: Mixer, xBC: Tensor) -> ScanArgs:
    given = Columns.of(m, m.zxbcdt)
    x, B, C = xBC.split([m.width, m.G * m.N, m.G * m.N], dim=-1)
    x, B, C = x.unflatten(2, (m.H, m.P)), B.unflatten(2, (m.G, m.N)), C.unflatten(2, (m.G, m.N))
    z = given.z.unflatten(2, (m.H, m.P)) if m.norm_weight is None else None
    dt = combined.step_sizes(given.dt, m.dt_bias, True, (m.dt_min, m.dt_max), x.dtype)
    return combined.scan_args(x, dt, m.A, B, C, m.D, z, m.initial)._replace(seq_idx=m.seq_idx, chunk_size=m.chunk_size)


def _after_scan(
    m: Mixer, given: Columns, y: Tensor, dout: Tensor, out_weight_learns: bool, d: Columns, grads: Gradients
) -> Tensor:
    """The gradient of the scan's output, by rows."""
    dmixed = dout if m.out_weight is None else (dout @ m.out_weight).to(m.zxbcdt.dtype)
    if m.M:
        wide = torch.promote_types(dmixed.dtype, torch.float32)
        dmlp, gate, value = (x.to(wide) for x in (dmixed[:, : m.M], _rows(given.mlp_gate), _rows(given.mlp_value)))
        _rows(d.mlp_gate).copy_(torch.ops.aten.silu_backward(dmlp * value, gate))
        _rows(d.mlp_value).copy_(dmlp * functional.silu(gate))
    dy: Tensor | None = dmixed[:, m.M :]
    if m.norm_weight is None:
        mixed = _rows(_beside_mlp(m, given, y)) if out_weight_learns else None
    else:
        mixed = _rows(_room_beside_mlp(m, given)) if out_weight_learns else None
        n, normed = _norm(m, given, y, m.norm_weight), None if mixed is None else mixed[:, m.M :]
        dy, _, grads["norm_weight"], _ = norm.backward(n, m.backend, dmixed[:, m.M :], _rows(d.z), normed)
    if mixed is not None:
        grads["out_weight"] = dout.T @ mixed.to(dout.dtype)
    if m.out_bias is not None:
        grads["out_bias"] = dout.sum(0)
    assert dy is not None
    return dy


def _through_scan(
    m: Mixer, given: Columns, saved: Tensor, dy: Tensor, dfinal: Tensor | None, d: Columns, grads: Gradients
) -> tuple[Tensor, Tensor]:
    """The gradients of the convolution's x, and of its B and C."""
    args = scan_args(m, _convolved(m, given))
    if dfinal is not None and m.N % 2 != 0:
        dfinal = functional.pad(dfinal, (0, 1))
    checkpoints = saved if saved.numel() else None
    results = backends.backward(args, m.backend, checkpoints, dy.reshape(args.v.shape), (None, dfinal, None, None))
    scan = {name: grad for name, grad in zip(ScanArgs._fields, results, strict=False) if grad is not None}
    if "z" in scan:
        d.z.copy_(scan["z"].flatten(2))
    if "state_ssm" in scan:
        grads["initial"] = scan["state_ssm"][..., : m.N]
    grads["D"] = scan["D"] if m.D.dim() == 2 else scan["D"].sum(1)

    dt, dadt = args.dt.mT, scan["adt"].mT
    biased = given.dt + m.dt_bias.to(dt.dtype)
    ddt = torch.addcmul(scan["dt"].mT, dadt, m.A.to(dt.dtype)) * torch.sigmoid(biased)
    if (m.dt_min, m.dt_max) != combined.NO_LIMIT:
        unclamped = functional.softplus(biased)
        ddt = torch.where((unclamped >= m.dt_min) & (unclamped <= m.dt_max), ddt, 0)
    d.dt.copy_(ddt)
    grads["A"], grads["dt_bias"] = (dadt * dt).sum((0, 1)), ddt.sum((0, 1))
    return scan["v"].flatten(2), torch.cat([scan[name][..., : m.N].flatten(2) for name in ("k", "q")], dim=2)


def _through_conv(m: Mixer, given: Columns, dx: Tensor, dBC: Tensor, d: Columns, grads: Gradients) -> None:
    """Channels are independent, so x's take a call of their own, which spares a copy of their gradient."""
    parts = [
        conv.backward(_conv(m, given, channels), m.backend, dout.mT, d.xBC[..., channels].mT)
        for channels, dout in ((slice(m.width), dx), (slice(m.width, None), dBC))
    ]
    for i, name in ((1, "conv_weight"), (2, "conv_bias")):
        pieces = [grad for part in parts if (grad := part[i]) is not None]
        grads[name] = torch.cat(pieces) if pieces else None


def _conv(m: Mixer, given: Columns, channels: slice) -> Conv:
    bias = None if m.conv_bias is None else m.conv_bias[channels]
    return Conv(given.xBC[..., channels].mT, m.conv_weight[channels], bias, None, m.seq_idx, m.silu, True)


def _convolved(m: Mixer, given: Columns) -> Tensor:
    return conv.forward(_conv(m, given, slice(None)), m.backend).mT


def _norm(m: Mixer, given: Columns, y: Tensor, weight: Tensor) -> Norm:
    return Norm(_rows(y), _rows(given.z), weight, None, m.eps, m.width // m.G, m.norm_before_gate)


def _room_beside_mlp(m: Mixer, given: Columns) -> Tensor:
    """The output projection's input, with only the MLP's columns filled."""
    mixed = m.zxbcdt.new_empty(*m.zxbcdt.shape[:2], m.M + m.width)
    if m.M:
        gate = given.mlp_gate.to(torch.promote_types(mixed.dtype, torch.float32))
        mixed[..., : m.M] = functional.silu(gate) * given.mlp_value
    return mixed


def _beside_mlp(m: Mixer, given: Columns, y: Tensor) -> Tensor:
    if not m.M:
        return y
    mixed = _room_beside_mlp(m, given)
    mixed[..., m.M :] = y
    return mixed


def _rows(x: Tensor) -> Tensor:
    """A view, if x is some columns of a contiguous tensor."""
    return x.flatten(0, 1)
