"""The Mamba-3 recurrence, token by token: the definition that both backends are tested against."""

import math
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from ..._runtime.precision import wide_dtype
from ..delayed.pool import DelayedPool
from ..pools import prefill
from ..pools.checks import null_number
from .args import ScanArgs, state_layout
from .checks import check_offsets, check_tensors, record
from .state import State

__all__ = ["forward"]


def forward(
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
    z: Tensor | None = None,
    mimo_z: Tensor | None = None,
    D: Tensor | None = None,
    chunk_size: int | None = None,
    *,
    rotary: str = "half",
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-5,
    cu_seqlens: Tensor | None = None,
    initial_state: State | DelayedPool | None = None,
    return_state: bool = False,
    out_state: State | DelayedPool | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    null_index: int | None = None,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, State]:
    """`mamba3.forward` as a loop over tokens, in float32 (float64 with a float64 `v`).

    The arguments are those of `forward`. So are the results, but `chunk_size` and `batch_invariant` have no effect.
    It has derivatives of any order. It is slow, keeps a state a token for backward, and reads `cu_seqlens` on the host.
    """
    tensors = (q, k, v, q_bias, k_bias, mimo_v, mimo_o, angles, adt, dt, trap, z, mimo_z, D, norm_weight)
    args = record(tensors, None, cu_seqlens, rotary, norm_eps, chunk_size)
    pools = prefill.Pools(initial_state, out_state, state_indices, has_initial_state, null_number(null_index))
    prefill.refuse_gradients(args, pools)
    args, pools = prefill.load(args, pools)
    y, state = _scan(args, return_state or out_state is not None)
    y = prefill.store(pools, y, state, cu_seqlens)
    return (y, state) if return_state and state is not None else y


def _scan(args: ScanArgs, return_state: bool) -> tuple[Tensor, State | None]:
    check_tensors(args)
    q, k, v, z, cu_seqlens = args.q, args.k, args.v, args.z, args.cu_seqlens
    layout = state_layout(args)
    wide = wide_dtype(v)
    start = args.initial or [v.new_zeros(shape) for shape, _ in layout]
    state = State(*(x.to(wide) for x in start))
    args = args._replace(q=q.to(v.dtype), k=k.to(v.dtype), z=None if z is None else z.to(v.dtype))
    args = ScanArgs._make(x.to(wide) if isinstance(x, Tensor) and x.is_floating_point() else x for x in args)

    if cu_seqlens is None:
        ys, state = _sequence(args, range(v.shape[1]), state)
    else:
        check_offsets(cu_seqlens.cpu(), v.shape[1])
        ys, ends = [], [State(*(x[:0] for x in state))]
        for i, (first, stop) in enumerate(pairwise(cu_seqlens.tolist())):
            outputs, end = _sequence(args, range(first, stop), State(*(x[i : i + 1] for x in state)))
            ys += outputs
            ends.append(end)
        state = State(*(torch.cat(field) for field in zip(*ends, strict=True)))

    y = torch.stack(ys, dim=1).to(v.dtype) if ys else v[:, :0]
    y = pad(y, (0, 0, 0, 0, 0, v.shape[1] - len(ys))).contiguous()  # the tokens past the last offset
    if not return_state:
        return y, None
    return y, State(*(x.to(dtype, copy=True).contiguous() for x, (_, dtype) in zip(state, layout, strict=True)))


def _sequence(a: ScanArgs, tokens: range, state: State) -> tuple[list[Tensor], State]:
    """The recurrence. Products are elementwise, which neither autocast nor TF32 rounds."""
    H, R, _ = a.q_bias.shape
    heads_per_group = H // a.q.shape[3]
    ones = a.v.new_ones(H, R, a.v.shape[3])
    mimo_v, mimo_o, mimo_z = (ones if x is None else x for x in (a.mimo_v, a.mimo_o, a.mimo_z))

    def by_head(x: Tensor) -> Tensor:  # (B, R, G, N) -> (B, H, R, N)
        return x.transpose(1, 2).repeat_interleave(heads_per_group, dim=1)

    def outer(X: Tensor, K: Tensor) -> Tensor:  # Xᵀ K: (B, H, R, P), (B, H, R, N) -> (B, H, P, N)
        return (X[..., :, None] * K[..., None, :]).sum(2)

    theta, S, K, v = state.angle, state.ssm, state.k.transpose(1, 2), state.v
    U = outer(v[:, :, None] * mimo_v, K)
    ys = []
    for t in tokens:
        adt, dt, trap = (x[:, :, t, None, None] for x in (a.adt, a.dt, a.trap))
        lam = torch.sigmoid(trap)
        theta = (theta + math.pi * torch.tanh(a.angles[:, t]) * dt[..., 0]) % math.tau
        Q = _rotate(by_head(a.q[:, t]) + a.q_bias, theta, a.interleaved)
        K = _rotate(by_head(a.k[:, t]) + a.k_bias, theta, a.interleaved)
        v = a.v[:, t]
        X = v[:, :, None] * mimo_v
        U_before, U = U, outer(X, K)
        S = torch.exp(adt) * (S + (1 - lam) * dt * U_before) + lam * dt * U
        Y = (Q[..., None, :] * S[:, :, None]).sum(-1)
        if a.D is not None:
            Y = Y + a.D[:, None, None] * X
        if a.norm_weight is not None:
            Y = Y / torch.sqrt((Y * Y).mean(-1, keepdim=True) + a.norm_eps) * a.norm_weight[:, None]
        if a.z is not None:
            Y = Y * silu(a.z[:, t, :, None] * mimo_z)
        ys.append((Y * mimo_o).sum(2))
    return ys, State(theta, S, K.transpose(1, 2), v)


def _rotate(x: Tensor, theta: Tensor, interleaved: bool) -> Tensor:
    """Turn pair i of x (B, H, R, N) by theta (B, H, Na) for i < Na."""
    N, Na = x.shape[-1], theta.shape[-1]
    first = slice(0, 2 * Na, 2) if interleaved else slice(0, Na)
    second = slice(1, 2 * Na, 2) if interleaved else slice(N // 2, N // 2 + Na)
    cos, sin = torch.cos(theta)[:, :, None], torch.sin(theta)[:, :, None]
    a, b = x[..., first], x[..., second]
    turned = x.clone()
    turned[..., first] = a * cos - b * sin
    turned[..., second] = a * sin + b * cos
    return turned
