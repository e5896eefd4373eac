"""The step's public entry, and the opaque operator through which tracers see it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._ops import ops
from ..._runtime import opaque
from ..._runtime.dispatch import is_plain
from ..pools.checks import check_slots
from ..scan.args import ScanArgs
from ..scan.backends import accepts
from ..scan.checks import check_backend
from ..scan.state import State
from . import cuda, portable
from .args import StepArgs, checked
from .cuda import empty_backlog

__all__ = ["empty_backlog", "step", "step_scan"]

_TENSORS = StepArgs._fields.index("interleaved")
_SCHEMA = (
    "(Tensor q, Tensor k, Tensor v, Tensor q_bias, Tensor k_bias, Tensor? mimo_v, Tensor? mimo_o, Tensor angles, "
    "Tensor adt, Tensor dt, Tensor trap, Tensor? z, Tensor? mimo_z, Tensor? D, Tensor? norm_weight, "
    "Tensor(a!) state_angle, Tensor(b!) state_ssm, Tensor(c!) state_k, Tensor(d!) state_v, Tensor? state_indices, "
    "Tensor(e!)? backlog, bool interleaved, float norm_eps, str backend) -> Tensor"
)


def step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_bias: Tensor,
    k_bias: Tensor,
    mimo_v: Tensor | None,
    mimo_o: Tensor | None,
    angles: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    state: State,
    z: Tensor | None = None,
    mimo_z: Tensor | None = None,
    D: Tensor | None = None,
    *,
    rotary: str = "half",
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-5,
    state_indices: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """One token of `forward`, which updates `state` in place. It is not differentiable.

    The arguments are `forward`'s without their S axis: `q` and `k` are (B, R, G, N), `v` and `z` (B, H, P), `angles`
    (B, H, Na), and `adt`, `dt` and `trap` (B, H).

    Args:
        state: B rows, or with `state_indices` a pool of any size. Its `ssm` may be bfloat16.
        state_indices: (B,) int32 or int64, each sequence's own slot. A negative one is padding: no slot changes,
            and that sequence's y is zero.

    Returns:
        y, (B, H, P) in `v`'s dtype.
    """
    check_backend(backend)
    tensors = (q, k, v, q_bias, k_bias, mimo_v, mimo_o, angles, adt, dt, trap, z, mimo_z, D, norm_weight)
    return run(checked(tensors, state, state_indices, rotary, norm_eps), backend)


def step_scan(
    a: ScanArgs, backend: str, state: Sequence[Tensor], state_indices: Tensor | None, backlog: Tensor | None = None
) -> Tensor:
    """A scan with S = 1 and a gate, as a step on `state`. Returns y, (B, H, P). `backlog` is `empty_backlog`'s."""
    assert a.z is not None
    vectors = a.q[:, 0], a.k[:, 0], a.v[:, 0], a.q_bias, a.k_bias, a.mimo_v, a.mimo_o, a.angles[:, 0]
    tensors = *vectors, a.adt[..., 0], a.dt[..., 0], a.trap[..., 0], a.z[:, 0], a.mimo_z, a.D, a.norm_weight
    args = checked(tensors, state, state_indices, "interleaved" if a.interleaved else "half", a.norm_eps)
    return run(args if backlog is None else args._replace(backlog=backlog), backend)


def run(args: StepArgs, backend: str) -> Tensor:
    with torch.no_grad():
        return _run(args, backend) if is_plain(args[:_TENSORS]) else ops.step.default(*args, backend)


def _run(args: StepArgs, backend: str) -> Tensor:
    v, indices = args.v, args.state_indices
    if v.numel() == 0:
        return v.new_empty(v.shape)
    if indices is not None and indices.is_cpu:
        check_slots(indices, args.state_ssm.shape[0], distinct=True)
    warn = v.is_cuda and v.dtype is not torch.float64
    if backend != "portable" and accepts(cuda.refusal(args), backend, warn):
        return cuda.step(args)
    return portable.step(args)


def _fake(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
    return v.new_empty(v.shape)


STEP_OP = opaque.define("step", _SCHEMA, lambda *inputs: _run(StepArgs._make(inputs[:-1]), inputs[-1]), _fake)
