"""Each block's term for each result, as 4 · V + flags. A program takes one tile of results in one block."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch
from .bins import BLOCK, FLAG_BITS, MINUS, PLUS
from .digits import Factor


class Tiles(NamedTuple):
    rows: int
    columns: int
    step: int  # of K
    warps: int
    stages: int


# Five accumulators of 64 x 64 take 160 registers in each thread of four warps, so no tile is larger for its warps.
HOPPER = Tiles(64, 64, 64, 4, 3)  # two programs share a multiprocessor, and fill each other's waits
ELSEWHERE = Tiles(64, 64, 64, 4, 2)  # within 64 KiB
GROUP = 8  # tiles of rows that run side by side, whose digits stay in L2 while w's go by
FLAG_ROWS, FLAG_COLUMNS, FLAG_STEP = 64, 64, 32


@functools.cache
def tiles_for(device: torch.device) -> Tiles:
    hopper = device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9
    return HOPPER if hopper else ELSEWHERE


def multiply(x: Factor, w: Factor, tiles: Tiles) -> Tensor:
    """(blocks, M, pitch) int64, where the pitch is N rounded up to whole tiles."""
    (blocks, M), (N, K) = x.scales.shape, w.signs.shape
    pitch = cdiv(N, tiles.columns) * tiles.columns
    terms = x.digits.new_empty((blocks, M, pitch), dtype=torch.int64)
    programs = blocks * cdiv(M, tiles.rows) * cdiv(N, tiles.columns)
    constants = (x.digits.shape[2], w.digits.shape[2], tiles.rows, tiles.columns, tiles.step, GROUP)
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    launch(_products, programs, x.digits, w.digits, terms, M, N, K, pitch, *constants, fuse=False, **options)
    programs = blocks * cdiv(M, FLAG_ROWS) * cdiv(N, FLAG_COLUMNS)
    factors = (x.signs, x.specials, x.specials.stride(0), w.signs, w.specials)
    launch(_flags, programs, *factors, terms, M, N, K, pitch, FLAG_ROWS, FLAG_COLUMNS, FLAG_STEP, num_stages=1)
    return terms


@triton.jit(do_not_specialize=["M", "N"])
def _products(
    x: tl.tensor,
    w: tl.tensor,
    terms: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    pitch: tl.tensor,
    X_COUNT: tl.constexpr,
    W_COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    down, across = tl.cdiv(M, ROWS), tl.cdiv(N, COLUMNS)
    block, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    top, tile = tile // (GROUP * across) * GROUP, tile % (GROUP * across)
    height = tl.minimum(down - top, GROUP)
    m = (top + tile % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    n = (tile // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    # Rows past the end repeat the last one, so no load needs a mask.
    x += (tl.minimum(m, M - 1)[:, None] * K + block * BLOCK) * X_COUNT + tl.arange(0, STEP)[None, :]
    w += (tl.minimum(n, N - 1)[None, :] * K + block * BLOCK) * W_COUNT + tl.arange(0, STEP)[:, None]

    # d<s> sums the products of digits i and j with i + j = s, and stays below 5 · 2^24.
    d0 = tl.zeros((ROWS, COLUMNS), tl.int32)
    d1, d2, d3, d4 = d0, d0, d0, d0
    steps = tl.minimum(K - block * BLOCK, BLOCK) // STEP
    tl.assume(steps > 0)
    for _ in range(steps):
        x0, x1, x2, x3 = tl.load(x), tl.load(x + STEP), tl.load(x + 2 * STEP), tl.load(x + 3 * STEP)
        w0, w1, w2, w3 = tl.load(w), tl.load(w + STEP), tl.load(w + 2 * STEP), tl.load(w + 3 * STEP)
        d0 = _dot(x0, w0, d0)
        d1 = _dot(x0, w1, _dot(x1, w0, d1))
        d2 = _dot(x0, w2, _dot(x1, w1, _dot(x2, w0, d2)))
        d3 = _dot(x0, w3, _dot(x1, w2, _dot(x2, w1, _dot(x3, w0, d3))))
        d4 = _dot(x1, w3, _dot(x2, w2, _dot(x3, w1, d4)))
        if X_COUNT == 5:
            d4 = _dot(tl.load(x + 4 * STEP), w0, d4)
        if W_COUNT == 5:
            d4 = _dot(x0, tl.load(w + 4 * STEP), d4)
        x += X_COUNT * STEP
        w += W_COUNT * STEP
    # V = Σ d<s> · 256^(4 - s), carried in 32 bits: widening the five would spill.
    d3 += d4 >> 8
    d2 += d3 >> 8
    d1 += d2 >> 8
    low = d1 << 24 | (d2 & 255) << 16 | (d3 & 255) << 8 | d4 & 255
    V = (d0 + (d1 >> 8)).to(tl.int64) << 32 | low.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.store(terms + (block.to(tl.int64) * M + m[:, None]) * pitch + n[None, :], V << FLAG_BITS, mask=m[:, None] < M)


@triton.jit(do_not_specialize=["x_specials", "x_stride", "M", "N"])
def _flags(
    x_signs: tl.tensor,
    x_specials: tl.tensor,
    x_stride: tl.tensor,
    w_signs: tl.tensor,
    w_specials: tl.tensor,
    terms: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    pitch: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Each value that is not finite votes with the sign of its product. Only a unanimous vote gives an infinity."""
    down, across = tl.cdiv(M, ROWS), tl.cdiv(N, COLUMNS)
    block, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    m = (tile // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    n = (tile % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    x_voters = tl.load(x_specials + block.to(tl.int64) * x_stride + m, mask=m < M, other=0)
    w_voters = tl.load(w_specials + block.to(tl.int64) * N + n, mask=n < N, other=0)
    if tl.max(x_voters) + tl.max(w_voters) > 0:
        x = x_signs + tl.minimum(m, M - 1)[:, None] * K + block * BLOCK + tl.arange(0, STEP)[None, :]
        w = w_signs + tl.minimum(n, N - 1)[None, :] * K + block * BLOCK + tl.arange(0, STEP)[:, None]
        votes = tl.zeros((ROWS, COLUMNS), tl.int32)
        for step in range(tl.minimum(K - block * BLOCK, BLOCK) // STEP):
            x_sign, x_vote = _sign_and_vote(tl.load(x + step * STEP))
            w_sign, w_vote = _sign_and_vote(tl.load(w + step * STEP))
            votes = _dot(x_vote, w_sign, _dot(x_sign, w_vote, votes))
        voters = x_voters[:, None] + w_voters[None, :]
        flags = tl.where(votes != -voters, PLUS, 0) | tl.where(votes != voters, MINUS, 0)
        places = terms + (block.to(tl.int64) * M + m[:, None]) * pitch + n[None, :]
        mask = (m < M)[:, None] & (n < N)[None, :]
        tl.store(places, tl.load(places, mask=mask) | flags, mask=mask)


@triton.jit
def _sign_and_vote(code: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    sign = tl.minimum(tl.maximum(code.to(tl.int32), -1), 1)
    return sign.to(tl.int8), (code - sign).to(tl.int8)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, total, out_dtype=tl.int32)
