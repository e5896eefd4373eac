"""One kernel for y and for the gradient of x. Both are attention within a chunk, plus a read of a state.

With a for dA_cumsum, a state M of shape (P, N), and e the chunk's last token:

    forward   out_t = Σ_{s ≤ t} scores[t, s] exp(a_t − a_s) dt_s v_s + exp(a_t) M q_t
    reverse   out_t = Σ_{s ≥ t} scores[t, s] exp(a_s − a_t) dt_t v_s + exp(a_e − a_t) dt_t M q_t

A program makes one tile of tokens and channels of one head's result.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch
from ..args import ChunkScan, Tokens
from .scores import find_scores
from .tiles import Tiling, decay, dot, inner_products, load_scalars, load_tile, origin, tiling, tokens_in, unravel

_STEP = 32  # tokens s at a time: with half a tile, four programs fit a processor's registers


class Attention(NamedTuple):
    scores: Tensor  # from `find_scores`
    v: Tensor  # (batch, S, H, P)
    D: Tensor | None  # adds D v


class Read(NamedTuple):
    q: Tensor  # (batch, S, G, N)
    states: Tensor  # (batch, c, H, P, N)


def chunk_scan(a: ChunkScan, y: Tensor, dy: Tensor | None = None, dz: Tensor | None = None) -> None:
    """Given dy, the gate runs backward: `y` gets dy · silu(z), and dz is filled in."""
    tiles = tiling(a.B, a.C, a.x)
    attention = Attention(find_scores(a.C, a.B, a.dt, tiles), a.x, a.D)
    _launch(y, a, attention, Read(a.C, a.prev_states), tiles, z=a.z, dy=dy, dz=dz)


def value_gradient(a: ChunkScan, scores: Tensor, dy: Tensor, dx: Tensor, dD: Tensor, tiles: Tiling) -> None:
    """Of `chunk_scan`, from the reverse scores and the gradient before the gate."""
    (batch, H, chunks, L), P = a.dt.shape, dx.shape[3]
    shape = (batch * chunks, H, cdiv(L, tiles.tokens), P)
    parts = None if a.D is None else dx.new_empty(shape, dtype=torch.float32)
    _launch(dx, a, Attention(scores, dy, a.D), None, tiles, reverse=True, x=None if a.D is None else a.x, dD=parts)
    if parts is not None:
        dD.copy_(parts.sum((0, 2) if dD.dim() == 2 else (0, 2, 3)))


def written_value_gradient(a: Tokens, dstates: Tensor, dx: Tensor, tiles: Tiling) -> None:
    """Of `chunk_state`."""
    _launch(dx, a, None, Read(a.B, dstates), tiles, reverse=True)


def _launch(
    out: Tensor,
    a: ChunkScan | Tokens,
    attention: Attention | None,
    read: Read | None,
    tiles: Tiling,
    *,
    reverse: bool = False,
    z: Tensor | None = None,
    dy: Tensor | None = None,
    dz: Tensor | None = None,
    x: Tensor | None = None,
    dD: Tensor | None = None,
) -> None:
    (batch, S, H, P), (G, N), (chunks, L) = out.shape, a.B.shape[2:], a.dt.shape[2:]
    (scores, v, D), (q, states) = attention or (None, None, None), read or (None, None)
    if D is not None:
        D = D.reshape(H, -1).expand(H, P)
    strided = [value for y in (v, q, states, D, z, dy, x) for value in (y, None if y is None else y.stride())]
    tensors = (a.dt.contiguous(), a.dA_cumsum.contiguous(), scores, *strided, out, dz, dD)
    block_n = tiles.depth_for(N)
    programs = batch * chunks * H * cdiv(L, tiles.tokens) * cdiv(P, tiles.width)
    sizes = (S, chunks, H, H // G, L, tiles.side(L), P, N, cdiv(N, block_n))
    constants = (reverse, tiles.precision, tiles.tokens, _STEP, tiles.width, block_n)
    launch(_mix, programs, *tensors, *sizes, *constants, num_stages=tiles.stages)


@triton.jit(do_not_specialize=["S", "chunks", "H", "group_size"])
def _mix(
    dt: tl.tensor,
    sums: tl.tensor,
    scores: tl.tensor,
    v: tl.tensor,
    v_strides: tl.tuple,
    q: tl.tensor,
    q_strides: tl.tuple,
    states: tl.tensor,
    state_strides: tl.tuple,
    D: tl.tensor,
    D_strides: tl.tuple,
    z: tl.tensor,
    z_strides: tl.tuple,
    dy: tl.tensor,
    dy_strides: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    out: tl.tensor,
    dz: tl.tensor,
    dD: tl.tensor,
    S: tl.tensor,
    chunks: tl.tensor,
    H: tl.tensor,
    group_size: tl.tensor,
    L: tl.tensor,
    side: tl.tensor,
    P: tl.tensor,
    N: tl.tensor,
    n_tiles: tl.tensor,
    REVERSE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    index, p_tile = unravel(tl.program_id(0), tl.cdiv(P, BLOCK_P))
    tile, t_tile = index, index % tl.cdiv(L, BLOCK_T)
    index, h = unravel(index // tl.cdiv(L, BLOCK_T), H)
    index, c = unravel(index, chunks)
    b, g = index.to(tl.int64), (h.to(tl.int32) // group_size).to(tl.int64)
    tokens, top = tokens_in(c, S, L), t_tile * BLOCK_T
    t, p = top + tl.arange(0, BLOCK_T), p_tile.to(tl.int32) * BLOCK_P + tl.arange(0, BLOCK_P)
    present, first = t < tokens, ((b * H + h) * chunks + c) * L
    own_sums = load_scalars(sums + first, t, t < L)

    total = tl.zeros((BLOCK_T, BLOCK_P), tl.float32)
    if states is not None:
        q, q_pitch = origin(q, q_strides, b, c * L, g), (q_strides[1], q_strides[3])
        state, m_pitch = origin(states, state_strides, b, c, h), (state_strides[3], state_strides[4])
        total = inner_products(q, t, present, q_pitch, state, p, p < P, m_pitch, N, n_tiles, PRECISION, BLOCK_N)
        if REVERSE:
            total *= decay(tl.load(sums + first + L - 1).to(tl.float32) - own_sums)[:, None]
        else:
            total *= tl.exp(own_sums)[:, None]
    if scores is not None:
        v = origin(v, v_strides, b, c * L, h)
        scores += (((b * chunks + c) * (H // group_size) + g) * side + t[:, None]) * side
        for start in range(top if REVERSE else 0, tokens if REVERSE else tl.minimum(top + BLOCK_T, tokens), BLOCK_S):
            s = start + tl.arange(0, BLOCK_S)
            weights = tl.load(scores + s[None, :]).to(tl.float32)
            other_sums = load_scalars(sums + first, s[None, :], s[None, :] < L)
            if REVERSE:
                weights *= decay(other_sums - own_sums[:, None])
            else:
                weights *= decay(own_sums[:, None] - other_sums) * load_scalars(dt + first, s[None, :], s[None, :] < L)
            total = dot(weights, load_tile(v, s, s < tokens, v_strides[1], p, P, v_strides[3]), total, PRECISION)
    if REVERSE:
        total *= load_scalars(dt + first, t, t < L)[:, None]

    if D is not None:
        skip = tl.load(D + h * D_strides[0] + p * D_strides[1], mask=p < P, other=0.0).to(tl.float32)
        own = load_tile(v, t, present, v_strides[1], p, P, v_strides[3]).to(tl.float32)
        total += skip[None, :] * own
        if dD is not None:
            x = origin(x, x_strides, b, c * L, h)
            own *= load_tile(x, t, present, x_strides[1], p, P, x_strides[3]).to(tl.float32)
            tl.store(dD + tile.to(tl.int64) * P + p, tl.sum(own, axis=0), mask=p < P)
    offsets = ((b * S + c * L + t[:, None]) * H + h) * P + p[None, :]
    inside = present[:, None] & (p < P)[None, :]
    if z is not None:
        z = origin(z, z_strides, b, c * L, h)
        gate = load_tile(z, t, present, z_strides[1], p, P, z_strides[3]).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        if dy is not None:
            dy = origin(dy, dy_strides, b, c * L, h)
            dout = load_tile(dy, t, present, dy_strides[1], p, P, dy_strides[3]).to(tl.float32)
            tl.store(dz + offsets, dout * total * sigmoid * (1 + gate * (1 - sigmoid)), mask=inside)
            total = dout
        total *= gate * sigmoid
    tl.store(out + offsets, total, mask=inside)
