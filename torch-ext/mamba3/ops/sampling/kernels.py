"""`portable.draw` as a Triton kernel, which never waits for the host. Importing this imports triton.

A program takes one row. It reads it once for the peak, once for the columns' masses, and with top-p once for each draw.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.jit import cdiv, launch
from .portable import NO_TOKEN, table_width

ENTRIES = 512  # of the table's width for each warp, so that a thread has two 16-byte loads in flight


def draw(logits: Tensor, uniforms: Tensor, scale: float, top_p: float, min_p: float) -> Tensor:
    (B, V), width = logits.shape, table_width(logits.shape[1])
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    tokens = logits.new_empty(B, 1, dtype=torch.int64)
    sizes = {"DRAWS": uniforms.shape[1], "WIDTH": width, "DEPTH": max(triton.next_power_of_2(cdiv(V, width)), 32)}
    arguments = logits, uniforms, tokens, logits.stride(0), V, scale, top_p, min_p
    launch(_draw, B, *arguments, NONE=NO_TOKEN, **sizes, num_warps=max(width // ENTRIES, 1))
    return tokens


@triton.jit
def _load(logits: tl.tensor, ids: tl.tensor, V: tl.tensor) -> tl.tensor:
    return tl.where(ids < V, tl.load(logits + ids, mask=ids < V, other=0.0).to(tl.float32), float("-inf"))


@triton.jit
def _weights(x: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(x == peak, 1.0, tl.exp((x - peak) * scale))  # the peak may be +inf


@triton.jit
def _kept(
    weights: tl.tensor, x: tl.tensor, ids: tl.tensor, min_p: tl.tensor, level: tl.tensor, token: tl.tensor
) -> tl.tensor:
    """The weights that pass min-p, and rank ahead of `token`, whose logit is `level`."""
    return tl.where((weights >= min_p) & ((x > level) | ((x == level) & (ids < token))), weights, 0.0)


@triton.jit
def _pick(weights: tl.tensor, ids: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    starts = tl.cumsum(weights, 0) - weights
    return tl.max(tl.where((weights > 0) & (starts <= uniform * tl.sum(weights, 0)), ids, 0), 0)


@triton.jit
def _draw(
    logits: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    V: tl.tensor,
    scale: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    NONE: tl.constexpr,
    DRAWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    logits += row * stride
    uniforms += row * (2 * DRAWS)

    peaks, nans = tl.full((WIDTH,), float("-inf"), tl.float32), tl.zeros((WIDTH,), tl.int32)
    for start in range(0, V, WIDTH):
        x = _load(logits, start + columns, V)
        peaks, nans = tl.maximum(peaks, x), tl.where(x == x, nans, 1)
    peak = tl.max(peaks, 0)
    draws = tl.where((tl.max(nans, 0) == 0) & (peak > float("-inf")), DRAWS, 0)

    # Every token with a weight is ahead of the logit -inf.
    level, token = tl.full((), float("-inf"), tl.float32), tl.full((), NONE, tl.int32)
    totals, masses = tl.zeros((WIDTH,), tl.float32), tl.zeros((WIDTH,), tl.float32)
    for start in range(0, V, WIDTH):
        x = _load(logits, start + columns, V)
        weights = _weights(x, peak, scale)
        totals += weights
        masses += _kept(weights, x, start + columns, min_p, level, token)
    limit = top_p * tl.sum(totals, 0)

    drawn = 0
    while drawn < draws:
        ids = _pick(masses, columns, tl.load(uniforms + 2 * drawn)) + WIDTH * tl.arange(0, DEPTH)
        column = _load(logits, ids, V)
        candidates = _kept(_weights(column, peak, scale), column, ids, min_p, level, token)
        token = _pick(candidates, ids, tl.load(uniforms + 2 * drawn + 1))
        drawn += 1
        if DRAWS > 1:  # top-p: the mass ahead of this token tests it, and is what the next draw is from
            level, masses = tl.load(logits + token).to(tl.float32), tl.zeros((WIDTH,), tl.float32)
            for start in range(0, V, WIDTH):
                x = _load(logits, start + columns, V)
                masses += _kept(_weights(x, peak, scale), x, start + columns, min_p, level, token)
            ahead = tl.sum(masses, 0)
            draws = tl.where((ahead >= limit) & (ahead > 0), draws, 0)
    tl.store(tokens + row, token.to(tl.int64))
