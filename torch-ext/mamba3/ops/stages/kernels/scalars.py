"""What the gradients of dt, dA_cumsum and D are made of. A program takes one tile of tokens of one head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch
from ..args import ChunkScan
from .tiles import Tiling, decay, inner_products, load_scalars, load_tile, origin, tokens_in, unravel


def state_forms(
    left: Tensor, states: Tensor, right: Tensor, L: int, tiles: Tiling, x: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """left_t · (state right_t) as (batch, H, c, L); and with x, Σ_t left_t ⊙ x_t as (H, P)."""
    (batch, chunks, H, P, N), (S, G) = states.shape, right.shape[1:3]
    t_tiles, block_k = cdiv(L, tiles.tokens), tiles.depth_for(N)
    forms = left.new_empty(batch, H, chunks, L, dtype=torch.float32)
    parts = None if x is None else forms.new_empty(batch * chunks, H, t_tiles, P)
    inputs = [value for y in (left, states, right, x) for value in (y, None if y is None else y.stride())]
    sizes = (S, chunks, H, H // G, L, P, N, cdiv(N, block_k))
    constants = (tiles.precision, tiles.tokens, block_k, tiles.width)
    launch(_state_forms, batch * chunks * H * t_tiles, *inputs, forms, parts, *sizes, *constants, num_stages=2)
    return forms, None if parts is None else parts.sum((0, 2))


def pair_gradients(a: ChunkScan, dy: Tensor, ddt: Tensor, tiles: Tiling) -> Tensor:
    """Fill in ddt, and return what the pairs of tokens within a chunk add to the gradient of dA_cumsum.

    A pair adds to its later token what it takes from its earlier one. Both come from one float32 value, so they cancel
    in the sum over later tokens that makes the gradient of A.
    """
    (batch, H, chunks, L), (_, S, G, N), P = a.dt.shape, a.B.shape, a.x.shape[3]
    t_tiles, block_n, block_p = cdiv(L, tiles.tokens), tiles.depth_for(N), tiles.depth_for(P)
    parts = a.dt.new_zeros(batch, H, chunks, t_tiles + 1, L, dtype=torch.float32)
    inputs = [value for y in (a.B, a.C, a.x, dy) for value in (y, y.stride())]
    inputs += [a.dt.contiguous(), a.dA_cumsum.contiguous()]
    sizes = (S, chunks, H, H // G, L, P, cdiv(P, block_p), N, cdiv(N, block_n))
    constants = (tiles.precision, tiles.tokens, block_p, block_n)
    launch(_pairs, batch * chunks * H * t_tiles, *inputs, ddt, parts, *sizes, *constants, num_stages=2)
    return parts.sum(3)


@triton.jit
def _locate(chunks: tl.tensor, H: tl.tensor, L: tl.tensor, BLOCK_T: tl.constexpr) -> tl.tuple:
    index, tile = unravel(tl.program_id(0), tl.cdiv(L, BLOCK_T))
    index, h = unravel(index, H)
    index, c = unravel(index, chunks)
    return index.to(tl.int64), c, h, tile.to(tl.int32)


@triton.jit(do_not_specialize=["S", "chunks", "H", "group_size"])
def _state_forms(
    left: tl.tensor,
    left_strides: tl.tuple,
    states: tl.tensor,
    state_strides: tl.tuple,
    right: tl.tensor,
    right_strides: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    forms: tl.tensor,
    parts: tl.tensor,
    S: tl.tensor,
    chunks: tl.tensor,
    H: tl.tensor,
    group_size: tl.tensor,
    L: tl.tensor,
    P: tl.tensor,
    N: tl.tensor,
    n_tiles: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    b, c, h, tile = _locate(chunks, H, L, BLOCK_T)
    t = tile * BLOCK_T + tl.arange(0, BLOCK_T)
    present = t < tokens_in(c, S, L)
    left = origin(left, left_strides, b, c * L, h)
    right, r_pitch = origin(right, right_strides, b, c * L, h // group_size), (right_strides[1], right_strides[3])
    state, m_pitch = origin(states, state_strides, b, c, h), (state_strides[3], state_strides[4])

    total = tl.zeros((BLOCK_T,), tl.float32)
    for start in tl.range(0, P, BLOCK_P, num_stages=1):  # as a rule there is one round
        p = start + tl.arange(0, BLOCK_P)
        read = inner_products(right, t, present, r_pitch, state, p, p < P, m_pitch, N, n_tiles, PRECISION, BLOCK_N)
        factor = load_tile(left, t, present, left_strides[1], p, P, left_strides[3]).to(tl.float32)
        total += tl.sum(factor * read, axis=1)
        if x is not None:
            values = load_tile(origin(x, x_strides, b, c * L, h), t, present, x_strides[1], p, P, x_strides[3])
            part = tl.sum(factor * values.to(tl.float32), axis=0)
            tl.store(parts + tl.program_id(0).to(tl.int64) * P + p, part, mask=p < P)
    tl.store(forms + ((b * H + h) * chunks + c) * L + t, total, mask=t < L)


@triton.jit(do_not_specialize=["S", "chunks", "H", "group_size"])
def _pairs(
    B: tl.tensor,
    B_strides: tl.tuple,
    C: tl.tensor,
    C_strides: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    dy: tl.tensor,
    dy_strides: tl.tuple,
    dt: tl.tensor,
    sums: tl.tensor,
    ddt: tl.tensor,
    parts: tl.tensor,
    S: tl.tensor,
    chunks: tl.tensor,
    H: tl.tensor,
    group_size: tl.tensor,
    L: tl.tensor,
    P: tl.tensor,
    p_tiles: tl.tensor,
    N: tl.tensor,
    n_tiles: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The program's tokens s are the earlier ones. Of a chunk's `parts`, row 0 is what tokens lose, and row 1 + i what
    they gain from tile i."""
    b, c, h, tile = _locate(chunks, H, L, BLOCK_T)
    s, tokens = tile * BLOCK_T + tl.arange(0, BLOCK_T), tokens_in(c, S, L)
    B, B_pitch = origin(B, B_strides, b, c * L, h // group_size), (B_strides[1], B_strides[3])
    C, C_pitch = origin(C, C_strides, b, c * L, h // group_size), (C_strides[1], C_strides[3])
    x, x_pitch = origin(x, x_strides, b, c * L, h), (x_strides[1], x_strides[3])
    dy, dy_pitch = origin(dy, dy_strides, b, c * L, h), (dy_strides[1], dy_strides[3])
    first = ((b * H + h) * chunks + c) * L
    parts += first * (tl.cdiv(L, BLOCK_T) + 1)
    own_sums, own_dt = load_scalars(sums + first, s, s < L), load_scalars(dt + first, s, s < L)

    dsteps, lost = tl.zeros((BLOCK_T,), tl.float32), tl.zeros((BLOCK_T,), tl.float32)
    for start in range(tile * BLOCK_T, tokens, BLOCK_T):
        t = start + tl.arange(0, BLOCK_T)
        pairs = inner_products(B, s, s < tokens, B_pitch, C, t, t < tokens, C_pitch, N, n_tiles, PRECISION, BLOCK_N)
        pairs *= inner_products(x, s, s < tokens, x_pitch, dy, t, t < tokens, dy_pitch, P, p_tiles, PRECISION, BLOCK_P)
        pairs *= decay(load_scalars(sums + first, t, t < L)[None, :] - own_sums[:, None])
        dsteps += tl.sum(tl.where(t[None, :] >= s[:, None], pairs, 0.0), axis=1)
        # The diagonal would only cancel, and leave its rounding behind.
        dspans = tl.where(t[None, :] > s[:, None], pairs * own_dt[:, None], 0.0)
        lost += tl.sum(dspans, axis=1)
        tl.store(parts + (tile + 1).to(tl.int64) * L + t, tl.sum(dspans, axis=0), mask=t < L)
    tl.store(ddt + first + s, dsteps, mask=s < L)
    tl.store(parts + s, -lost, mask=s < L)
