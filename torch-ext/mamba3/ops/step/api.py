"""The step's public entry, and its operator."""

from collections.abc import Sequence

from torch import Tensor

from ..._runtime.backends import check_backend, use_cuda
from ..._runtime.op import operator
from ..delayed import api as delayed
from ..delayed.api import DelayedPool, Place
from ..pools.checks import check_slots, null_number
from ..scan.args import STATE_FIELDS, ScanArgs
from ..scan.checks import record
from ..scan.state import State
from . import cuda, portable
from .args import StepArgs, checked, with_token_axis

__all__ = ["step", "step_scan"]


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
    state: State | DelayedPool,
    z: Tensor | None = None,
    mimo_z: Tensor | None = None,
    D: Tensor | None = None,
    *,
    rotary: str = "half",
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-5,
    state_indices: Tensor | None = None,
    null_index: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """One token of `forward`, which updates `state` in place. It is not differentiable.

    The arguments are those of `forward`. They have no S axis: `q` and `k` are (B, R, G, N), `v` and `z` (B, H, P),
    `angles` (B, H, Na), and `adt`, `dt` and `trap` (B, H). `state` has B rows, and its `ssm` may be bfloat16. With
    `state_indices` (B,), int32 or int64, it is a pool of any size in which each sequence has its own slot. A negative
    index or `null_index` is padding: no slot changes, and that sequence's y is zero. A `DelayedPool` in its place is
    faster. Returns y (B, H, P) in v's dtype.

    On a `State` the CUDA kernel computes in float32, and rounds the new key to the dtype of the state's k. It needs the
    state's rows to be contiguous, and aligned to 16 bytes in ssm and to 4 in k and v. On a `DelayedPool` a step is a
    `draft` of one token.

    >>> state = mamba3.State.zeros(2, H=4, P=8, N=16, R=1, Na=8, dtype=torch.float32)
    >>> qk, v, bias, dt = torch.randn(2, 1, 1, 16), torch.randn(2, 4, 8), torch.ones(4, 1, 16), torch.rand(2, 4)
    >>> y = mamba3.step(qk, qk, v, bias, bias, None, None, torch.randn(2, 4, 8), -dt, dt, dt, state)
    >>> y.shape, torch.equal(state.v, v)
    (torch.Size([2, 4, 8]), True)
    """
    check_backend(backend)
    tensors = (q, k, v, q_bias, k_bias, mimo_v, mimo_o, angles, adt, dt, trap, z, mimo_z, D, norm_weight)
    if isinstance(state, DelayedPool):
        args = record(with_token_axis(tensors), None, None, rotary, norm_eps, None)
        place = Place(state.pages, state.marks, state_indices, null_number(null_index))
        return delayed.step_scan(args, place, state.layout, backend)[:, 0]
    return run(checked(tensors, state, state_indices, rotary, norm_eps, null_number(null_index)), backend)


def step_scan(a: ScanArgs, backend: str, state: Sequence[Tensor], state_indices: Tensor | None) -> Tensor:
    """A scan with S = 1 and a gate, as a step on `state`. Returns y, (B, H, P)."""
    assert a.z is not None
    vectors = a.q[:, 0], a.k[:, 0], a.v[:, 0], a.q_bias, a.k_bias, a.mimo_v, a.mimo_o, a.angles[:, 0]
    tensors = *vectors, a.adt[..., 0], a.dt[..., 0], a.trap[..., 0], a.z[:, 0], a.mimo_z, a.D, a.norm_weight
    args = checked(tensors, state, state_indices, "interleaved" if a.interleaved else "half", a.norm_eps)
    return run(args, backend)


@operator("step", fake=lambda args, backend: args.v.new_empty(args.v.shape), mutates=STATE_FIELDS)
def run(args: StepArgs, backend: str) -> Tensor:
    v, indices = args.v, args.state_indices
    if v.numel() == 0:
        return v.new_empty(v.shape)
    if indices is not None and indices.is_cpu:
        check_slots(indices, args.state_ssm.shape[0], distinct=True, null_index=args.null_index)
    return cuda.step(args) if use_cuda(backend, v, cuda.refusal, args) else portable.step(args)
