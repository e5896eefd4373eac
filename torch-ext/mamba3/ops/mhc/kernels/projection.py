"""The product fn r with the sum of r², and the gradients of the stream and of fn."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch
from ..args import Pre
from .terms import TERMS, load_terms, product, split, store_terms


class Tiling(NamedTuple):
    tokens: int
    columns: int
    warps: int
    stages: int
    paired: bool = False  # fn's two lower terms make one product, with a bfloat16 stream


# Each tile of tokens reads fn's terms from L2, so a tall one reads the least. Two programs fit an H100's processor.
FORWARD = Tiling(128, 64, 8, 3)
BACKWARD = Tiling(64, 64, 4, 3)
# One program fills a processor that has 227 KiB of shared memory, and reads a wide stream in longer runs.
WIDE_FORWARD, WIDE_STREAM, WIDE_SHARED_BYTES = Tiling(128, 128, 8, 4, True), 4096, 227 * 1024
# For terms of the stream, for n > 4, and for the 64 KiB of shared memory of AMD's GPUs.
SMALL_FORWARD = Tiling(64, 64, 4, 2)
SMALL_BACKWARD = Tiling(32, 64, 4, 2)

MIN_STEPS = 10  # tiles of a program, so that its partial sums stay small beside what it reads
MAX_SPLITS = 4  # of the forward's sum; the next kernel reads them one by one
BACKWARD_PROGRAMS = 1584  # several waves on the largest GPUs
_ROWS = 32  # of fn in a forward program
_VECTOR_WIDTH = 16  # with another h, Triton loads by the element, and a paired product would spill
_SPLIT_BLOCK = 1024


def padded_rows(M: int) -> int:
    return max(16, triton.next_power_of_2(M))


def _forward_tiling(stream: Tensor) -> Tiling:
    """It does not depend on the number of tokens, so neither do a token's bits."""
    if stream.dtype != torch.bfloat16 or torch.version.hip:
        return SMALL_FORWARD
    if not stream.is_cuda or stream.shape[2] < WIDE_STREAM:
        return FORWARD
    room = torch.cuda.get_device_properties(stream.device).shared_memory_per_block_optin  # type: ignore[attr-defined]
    return WIDE_FORWARD if room >= WIDE_SHARED_BYTES else FORWARD


