"""Weighted sums of x_t ⊗ B_t over the tokens of a chunk. A program makes one tile of one head's (P, N) state."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch
from ..args import Tokens
from .tiles import Tiling, decay, dot, load_scalars, load_tile, origin, tiling, tokens_in, unravel


def chunk_state(a: Tokens, seq_idx: Tensor | None, dtype: object, states: Tensor) -> None:
    seq_idx = None if seq_idx is None else seq_idx.contiguous()
    _launch(_chunk_states, a.B, a.x, a.dt, a.dA_cumsum, states, tiling(a.B, a.x), seq_idx)


def entering_gradient(C: Tensor, dy: Tensor, dA_cumsum: Tensor, dentering: Tensor, tiles: Tiling) -> None:
    """Σ_t exp(dA_cumsum_t) dy_t ⊗ C_t."""
    _launch(_chunk_states, C, dy, None, dA_cumsum, dentering, tiles, None)


def chunk_state_varlen(a: Tokens, cu_seqlens: Tensor, entering: Tensor, finals: Tensor) -> None:
    packing = (cu_seqlens.contiguous(), entering, entering.stride())
    _launch(_final_states, a.B[None], a.x[None], a.dt, a.dA_cumsum, finals, tiling(a.B, a.x), *packing)


def _launch(
    kernel: Any,
    B: Tensor,
    x: Tensor,
    dt: Tensor | None,
    dA_cumsum: Tensor,
    states: Tensor,
    tiles: Tiling,
    *packing: Any,
) -> None:
    (_, S, H, P), (G, N), (chunks, L) = x.shape, B.shape[2:], dA_cumsum.shape[-2:]
    block_n = 32 if N <= 32 else tiles.depth_for(N)
    programs = states.numel() // (P * N) * cdiv(P, tiles.width) * cdiv(N, block_n)
    inputs = (x, x.stride(), B, B.stride(), None if dt is None else dt.contiguous(), dA_cumsum.contiguous(), *packing)
    sizes = (S, chunks, H, H // G, L, P, N)
    launch(kernel, programs, *inputs, states, *sizes, tiles.precision, tiles.tokens, tiles.width, block_n, num_stages=2)


@triton.jit
def _locate(H: tl.tensor, P: tl.tensor, N: tl.tensor, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """This program's state among those of its head, the head, and its tile's rows and columns."""
    index, n_tile = unravel(tl.program_id(0), tl.cdiv(N, BLOCK_N))
    index, p_tile = unravel(index, tl.cdiv(P, BLOCK_P))
    index, h = unravel(index, H)
    return index, h, p_tile * BLOCK_P + tl.arange(0, BLOCK_P), n_tile * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def _add_tokens(
    state: tl.tensor,
    x: tl.tensor,
    x_strides: tl.tuple,
    B: tl.tensor,
    B_strides: tl.tuple,
    t: tl.tensor,
    own: tl.tensor,
    weights: tl.tensor,
    p: tl.tensor,
    n: tl.tensor,
    P: tl.tensor,
    N: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Nothing of a token that is not `own` is read, so a NaN there stays there."""
    values = load_tile(x, t, own, x_strides[1], p, P, x_strides[3])
    keys = load_tile(B, t, own, B_strides[1], n, N, B_strides[3])
    weights = tl.where(own, weights, 0.0)[:, None]
    if n.shape[0] < p.shape[0]:  # the narrower tile takes the weights
        state = dot(tl.trans(values), keys.to(tl.float32) * weights, state, PRECISION)
    else:
        state = dot(tl.trans(values.to(tl.float32) * weights), keys, state, PRECISION)
    return state


@triton.jit
def _store(
    states: tl.tensor,
    state: tl.tensor,
    index: tl.tensor,
    h: tl.tensor,
    p: tl.tensor,
    n: tl.tensor,
    H: tl.tensor,
    P: tl.tensor,
    N: tl.tensor,
) -> None:
    offsets = ((index.to(tl.int64) * H + h) * P + p[:, None]) * N + n[None, :]
    tl.store(states + offsets, state, mask=(p < P)[:, None] & (n < N)[None, :])


