"""The finished steps dt, and the running sums of dt · A."""

import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch
from ..args import Cumsum
from .tiles import load_scalars, load_tile, tokens_in, unravel

# The elements of a tile, and its most tokens. The time is latency, so as a rule a tile is a whole chunk.
TILE, TOKENS = 2048, 256


def chunk_cumsum(a: Cumsum, dA_cumsum: Tensor, steps: Tensor) -> None:
    (batch, H, chunks, L), S = steps.shape, a.dt.shape[1]
    tensors = (a.dt, a.A.contiguous(), None if a.dt_bias is None else a.dt_bias.contiguous(), dA_cumsum, steps)
    tokens = 128 if L <= 128 else TOKENS
    heads = TILE // tokens
    alignment = 1 if a.dt.stride(0) % 16 or a.dt.stride(1) % 16 else 16  # so that no length compiles another kernel
    options = (a.dt_min, a.dt_max, a.softplus, cdiv(L, tokens), heads, tokens, alignment)
    launch(_cumsum, batch * chunks * cdiv(H, heads), *tensors, *a.dt.stride(), S, H, chunks, L, *options)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    # The quotient undoes the rounding of 1 + small, which would cost a small step most of its digits.
    small = tl.exp(-tl.abs(x))
    kept = (1 + small) - 1
    return tl.where(x > 0, x, 0.0) + tl.where(kept == 0, small, tl.log(1 + small) * (small / kept))


@triton.jit(do_not_specialize=["batch_stride", "S", "chunks"])
def _cumsum(
    dt: tl.tensor,
    A: tl.tensor,
    dt_bias: tl.tensor,
    dA_cumsum: tl.tensor,
    steps: tl.tensor,
    batch_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    S: tl.tensor,
    H: tl.tensor,
    chunks: tl.tensor,
    L: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    SOFTPLUS: tl.constexpr,
    t_tiles: tl.tensor,
    BLOCK_H: tl.constexpr,
    BLOCK_T: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    index, tile = unravel(tl.program_id(0), tl.cdiv(H, BLOCK_H))
    index, c = unravel(index, chunks)
    b = index.to(tl.int64)
    h = tile * BLOCK_H + tl.arange(0, BLOCK_H)
    dt += b * (batch_stride // ALIGNMENT * ALIGNMENT) + c * L * token_stride
    rows, tokens = ((b * H + h) * chunks + c) * L, tokens_in(c, S, L)
    rates = load_scalars(A, h, h < H)

    before = tl.zeros((BLOCK_H,), tl.float32)
    for t_tile in range(t_tiles):
        start = t_tile * BLOCK_T
        t = start + tl.arange(0, BLOCK_T)
        step = load_tile(dt, h, h < H, head_stride, t, tokens, token_stride).to(tl.float32)
        if dt_bias is not None:
            step += load_scalars(dt_bias, h, h < H)[:, None]
        if SOFTPLUS:
            step = _softplus(step)
        step = tl.where(step < low, low, tl.where(step > high, high, step))
        step = tl.where((t < tokens)[None, :], step, 0.0)
        terms = tl.where(tl.abs(step) < float("inf"), step, 0.0) * rates[:, None]
        sums = before[:, None] + tl.cumsum(terms, axis=1)
        before = tl.sum(tl.where((t == start + BLOCK_T - 1)[None, :], sums, 0.0), axis=1)

        offsets, inside = rows[:, None] + t[None, :], (h < H)[:, None] & (t < L)[None, :]
        tl.store(steps + offsets, step, mask=inside)
        tl.store(dA_cumsum + offsets, sums, mask=inside)