def project(p: Pre) -> tuple[Tensor, Tensor]:
    """Partial sums of fn r, (splits, T, M), and of r², (splits, T)."""
    (T, n, h), M = p.residual.shape, len(p.fn)
    terms = p.fn.new_empty(M, 3, n * h, dtype=torch.bfloat16)
    launch(_split_rows, M * cdiv(n * h, _SPLIT_BLOCK), p.fn.contiguous(), terms, n * h, BLOCK=_SPLIT_BLOCK)

    tiling = _forward_tiling(p.residual)
    tiles, rows = n * cdiv(h, tiling.columns), min(_ROWS, padded_rows(M))
    steps = max(MIN_STEPS, cdiv(tiles, MAX_SPLITS))
    splits = cdiv(tiles, steps)
    products, squares = p.fn.new_empty(splits, T, M), p.fn.new_empty(splits, T)
    launch(
        _project,
        cdiv(T, tiling.tokens) * splits * cdiv(M, rows),
        *(p.residual, p.residual.stride(), terms, products, squares, T, h, splits, steps),
        *(n, M, rows, TERMS[p.residual.dtype], tiling.tokens, tiling.columns),
        PAIRED=tiling.paired and h % _VECTOR_WIDTH == 0,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return products, squares


def project_backward(
    p: Pre, pre: Tensor, dinput: Tensor, g: Tensor, shrink: Tensor, dresidual: Tensor, dfn: Tensor
) -> None:
    """dresidual[i] = pre[i] · dinput[i] + (g fn)[i] − shrink · residual[i], and dfn = gᵀ r.

    g, the gradient of fn r, comes as terms: (T, 3, padded rows). `dinput` is (T, n, h), and may be `dresidual`.
    """
    (T, n, h), M = p.residual.shape, len(p.fn)
    small = p.residual.dtype != torch.bfloat16 or M > _ROWS or torch.version.hip
    tiling = SMALL_BACKWARD if small else BACKWARD
    across, tiles = n * cdiv(h, tiling.columns), cdiv(T, tiling.tokens)
    steps = max(MIN_STEPS, cdiv(tiles, cdiv(BACKWARD_PROGRAMS, across)))
    partial = dfn.new_empty(cdiv(tiles, steps), M, n * h)
    launch(
        _project_backward,
        len(partial) * across,
        *(p.residual, p.residual.stride(), dinput, dinput.stride(), p.fn.contiguous(), pre, g, shrink),
        *(dresidual, partial, T, h, steps),
        *(n, M, g.shape[2], TERMS[p.residual.dtype], tiling.tokens, tiling.columns, tiling.stages),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    torch.sum(partial, 0, out=dfn)


@triton.jit
def _split_rows(fn: tl.tensor, terms: tl.tensor, K: tl.tensor, BLOCK: tl.constexpr) -> None:
    across = tl.cdiv(K, BLOCK)
    row = (tl.program_id(0) // across).to(tl.int64)
    k = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    store_terms(terms + row * 3 * K + k, K, tl.load(fn + row * K + k, mask=k < K), k < K)


@triton.jit(do_not_specialize=["T", "splits", "steps"])
def _project(
    residual: tl.tensor,
    strides: tl.tuple,
    terms: tl.tensor,
    products: tl.tensor,
    squares: tl.tensor,
    T: tl.tensor,
    h: tl.tensor,
    splits: tl.tensor,
    steps: tl.tensor,
    N: tl.constexpr,
    M: tl.constexpr,
    ROWS: tl.constexpr,
    STREAM_TERMS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAIRED: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = (M + ROWS - 1) // ROWS
    group, program = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS
    part, across = program % splits, tl.cdiv(h, COLUMNS)
    t = (program // splits).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    rows = group * ROWS + tl.arange(0, ROWS)
    columns, pairs = tl.arange(0, COLUMNS), tl.arange(0, 2 * ROWS)
    pair_rows = group * ROWS + pairs % ROWS
    tokens = residual + t[:, None] * strides[0] + columns[None, :].to(tl.int64) * strides[2]
    weights = terms + rows[None, :].to(tl.int64) * (3 * N) * h + columns[:, None]
    lower_weights = terms + (pair_rows * 3 + 1 + pairs // ROWS)[None, :].to(tl.int64) * N * h + columns[:, None]

    total, squared = tl.zeros((TOKENS, ROWS), tl.float32), tl.zeros((TOKENS, COLUMNS), tl.float32)
    lower = tl.zeros((TOKENS, 2 * ROWS), tl.float32)
    for tile in range(part * steps, tl.minimum((part + 1) * steps, N * across)):
        i, c = tl.cast(tile // across, tl.int64), tile % across * COLUMNS
        real = columns < h - c
        r = tl.load(
            tokens + (i * strides[1] + tl.cast(c, tl.int64) * strides[2]), (t < T)[:, None] & real[None, :], other=0.0
        )
        k, inside = i * h + c, real[:, None] & (rows < M)[None, :]
        if PAIRED:
            # Two products read the tile of r from shared memory, not three. The lower terms are too small for the
            # tensor cores' truncation to matter. Their product must come first: left running past the end of the
            # loop's body, as Triton 3.6 would leave it, it reads a tile that the next load overwrites.
            lower = tl.dot(r, tl.load(lower_weights + k, real[:, None] & (pair_rows < M)[None, :], other=0.0), lower)
            squared += r.to(tl.float32) * r.to(tl.float32)
            total -= tl.dot(r, tl.load(weights + k, inside, other=0.0))  # Triton would fold a sum into the product
        else:
            w = load_terms(weights + k, N * h, inside)
            squared += r.to(tl.float32) * r.to(tl.float32)
            total += product(split(r, STREAM_TERMS), w, 3)
    if PAIRED:
        total = tl.sum(tl.reshape(lower, (TOKENS, 2, ROWS)), 1) - total

    places = part.to(tl.int64) * T + t
    tl.store(products + places[:, None] * M + rows[None, :], total, mask=(t < T)[:, None] & (rows < M)[None, :])
    tl.store(squares + places, tl.sum(squared, 1), mask=t < tl.where(group == 0, T, 0))


@triton.jit(do_not_specialize=["T", "steps"])
def _project_backward(
    residual: tl.tensor,
    strides: tl.tuple,
    dinput: tl.tensor,
    dinput_strides: tl.tuple,
    fn: tl.tensor,
    pre: tl.tensor,
    g: tl.tensor,
    shrink: tl.tensor,
    dresidual: tl.tensor,
    partial: tl.tensor,
    T: tl.tensor,
    h: tl.tensor,
    steps: tl.tensor,
    N: tl.constexpr,
    M: tl.constexpr,
    ROWS: tl.constexpr,
    STREAM_TERMS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    # The copy is the fastest coordinate, so the programs that read the same dinput run together.
    ORDERS: tl.constexpr = 3 if STREAM_TERMS == 3 else 2  # dresidual is rounded to the stream's dtype
    i, program, across = (tl.program_id(0) % N).to(tl.int64), tl.program_id(0) // N, tl.cdiv(h, COLUMNS)
    part = program // across
    c = (program % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows = tl.arange(0, ROWS)
    places, real = (rows[:, None] * N + i) * h + c, (rows[:, None] < M) & (c < h)
    w = split(tl.load(fn + places, mask=real, other=0.0), ORDERS)

    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    # Stages given to the loop also prefetch the loads that feed no product.
    for tile in tl.range(part * steps, tl.minimum((part + 1) * steps, tl.cdiv(T, TOKENS)), num_stages=STAGES):
        t = (tl.arange(0, TOKENS).to(tl.int64) + tl.cast(tile, tl.int64) * TOKENS)[:, None]
        inside = (t < T) & (c < h)
        r = tl.load(residual + t * strides[0] + i * strides[1] + c * strides[2], mask=inside, other=0.0)
        offsets = t * dinput_strides[0] + i * dinput_strides[1] + c * dinput_strides[2]
        dy = tl.load(dinput + offsets, mask=inside, other=0.0)
        grads = load_terms(g + t * (3 * ROWS) + rows[None, :], ROWS, t < T)
        weight, factor = tl.load(pre + t * N + i, mask=t < T, other=0.0), tl.load(shrink + t, mask=t < T, other=0.0)
        dr = product(grads, w, ORDERS) + (weight * dy.to(tl.float32) - factor * r.to(tl.float32))
        tl.store(dresidual + (t * N + i) * h + c, dr, mask=inside)
        total += product(split(tl.trans(r), STREAM_TERMS), grads, 3)
    tl.store(partial + part.to(tl.int64) * (M * N) * h + places, tl.trans(total), mask=real)