@triton.jit(do_not_specialize=["seq_idx", "S", "chunks", "H", "group_size"])
def _chunk_states(
    x: tl.tensor,
    x_strides: tl.tuple,
    B: tl.tensor,
    B_strides: tl.tuple,
    dt: tl.tensor,
    sums: tl.tensor,
    seq_idx: tl.tensor,
    states: tl.tensor,
    S: tl.tensor,
    chunks: tl.tensor,
    H: tl.tensor,
    group_size: tl.tensor,
    L: tl.tensor,
    P: tl.tensor,
    N: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A token's weight is its step times its decay to the chunk's end; without dt, its decay from the start."""
    index, h, p, n = _locate(H, P, N, BLOCK_P, BLOCK_N)
    row, c = unravel(index, chunks)
    b = row.to(tl.int64)
    x = origin(x, x_strides, b, c * L, h)
    B = origin(B, B_strides, b, c * L, h // group_size)
    first, tokens = ((b * H + h) * chunks + c) * L, tokens_in(c, S, L)
    total = tl.load(sums + first + L - 1).to(tl.float32)
    if seq_idx is not None:
        seq_idx += b * S + c * L
        sequence = tl.load(seq_idx + tokens - 1, mask=tokens > 0, other=-1)
        tokens = tl.where(sequence < 0, 0, tokens)

    state = tl.zeros((BLOCK_P, BLOCK_N), tl.float32)
    for start in range(0, tokens, BLOCK_T):
        t = start + tl.arange(0, BLOCK_T)
        own = t < tokens
        if dt is None:
            weights = tl.exp(load_scalars(sums + first, t, t < L))
        else:
            weights = decay(total - load_scalars(sums + first, t, t < L)) * load_scalars(dt + first, t, t < L)
        if seq_idx is not None:
            own &= tl.load(seq_idx + t, mask=own, other=-1) == sequence
        state = _add_tokens(state, x, x_strides, B, B_strides, t, own, weights, p, n, P, N, PRECISION)
    _store(states, state, index, h, p, n, H, P, N)


@triton.jit(do_not_specialize=["cu_seqlens", "S", "chunks", "H", "group_size"])
def _final_states(
    x: tl.tensor,
    x_strides: tl.tuple,
    B: tl.tensor,
    B_strides: tl.tuple,
    dt: tl.tensor,
    sums: tl.tensor,
    cu_seqlens: tl.tensor,
    entering: tl.tensor,
    strides: tl.tuple,
    states: tl.tensor,
    S: tl.tensor,
    chunks: tl.tensor,
    H: tl.tensor,
    group_size: tl.tensor,
    L: tl.tensor,
    P: tl.tensor,
    N: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A sequence's tokens in its last chunk, and the state that enters that chunk if it is this sequence's."""
    index, h, p, n = _locate(H, P, N, BLOCK_P, BLOCK_N)
    # Whatever cu_seqlens holds, 0 ≤ begin ≤ end ≤ S.
    end = tl.minimum(tl.maximum(tl.load(cu_seqlens + index + 1).to(tl.int64), 0), S)
    begin = tl.minimum(tl.maximum(tl.load(cu_seqlens + index).to(tl.int64), 0), end)
    last = tl.maximum(end - 1, 0)
    c = last // L
    x = origin(x, x_strides, 0, c * L, h)
    B = origin(B, B_strides, 0, c * L, h // group_size)
    first, skipped, tokens = (h * chunks + c) * L, tl.maximum(begin - c * L, 0).to(tl.int32), (end - c * L).to(tl.int32)
    total = tl.load(sums + h * chunks * L + last).to(tl.float32)

    state = tl.zeros((BLOCK_P, BLOCK_N), tl.float32)
    for start in range(skipped, tokens, BLOCK_T):
        t = start + tl.arange(0, BLOCK_T)
        own = t < tokens
        weights = decay(total - load_scalars(sums + first, t, own)) * load_scalars(dt + first, t, own)
        state = _add_tokens(state, x, x_strides, B, B_strides, t, own, weights, p, n, P, N, PRECISION)
    if (begin < end) & ((begin < c * L) | (begin == 0)):
        carried = load_tile(entering + c * strides[0] + h * strides[1], p, p < P, strides[2], n, N, strides[3])
        state += tl.exp(total) * carried.to(tl.float32)
    _store(states, state, index, h, p, n, H, P, N)
