"""The stage functions. The S tokens lie in c chunks of L; H heads of P channels share G groups of N.

Results said to be float32 are float64 if an argument is. Only `chunk_state`, `state_passing` and `chunk_scan` record
a gradient.
"""

import math

import torch
from torch import Tensor

from ..._runtime.dispatch import is_plain
from . import checks, operators


def _chunk_cumsum_fwd(
    dt: Tensor,
    A: Tensor,
    chunk_size: int,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
) -> tuple[Tensor, Tensor]:
    """The running sum of dt · A within each chunk of `chunk_size` = L tokens, and dt: both (batch, H, c, L) float32.

    `dt` (batch, S, H) gets `dt_bias` (H,), then softplus if `dt_softplus`, then the clamp `dt_limit`, and is 0 past S.
    `A` (H,) is at most 0. A step that is not finite stays in dt but adds nothing to the sum, which packed sequences
    share.
    """
    checks.cumsum(dt, A, chunk_size, dt_bias, dt_limit)
    low, high = dt_limit
    with torch.no_grad():
        return operators.CUMSUM(dt, A, dt_bias, chunk_size, bool(dt_softplus), float(low), float(high))


def _chunk_state_fwd(
    B: Tensor,
    x: Tensor,
    dt: Tensor,
    dA_cumsum: Tensor,
    seq_idx: Tensor | None = None,
    states: Tensor | None = None,
    states_in_fp32: bool = True,
) -> Tensor:
    """`chunk_state` of `B`, `x`, `dt`, `dA_cumsum` and `states_in_fp32`, written into `states` if that is given.

    With `seq_idx` (batch, S) only the sequence of a chunk's last token contributes, and none if its index is negative.
    """
    checks.chunk_state(B, x, dt, dA_cumsum, seq_idx, states)
    inputs = (B, x, dt, dA_cumsum, seq_idx)
    with torch.no_grad():
        if states is None:
            return operators.CHUNK_STATE(*inputs, None if states_in_fp32 else B.dtype)
        if not (is_plain((states, *inputs)) and states.is_contiguous()):
            return states.copy_(operators.CHUNK_STATE(*inputs, states.dtype))
        operators.CHUNK_STATE.fill((*inputs, states.dtype), (states,))
        torch.autograd.graph.increment_version(states)
        return states


def _state_passing_fwd(
    states: Tensor,
    dA_chunk_cumsum: Tensor,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    chunk_size: int | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`state_passing` of `states` and `dA_chunk_cumsum`, with the entering states in `out_dtype` if that is given.

    With `seq_idx` (batch, S), which needs `chunk_size`, the carry is dropped where a chunk ends in another sequence
    than the chunk before. `initial_states` belongs to the sequence of each row's first token.
    """
    checks.state_passing(states, dA_chunk_cumsum, initial_states, seq_idx, chunk_size, out_dtype)
    L, dtype = 0 if seq_idx is None else chunk_size, states.dtype if out_dtype is None else out_dtype
    with torch.no_grad():
        return operators.STATE_PASSING(states, dA_chunk_cumsum, initial_states, seq_idx, L, dtype)


def chunk_state_varlen(
    B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor, cu_seqlens: Tensor, chunk_states: Tensor
) -> Tensor:
    """The final state of each of n packed sequences: (n, H, P, N) in chunk_states' dtype, and 0 for an empty one.

    Nothing has a batch axis: `B` is (S, G, N), `x` (S, H, P), `dt` and `dA_cumsum` (H, c, L), and `cu_seqlens` (n +
    1,). `chunk_states` (c, H, P, N) are the states that enter the chunks.
    """
    checks.varlen(B, x, dt, dA_cumsum, cu_seqlens, chunk_states)
    with torch.no_grad():
        return operators.VARLEN(B, x, dt, dA_cumsum, cu_seqlens, chunk_states)


def chunk_state(B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor, states_in_fp32: bool = True) -> Tensor:
    """What each chunk adds to the state: (batch, c, H, P, N), in float32 if `states_in_fp32` and else in B's dtype.

    `B` is (batch, S, G, N) and `x` (batch, S, H, P). `dt` and `dA_cumsum` are (batch, H, c, L), from
    `_chunk_cumsum_fwd`.
    """
    checks.chunk_state(B, x, dt, dA_cumsum, None, None)
    return operators.CHUNK_STATE(B, x, dt, dA_cumsum, None, None if states_in_fp32 else B.dtype)


def state_passing(
    states: Tensor, dA_chunk_cumsum: Tensor, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The state that enters each chunk, like `states`, and the final one, (batch, H, dim) float32.

    `states` (batch, c, H, dim) is what each chunk adds, `dA_chunk_cumsum` (batch, H, c) is dA_cumsum[..., -1], and
    `initial_states` is (batch, H, dim).
    """
    checks.state_passing(states, dA_chunk_cumsum, initial_states, None, None, None)
    return operators.STATE_PASSING(states, dA_chunk_cumsum, initial_states, None, 0, states.dtype)


def chunk_scan(
    B: Tensor,
    C: Tensor,
    x: Tensor,
    dt: Tensor,
    dA_cumsum: Tensor,
    prev_states: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
) -> Tensor:
    """y, of x's shape and dtype, from `prev_states` (batch, c, H, P, N), which enter the chunks.

    `B` and `C` are (batch, S, G, N), `x` and `z` (batch, S, H, P), `dt` and `dA_cumsum` (batch, H, c, L), and `D` is
    (H,) or (H, P).
    """
    checks.chunk_scan(B, C, x, dt, dA_cumsum, prev_states, D, z)
    return operators.CHUNK_SCAN(B, C, x, dt, dA_cumsum, prev_states, D, z)
