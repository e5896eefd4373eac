"""The stage functions. The S tokens lie in c chunks of L; H heads of P channels share G groups of N.

Results said to be float32 are float64 if an argument is. Only `chunk_state`, `state_passing` and `chunk_scan` record
a gradient.
"""

import torch
from torch import Tensor

from ..._runtime.checks import INTEGERS, Shapes, Sizes, Spec, optional
from ..._runtime.op import is_plain
from ..._runtime.precision import FLOATS
from ..mamba2_scan import POSITIVE, READOUT, SEQ_IDX, TOKENS, check_groups
from ..mamba2_steps import NO_LIMIT, check_limit
from ..scan.checks import chunk_hint, count_packed
from . import operators
from .args import ChunkScan, Cumsum, Passing, Tokens

_CHUNKS = {**TOKENS, "dt": "batch, H, c, L", "dA_cumsum": "batch, H, c, L"}
_CUMSUM = Shapes({"dt": "batch, S, H", "A": "H", "dt_bias": optional("H")})
_CHUNK_STATE = Shapes({**_CHUNKS, **SEQ_IDX, "states": optional("batch, c, H, P, N")}, positive=POSITIVE)
_CHUNK_SCAN = Shapes({**_CHUNKS, "prev_states": "batch, c, H, P, N", **READOUT}, positive=POSITIVE)
_PASSING = Shapes(
    {
        "states": "batch, c, H, dim",
        "dA_chunk_cumsum": "batch, H, c",
        "initial_states": optional("batch, H, dim"),
        **SEQ_IDX,
    }
)
_VARLEN = Shapes(
    {name: axes.removeprefix("batch, ") for name, axes in _CHUNKS.items()}
    | {"cu_seqlens": Spec("n + 1", INTEGERS), "chunk_states": "c, H, P, N"},
    positive=POSITIVE,
)


def _chunk_cumsum_fwd(
    dt: Tensor,
    A: Tensor,
    chunk_size: int,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = NO_LIMIT,
) -> tuple[Tensor, Tensor]:
    """The running sum of dt · A within each chunk of `chunk_size` = L tokens, and dt: both (batch, H, c, L) float32.

    `dt` (batch, S, H) gets `dt_bias` (H,), then softplus if `dt_softplus`, then the clamp `dt_limit`, and is 0 past S.
    `A` (H,) is at most 0. A step that is not finite stays in dt but adds nothing to the sum, which packed sequences
    share.
    """
    _CUMSUM.check(dt, A, dt_bias)
    chunk_hint(chunk_size)
    return operators.chunk_cumsum(Cumsum(dt, A, dt_bias, chunk_size, bool(dt_softplus), *check_limit(dt_limit)))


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
    _check_chunks(_CHUNK_STATE.check(x, B, dt, dA_cumsum, seq_idx, states))
    tokens = Tokens(B, x, dt, dA_cumsum)
    with torch.set_grad_enabled(False):  # cheaper on the host than no_grad
        if states is None:
            return operators.chunk_state(tokens, seq_idx, None if states_in_fp32 else B.dtype)
        if not (is_plain((states, *tokens, seq_idx)) and states.is_contiguous()):
            return states.copy_(operators.chunk_state(tokens, seq_idx, states.dtype))
        operators.chunk_state.fill(tokens, seq_idx, states.dtype, states)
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
    sizes, L = _PASSING.check(states, dA_chunk_cumsum, initial_states, seq_idx), 0
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"out_dtype must be bfloat16, float16, float32 or float64, got {out_dtype}")
    if seq_idx is not None:
        if chunk_size is None:
            raise ValueError("seq_idx needs chunk_size, got None")
        L, c, S = chunk_hint(chunk_size), sizes["c"], sizes["S"]
        if c * L < S or (S == 0 and c != 0):
            raise ValueError(
                f"seq_idx must have {sizes['batch']} rows with the tokens of {c} chunks of chunk_size = {L}, "
                f"got shape {tuple(seq_idx.shape)}"
            )
    passing = Passing(states, dA_chunk_cumsum, initial_states, seq_idx, L, out_dtype or states.dtype)
    with torch.set_grad_enabled(False):
        return operators.state_passing(passing)


def chunk_state_varlen(
    B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor, cu_seqlens: Tensor, chunk_states: Tensor
) -> Tensor:
    """The final state of each of n packed sequences: (n, H, P, N) in chunk_states' dtype, and 0 for an empty one.

    Nothing has a batch axis: `B` is (S, G, N), `x` (S, H, P), `dt` and `dA_cumsum` (H, c, L), and `cu_seqlens` (n +
    1,). `chunk_states` (c, H, P, N) are the states that enter the chunks.

    Tokens past the last offset reach no state. Bad offsets raise on the CPU. On a GPU they give meaningless states, but
    no access out of bounds. A NaN or an infinity in one sequence's x or B leaves the bits of the other states as they
    were, and one in its dt changes them by rounding only.
    """
    sizes = _check_chunks(_VARLEN.check(x, B, dt, dA_cumsum, cu_seqlens, chunk_states))
    count_packed(cu_seqlens, 1, sizes["S"], x.device, "x")
    return operators.chunk_state_varlen(Tokens(B, x, dt, dA_cumsum), cu_seqlens, chunk_states)


def chunk_state(B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor, states_in_fp32: bool = True) -> Tensor:
    """What each chunk adds to the state: (batch, c, H, P, N), in float32 if `states_in_fp32` and else in B's dtype.

    `B` is (batch, S, G, N) and `x` (batch, S, H, P). `dt` and `dA_cumsum` are (batch, H, c, L), from
    `_chunk_cumsum_fwd`.
    """
    _check_chunks(_CHUNK_STATE.check(x, B, dt, dA_cumsum, None, None))
    return operators.chunk_state(Tokens(B, x, dt, dA_cumsum), None, None if states_in_fp32 else B.dtype)


def state_passing(
    states: Tensor, dA_chunk_cumsum: Tensor, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The state that enters each chunk, like `states`, and the final one, (batch, H, dim) float32.

    `states` (batch, c, H, dim) is what each chunk adds, `dA_chunk_cumsum` (batch, H, c) is dA_cumsum[..., -1], and
    `initial_states` is (batch, H, dim).
    """
    _PASSING.check(states, dA_chunk_cumsum, initial_states, None)
    return operators.state_passing(Passing(states, dA_chunk_cumsum, initial_states, None, 0, states.dtype))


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

    While it runs it holds the scores C Bᵀ: L values for each token and group, in bfloat16 for such inputs and otherwise
    in float32. Backward holds as much again for every 16 heads of a group, and with z computes y again.
    """
    _check_chunks(_CHUNK_SCAN.check(x, B, dt, dA_cumsum, prev_states, C, D, z))
    return operators.chunk_scan(ChunkScan(B, C, x, dt, dA_cumsum, prev_states, D, z))


def _check_chunks(sizes: Sizes) -> Sizes:
    S, c, L = sizes["S"], sizes["c"], sizes["L"]
    if L == 0 or c * L < S:
        raise ValueError(f"dt must have chunks that hold the {S} tokens of x, got {c} chunks of {L}")
    return check_groups(sizes)
