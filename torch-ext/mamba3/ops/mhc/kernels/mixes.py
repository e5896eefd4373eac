"""From a token's projection to its mixes, and back. pre and post are tiles (TOKENS, 1, SIDE), beside comb's."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch
from ..args import Kept, Pre
from .projection import padded_rows
from .sinkhorns import coordinates, normalize, normalize_backward, room_for_divisors, tiles
from .terms import store_terms


def mixes(p: Pre, products: Tensor, squares: Tensor, post: Tensor, comb: Tensor, kept: Kept) -> None:
    T, n, h = p.residual.shape
    options = tiles(n)
    launch(
        _mixes,
        cdiv(T, options["TOKENS"]),
        *(products, squares, p.scale.contiguous(), p.base.contiguous(), *kept),
        *((None, None) if p.head else (post, comb)),
        *(T, len(products), p.repeat, 1 / (n * h), p.norm_eps, p.pre_eps, p.post_mult, p.sinkhorn_eps),
        M=len(p.fn),
        SPLITS=triton.next_power_of_2(len(products)),
        **options,
    )


def mixes_backward(
    p: Pre, kept: Kept, dpre: Tensor, dpost: Tensor, dcomb: Tensor, dscale: Tensor, dbase: Tensor
) -> tuple[Tensor, Tensor]:
    """The arguments g and shrink of `project_backward`."""
    (T, n, h), M = p.residual.shape, len(p.fn)
    options = tiles(n)
    programs = cdiv(T, options["TOKENS"])
    g, shrink = dpre.new_zeros(T, 3, padded_rows(M), dtype=torch.bfloat16), dpre.new_empty(T)
    sums = dpre.new_empty(M + len(dscale), programs)
    launch(
        _mixes_backward,
        programs,
        *(kept.m.contiguous(), kept.rstd.contiguous(), p.scale.contiguous(), p.base.contiguous(), dpre),
        *((None,) * 3 if p.head else (dpost.contiguous(), dcomb.contiguous(), room_for_divisors(dpre, p.repeat))),
        *(g, shrink, sums, T, p.repeat, 1 / (n * h), p.post_mult, p.sinkhorn_eps),
        M=M,
        ROWS=g.shape[2],
        **options,
    )
    torch.sum(sums[:M], 1, out=dbase)
    torch.sum(sums[M:], 1, out=dscale)
    return g, shrink


@triton.jit
def _sum_splits(
    pointers: tl.tensor, stride: tl.tensor, mask: tl.tensor, splits: tl.tensor, SPLITS: tl.constexpr
) -> tl.tensor:
    """Unrolled, so that all the loads are in flight at once."""
    total = tl.load(pointers, mask=mask, other=0.0)
    for k in tl.static_range(1, SPLITS):
        total += tl.load(pointers + k * stride, mask=k < tl.where(mask, splits, 0), other=0.0)
    return total


@triton.jit
def _logits(
    m: tl.tensor, scale: tl.tensor, base: tl.tensor, PART: tl.constexpr, rows: tl.tensor, real: tl.tensor
) -> tl.tensor:
    return m * tl.load(scale + PART) + tl.load(base + rows, mask=real, other=0.0)


@triton.jit
def _slope(z: tl.tensor) -> tl.tensor:
    return tl.sigmoid(z) * tl.sigmoid(-z)


@triton.jit
def _part(PART: tl.constexpr, i: tl.tensor, j: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """The rows of fn that make pre, post or comb, and which of them exist."""
    if PART == 2:
        rows, real = (2 + i) * N + j, (i < N) & (j < N)
    else:
        rows, real = PART * N + j, j < N
    return rows, real


@triton.jit(do_not_specialize=["T", "splits", "repeat"])
def _mixes(
    products: tl.tensor,
    squares: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    pre: tl.tensor,
    kept_m: tl.tensor,
    kept_rstd: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    T: tl.tensor,
    splits: tl.tensor,
    repeat: tl.tensor,
    inverse_width: tl.tensor,
    norm_eps: tl.tensor,
    pre_eps: tl.tensor,
    post_mult: tl.tensor,
    sinkhorn_eps: tl.tensor,
    M: tl.constexpr,
    SPLITS: tl.constexpr,
    N: tl.constexpr,
    SIDE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = 1 if M == N else 3
    t, i, j = coordinates(TOKENS, SIDE)
    rstd = tl.rsqrt(_sum_splits(squares + t, T.to(tl.int64), t < T, splits, SPLITS) * inverse_width + norm_eps)
    sums = ()  # type: tl.tuple
    for part in tl.static_range(PARTS):  # before any store, which later loads would have to follow
        rows, real = _part(part, i, j, N)
        sums += (_sum_splits(products + t * M + rows, T.to(tl.int64) * M, real & (t < T), splits, SPLITS),)
    tl.store(kept_rstd + t, rstd, mask=t < T)
    for part in tl.static_range(PARTS):
        rows, real = _part(part, i, j, N)
        inside = real & (t < T)
        m = tl.where(inside, sums[part] * rstd, 0.0)
        z = _logits(m, scale, base, part, rows, real)
        tl.store(kept_m + t * M + rows, m, mask=inside)
        if part == 0:
            tl.store(pre + t * N + j, tl.sigmoid(z) + pre_eps, mask=inside)
        elif part == 1:
            tl.store(post + t * N + j, tl.sigmoid(z) * post_mult, mask=inside)
        else:
            tl.store(comb + (t * N + i) * N + j, normalize(z, None, T, repeat, sinkhorn_eps, N), mask=inside)


@triton.jit(do_not_specialize=["T", "repeat"])
def _mixes_backward(
    kept_m: tl.tensor,
    kept_rstd: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    dpre: tl.tensor,
    dpost: tl.tensor,
    dcomb: tl.tensor,
    divisors: tl.tensor,
    g: tl.tensor,
    shrink: tl.tensor,
    sums: tl.tensor,
    T: tl.tensor,
    repeat: tl.tensor,
    inverse_width: tl.tensor,
    post_mult: tl.tensor,
    sinkhorn_eps: tl.tensor,
    M: tl.constexpr,
    ROWS: tl.constexpr,
    N: tl.constexpr,
    SIDE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """A column of `sums` gets this program's share of dbase, and below it of dscale."""
    t, i, j = coordinates(TOKENS, SIDE)
    column, programs = sums + tl.program_id(0), tl.num_programs(0).to(tl.int64)
    rstd = tl.load(kept_rstd + t, mask=t < T, other=0.0)
    along = tl.zeros((TOKENS, 1, 1), tl.float32)  # dm · m
    for part in tl.static_range(1 if M == N else 3):
        rows, real = _part(part, i, j, N)
        inside = real & (t < T)
        m = tl.load(kept_m + t * M + rows, mask=inside, other=0.0)
        z = _logits(m, scale, base, part, rows, real)
        if part == 0:
            dz = tl.load(dpre + t * N + j, mask=inside, other=0.0) * _slope(z)
        elif part == 1:
            dz = tl.load(dpost + t * N + j, mask=inside, other=0.0) * post_mult * _slope(z)
        else:
            dy = tl.load(dcomb + (t * N + i) * N + j, mask=inside, other=0.0)
            dz = normalize_backward(z, dy, divisors, T, repeat, sinkhorn_eps, N)
        dz, factor = tl.where(inside, dz, 0.0), tl.load(scale + part)
        dscale = tl.sum(tl.sum(dz * m, 2, keep_dims=True), 1, keep_dims=True)
        along += dscale * factor
        store_terms(g + t * (3 * ROWS) + rows, ROWS, dz * factor * rstd, inside)
        tl.store(column + rows * programs, tl.sum(dz, 0, keep_dims=True), mask=real)
        tl.store(column + (M + part) * programs, tl.sum(dscale))
    tl.store(shrink + t, along * rstd * rstd * inverse_width, mask=t < T)
