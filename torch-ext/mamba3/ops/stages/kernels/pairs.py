"""What each pair of tokens s ≤ t of a chunk gives the gradients of the scores, of dt and of dA_cumsum.

With W[s, t] = (x_s · dy_t) exp(a_t − a_s), the scores' gradient is the sum of dt_s W over a group's heads. ddt_s is the
sum over t of W times the scores. That value times dt_s is what the pair adds to da_t and takes from da_s. Both come
from one rounded value, so they cancel in the sum over later tokens that makes the gradient of A.

A program takes one tile of pairs through one split of heads. A token of tile i of n then has these parts:

    j            for j ≤ i    what its da gains from the tokens of tile j
    1 + j        for j ≥ i    what its da loses to them
    1 + n + j    for j ≥ i    its ddt from them
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch
from ..args import ChunkScan
from .tiles import Tiling, decay, heads_of, inner_products, load_scalars, origin, tokens_in, unravel

_TOKENS = 1024  # of a program that adds up the parts


def pair_gradients(
    a: ChunkScan, scores: Tensor, dy: Tensor, forms: Tensor, ddt: Tensor, ddA_cumsum: Tensor, tiles: Tiling
) -> Tensor:
    """Fill in ddt and ddA_cumsum, which also gets the parts `forms`. Returns the reverse scores' gradient, by split."""
    (batch, H, chunks, L), (_, S, G, _), P = a.dt.shape, a.B.shape, a.x.shape[3]
    t_tiles, splits, block_p, dt = cdiv(L, tiles.tokens), tiles.splits(H // G), tiles.width, a.dt.contiguous()
    dscores = scores.new_empty(splits, *scores.shape)
    parts = dscores.new_empty(2 * t_tiles + 1, *dt.shape, dtype=torch.float32)
    tensors = (a.x, a.x.stride(), dy, dy.stride(), dt, a.dA_cumsum.contiguous(), scores, dscores, parts)
    sizes = (splits, batch, S, chunks, H, G, L, tiles.side(L), P, cdiv(P, block_p))
    programs = batch * chunks * G * splits * t_tiles * (t_tiles + 1) // 2
    constants = (tiles.precision, tiles.tokens, block_p, tiles.split_heads)
    launch(_pairs, programs, *tensors, *sizes, *constants, num_stages=tiles.stages)
    counts = (batch * H * chunks, L, len(forms))
    launch(_add_parts, cdiv(dt.numel(), _TOKENS), parts, forms, ddt, ddA_cumsum, *counts, tiles.tokens, _TOKENS)
    return dscores


@triton.jit(do_not_specialize=["splits", "batch", "S", "chunks", "H", "G"])
def _pairs(
    x: tl.tensor,
    x_strides: tl.tuple,
    dy: tl.tensor,
    dy_strides: tl.tuple,
    dt: tl.tensor,
    sums: tl.tensor,
    scores: tl.tensor,
    dscores: tl.tensor,
    parts: tl.tensor,
    splits: tl.tensor,
    batch: tl.tensor,
    S: tl.tensor,
    chunks: tl.tensor,
    H: tl.tensor,
    G: tl.tensor,
    L: tl.tensor,
    side: tl.tensor,
    P: tl.tensor,
    p_tiles: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    t_tiles = tl.cdiv(L, BLOCK_T)
    index, pair = unravel(tl.program_id(0), t_tiles * (t_tiles + 1) // 2)
    square, split = unravel(index, splits)
    index, g = unravel(square, G)
    index, c = unravel(index, chunks)
    s_tile, t_tile = pair.to(tl.int32), 0
    while s_tile > t_tile:  # the triangle's columns, one after another
        t_tile += 1
        s_tile -= t_tile
    b, tokens, part = index.to(tl.int64), tokens_in(c, S, L), batch.to(tl.int64) * H * chunks * L
    s, t = s_tile * BLOCK_T + tl.arange(0, BLOCK_T), t_tile * BLOCK_T + tl.arange(0, BLOCK_T)
    x_pitch, dy_pitch = (x_strides[1], x_strides[3]), (dy_strides[1], dy_strides[3])
    rows = (square.to(tl.int64) * side + s) * side
    own_scores = tl.load(scores + rows[:, None] + t[None, :])

    total, columns = tl.zeros((BLOCK_T, BLOCK_T), tl.float32), tl.arange(0, BLOCK_H)[None, :]
    gained = tl.zeros((BLOCK_T, BLOCK_H), tl.float32)  # a column for each head, so that the loop stores nothing
    lost, dsteps = gained, gained
    first_head, heads = heads_of(g, split, splits, H // G)
    for nth in range(heads):
        h = first_head + nth
        first = ((b * H + h) * chunks + c) * L
        steps = load_scalars(dt + first, s[:, None], s[:, None] < L)
        spans = load_scalars(sums + first, t[None, :], t[None, :] < L)
        spans -= load_scalars(sums + first, s[:, None], s[:, None] < L)
        v, dout = origin(x, x_strides, b, c * L, h), origin(dy, dy_strides, b, c * L, h)
        W = inner_products(v, s, s < tokens, x_pitch, dout, t, t < tokens, dy_pitch, P, p_tiles, PRECISION, BLOCK_P)
        W *= decay(spans)
        total += W * steps
        W *= own_scores.to(tl.float32)
        dsteps = tl.where(columns == nth, tl.sum(W, axis=1)[:, None], dsteps)
        W *= steps
        if s_tile == t_tile:  # the diagonal would only cancel, and leave its rounding behind
            W = tl.where(t[None, :] > s[:, None], W, 0.0)
        of_rows, of_columns = _margins(W, PRECISION, BLOCK_H)
        lost = tl.where(columns == nth, of_rows, lost)
        gained = tl.where(columns == nth, of_columns, gained)

    dscores += split * batch * chunks * G * side * side
    tl.store(dscores + rows[:, None] + t[None, :], tl.where(t[None, :] >= s[:, None], total, 0.0))
    parts += ((b * H + first_head + columns) * chunks + c) * L
    s_inside, t_inside = (columns < heads) & (s < L)[:, None], (columns < heads) & (t < L)[:, None]
    tl.store(parts + s_tile * part + t[:, None], gained, mask=t_inside)
    tl.store(parts + (1 + t_tile) * part + s[:, None], -lost, mask=s_inside)
    tl.store(parts + (1 + t_tiles + t_tile) * part + s[:, None], dsteps, mask=s_inside)


@triton.jit
def _margins(tile: tl.tensor, PRECISION: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """The sums of a square's rows and of its columns, each as a column or WIDTH equal ones.

    A column is spread over all warps, so a product with ones sums it far sooner than shuffles do.
    """
    if PRECISION == "bfloat16":
        rounded, ones = tile.to(tl.bfloat16), tl.full((tile.shape[0], WIDTH), 1, tl.float32).to(tl.bfloat16)
        margins = tl.dot(rounded, ones), tl.dot(tl.trans(rounded), ones)
    else:
        margins = tl.sum(tile, axis=1)[:, None], tl.sum(tile, axis=0)[:, None]
    return margins


@triton.jit(do_not_specialize=["rows", "form_parts"])
def _add_parts(
    parts: tl.tensor,
    forms: tl.tensor,
    ddt: tl.tensor,
    dsums: tl.tensor,
    rows: tl.tensor,
    L: tl.tensor,
    form_parts: tl.tensor,
    BLOCK_T: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    count = rows.to(tl.int64) * L
    i = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    inside, tile = i < count, (i % L).to(tl.int32) // BLOCK_T
    t_tiles, dspans, dsteps = tl.cdiv(L, BLOCK_T), load_scalars(parts, i, inside), tl.zeros((TOKENS,), tl.float32)
    for j in range(t_tiles):
        dspans += load_scalars(parts + (1 + j) * count, i, inside)
        dsteps += load_scalars(parts + (1 + t_tiles + j) * count, i, inside & (j >= tile))
    for j in range(form_parts):
        dspans += load_scalars(forms + j * count, i, inside)
    tl.store(dsums + i, dspans, mask=inside)
    tl.store(ddt + i, dsteps, mask=inside)
