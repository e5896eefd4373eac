"""The scores C_t · B_s of a chunk's pairs of tokens, which all heads of a group share, and the gradients of B and C.

The scores are (batch, c, G, side, side), where the side is L rounded up to whole tiles, so no load of them has a mask.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch
from .tiles import Tiling, dot, inner_products, load_tile, origin, tokens_in, unravel


def find_scores(q: Tensor, k: Tensor, dt: Tensor, tiles: Tiling, reverse: bool = False) -> Tensor:
    """[t, s] = q_t · k_s for s ≤ t, or with `reverse` for s ≥ t. The rest of a tile is 0, and other tiles are unset."""
    (batch, S, G, N), (chunks, L) = q.shape, dt.shape[2:]
    side, block_n = tiles.side(L), tiles.depth_for(N)
    dtype = torch.bfloat16 if tiles.precision == "bfloat16" else torch.float32
    scores = q.new_empty(batch, chunks, G, side, side, dtype=dtype)
    sizes = (S, chunks, G, L, side, N, cdiv(N, block_n))
    constants = (int(reverse), tiles.precision, tiles.tokens, block_n)
    programs = scores.numel() // tiles.tokens**2
    launch(_scores, programs, q, q.stride(), k, k.stride(), scores, *sizes, *constants, num_stages=2)
    return scores


def sum_key_gradient(
    out: Tensor,
    parts: Tensor | None,
    dscores: Tensor | None,
    k: Tensor | None,
    dt: Tensor,
    tiles: Tiling,
    *,
    reverse: bool,
) -> None:
    """out_t = Σ parts_t + Σ_s dscores[s, t] k_s, or with `reverse` dscores[t, s]. Either term may be left out.

    `parts` (splits, batch, S, G, N) and `dscores` (splits, batch, c, G, side, side) have a share from each split.
    """
    (batch, S, G, N), (H, chunks, L) = out.shape, dt.shape[1:]
    programs = batch * chunks * G * cdiv(L, tiles.tokens) * cdiv(N, tiles.width)
    sizes = (tiles.splits(H // G), batch, S, chunks, G, L, tiles.side(L), N)
    constants = (reverse, tiles.precision, tiles.tokens, tiles.width)
    tensors = (out, parts, dscores, k, None if k is None else k.stride())
    launch(_key_gradient, programs, *tensors, *sizes, *constants, num_stages=tiles.stages)


@triton.jit(do_not_specialize=["S", "chunks", "G", "reverse"])
def _scores(
    q: tl.tensor,
    q_strides: tl.tuple,
    k: tl.tensor,
    k_strides: tl.tuple,
    scores: tl.tensor,
    S: tl.tensor,
    chunks: tl.tensor,
    G: tl.tensor,
    L: tl.tensor,
    side: tl.tensor,
    N: tl.tensor,
    n_tiles: tl.tensor,
    reverse: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    index, s_tile = unravel(tl.program_id(0), side // BLOCK_T)
    square, t_tile = unravel(index, side // BLOCK_T)
    later = 1 - 2 * reverse  # the sign of t − s where a score is wanted
    if (t_tile - s_tile) * later < 0:
        return
    index, g = unravel(square, G)
    index, c = unravel(index, chunks)
    b, tokens = index.to(tl.int64), tokens_in(c, S, L)
    t, s = t_tile * BLOCK_T + tl.arange(0, BLOCK_T), s_tile * BLOCK_T + tl.arange(0, BLOCK_T)
    q, q_pitch = origin(q, q_strides, b, c * L, g), (q_strides[1], q_strides[3])
    k, k_pitch = origin(k, k_strides, b, c * L, g), (k_strides[1], k_strides[3])
    tile = inner_products(q, t, t < tokens, q_pitch, k, s, s < tokens, k_pitch, N, n_tiles, PRECISION, BLOCK_N)
    wanted = (t[:, None] - s[None, :]) * later >= 0
    tl.store(scores + (square.to(tl.int64) * side + t[:, None]) * side + s[None, :], tl.where(wanted, tile, 0.0))


@triton.jit(do_not_specialize=["splits", "batch", "S", "chunks", "G"])
def _key_gradient(
    out: tl.tensor,
    parts: tl.tensor,
    dscores: tl.tensor,
    k: tl.tensor,
    k_strides: tl.tuple,
    splits: tl.tensor,
    batch: tl.tensor,
    S: tl.tensor,
    chunks: tl.tensor,
    G: tl.tensor,
    L: tl.tensor,
    side: tl.tensor,
    N: tl.tensor,
    REVERSE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    index, n_tile = unravel(tl.program_id(0), tl.cdiv(N, BLOCK_N))
    square, t_tile = unravel(index, tl.cdiv(L, BLOCK_T))
    index, g = unravel(square, G)
    index, c = unravel(index, chunks)
    b, tokens, top = index.to(tl.int64), tokens_in(c, S, L), t_tile.to(tl.int32) * BLOCK_T
    t, n = top + tl.arange(0, BLOCK_T), n_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    offsets = ((b * S + c * L + t[:, None]) * G + g) * N + n[None, :]
    inside = (t < tokens)[:, None] & (n < N)[None, :]

    total = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    if dscores is not None:
        k = origin(k, k_strides, b, c * L, g)
        dscores += square.to(tl.int64) * side * side
        begin, end = top if REVERSE else 0, tokens if REVERSE else tl.minimum(top + BLOCK_T, tokens)
        for step in range(tl.cdiv(tl.maximum(end - begin, 0), BLOCK_T) * splits):  # one loop, so that it is pipelined
            s = begin + step // splits * BLOCK_T + tl.arange(0, BLOCK_T)
            rows, columns = (t[:, None], s[None, :]) if REVERSE else (s[None, :], t[:, None])
            share = dscores + (step % splits).to(tl.int64) * batch * chunks * G * side * side
            keys = load_tile(k, s, s < tokens, k_strides[1], n, N, k_strides[3])
            total = dot(tl.load(share + rows.to(tl.int64) * side + columns), keys, total, PRECISION)
    if parts is not None:
        for _ in range(splits):
            total += tl.load(parts + offsets, mask=inside, other=0.0)
            parts += batch.to(tl.int64) * S * G * N
    tl.store(out + offsets, total, mask=inside)
