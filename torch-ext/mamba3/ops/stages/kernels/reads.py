"""The gradients through w_t M q_t, a weighted read of each head's state M, to the q that a group's heads share.

`chunk_scan` reads the entering state with C and w_t = exp(a_t). To the gradient, `chunk_state` reads the state's
gradient with B and w_t = exp(a_e − a_t) dt_t. A program takes one tile of q through one split of heads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch
from .tiles import Tiling, decay, heads_of, inner_products, load_scalars, load_tile, origin, tokens_in, unravel


def read_gradients(
    left: Tensor, states: Tensor, q: Tensor, dt: Tensor | None, dA_cumsum: Tensor, tiles: Tiling
) -> tuple[Tensor, Tensor]:
    """Both in float32, and in parts along the first axis. Without dt the weight is `chunk_scan`'s.

    Σ w_t left_t M over a group's heads is (parts, batch, S, G, N). left_t · M q_t times the weight's decay is (parts,
    batch, H, c, L).
    """
    (batch, chunks, H, P, N), (S, G), L = states.shape, q.shape[1:3], dA_cumsum.shape[3]
    splits, block_p, block_n = tiles.splits(H // G), tiles.width, tiles.depth_for(N)
    dq = q.new_empty(splits, *q.shape, dtype=torch.float32)
    forms = dq.new_empty(cdiv(N, block_n), *dA_cumsum.shape)
    strided = [value for y in (left, states, q) for value in (y, y.stride())]
    tensors = (*strided, None if dt is None else dt.contiguous(), dA_cumsum.contiguous(), dq, forms)
    sizes = (splits, batch, S, chunks, H, G, L, P, cdiv(P, block_p), N)
    programs = batch * chunks * G * splits * cdiv(L, tiles.tokens) * len(forms)
    constants = (tiles.precision, tiles.tokens, block_p, block_n, tiles.stages)
    launch(_reads, programs, *tensors, *sizes, *constants, num_stages=tiles.stages)
    return dq, forms


@triton.jit(do_not_specialize=["splits", "batch", "S", "chunks", "H", "G"])
def _reads(
    left: tl.tensor,
    left_strides: tl.tuple,
    states: tl.tensor,
    state_strides: tl.tuple,
    q: tl.tensor,
    q_strides: tl.tuple,
    dt: tl.tensor,
    sums: tl.tensor,
    dq: tl.tensor,
    forms: tl.tensor,
    splits: tl.tensor,
    batch: tl.tensor,
    S: tl.tensor,
    chunks: tl.tensor,
    H: tl.tensor,
    G: tl.tensor,
    L: tl.tensor,
    P: tl.tensor,
    p_tiles: tl.tensor,
    N: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    index, n_tile = unravel(tl.program_id(0), tl.cdiv(N, BLOCK_N))
    index, t_tile = unravel(index, tl.cdiv(L, BLOCK_T))
    index, split = unravel(index, splits)
    index, g = unravel(index, G)
    index, c = unravel(index, chunks)
    b = index.to(tl.int64)
    t, n = t_tile.to(tl.int32) * BLOCK_T + tl.arange(0, BLOCK_T), n_tile.to(tl.int32) * BLOCK_N + tl.arange(0, BLOCK_N)
    present = t < tokens_in(c, S, L)
    queries = load_tile(origin(q, q_strides, b, c * L, g), t, present, q_strides[1], n, N, q_strides[3])
    forms += n_tile * batch * H * chunks * L
    l_pitch, m_pitch = (left_strides[1], left_strides[3]), (state_strides[4], state_strides[3])

    total = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    first_head, heads = heads_of(g, split, splits, H // G)
    for nth in tl.range(heads, num_stages=STAGES):  # given here, the stages prefetch the scalars too
        h = first_head + nth
        first = ((b * H + h) * chunks + c) * L
        own_sums = load_scalars(sums + first, t, t < L)
        if dt is None:
            decays = tl.exp(own_sums)
            weights = decays
        else:
            decays = decay(tl.load(sums + first + L - 1).to(tl.float32) - own_sums)
            weights = decays * load_scalars(dt + first, t, t < L)
        factor, state = origin(left, left_strides, b, c * L, h), origin(states, state_strides, b, c, h)
        read = inner_products(factor, t, present, l_pitch, state, n, n < N, m_pitch, P, p_tiles, PRECISION, BLOCK_P)
        total += read * weights[:, None]
        tl.store(forms + first + t, tl.sum(read * queries.to(tl.float32), axis=1) * decays, mask=t < L)
    offsets = (((split * batch + b) * S + c * L + t[:, None]) * G + g) * N + n[None, :]
    tl.store(dq + offsets, total, mask=present[:, None] & (n < N)[None, :])
