"""The product: spans of K are cut into digits, panels of rows give terms, and the terms are folded into bins."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch
from .. import format
from ..format import State, new_state
from . import terms as products
from .bins import BIN_BITS, FLAG_BITS, FLAGS, load_raised, rounded, spread, store_bins
from .digits import cut

ORIGIN = tl.constexpr(format.ORIGIN)
TERM_POSITION = tl.constexpr(format.TERM_POSITION)

TERMS = 2**25  # held at once, 256 MiB; with fewer, the last wave of each launch counts for more
MIN_SPAN = 8  # blocks; each further span reads and writes the state, which costs as much as 3.5 blocks' terms
MAX_SPAN = 256  # blocks; one program folds a span's terms in turn
FOLD_ROWS, FOLD_COLUMNS = 4, 64  # two results a thread


def gemm(x: Tensor, w: Tensor) -> Tensor:
    y = x.new_empty((x.shape[0], w.shape[0]), dtype=torch.float64)
    one_span = x.shape[1] <= _span(x, w) * format.BLOCK
    _accumulate(x, w, None if one_span else new_state(y, *y.shape), y)
    return y


def partial(x: Tensor, w: Tensor) -> State:
    state = new_state(x, x.shape[0], w.shape[0])
    _accumulate(x, w, state, None)
    return state


def _span(x: Tensor, w: Tensor) -> int:
    """In blocks. Few results take long spans, which fill the GPU, as far as their digits stay near the terms' size."""
    (M, K), N = x.shape, w.shape[0]
    fitting = TERMS // (M * N + (M + N) * format.BLOCK)
    return min(max(fitting, MIN_SPAN), MAX_SPAN, cdiv(K, format.BLOCK))


def _accumulate(x: Tensor, w: Tensor, state: State | None, y: Tensor | None) -> None:
    """Spans pass their sum on in `state`. The last one writes y instead, if there is one."""
    (M, K), N = x.shape, w.shape[0]
    tiles, span = products.tiles_for(x.device), _span(x, w)
    height = max(TERMS // (span * cdiv(N, tiles.columns) * tiles.columns * tiles.rows), 1) * tiles.rows
    for start in range(0, K, span * format.BLOCK):
        end = start + span * format.BLOCK
        x_factor, w_factor = cut(x[:, start:end], tiles.step), cut(w[:, start:end], tiles.step)
        for top in range(0, M, height):
            rows = slice(top, top + height)
            panel = x_factor.rows(rows)
            terms = products.multiply(panel, w_factor, tiles)
            bins, tags = (None, None) if state is None else (part[rows] for part in state)
            result = y[rows] if y is not None and end >= K else None
            programs = cdiv(terms.shape[1], FOLD_ROWS) * cdiv(N, FOLD_COLUMNS)
            tensors = (terms, panel.scales, w_factor.scales, bins, tags, result)
            launch(_fold, programs, *tensors, *terms.shape, M, N, start > 0, FOLD_ROWS, FOLD_COLUMNS, fuse=False)
            del terms, tensors, panel  # so that the next allocations take their place
        del x_factor, w_factor


# Knowing that N or the pitch is even, Triton would load terms in pairs and pass every shift through shared memory.
@triton.jit(do_not_specialize=["x_scales", "blocks", "M", "pitch", "x_stride", "N"])
def _fold(
    terms: tl.tensor,
    x_scales: tl.tensor,
    w_scales: tl.tensor,
    bins: tl.tensor,
    tags: tl.tensor,
    y: tl.tensor,
    blocks: tl.tensor,
    M: tl.tensor,
    pitch: tl.tensor,
    x_stride: tl.tensor,
    N: tl.tensor,
    RESUME: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(N, COLUMNS)
    m = ((tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    n = ((tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    index, mask = m * N + n, (m < M) & (n < N)

    # The level depends on the scales alone, so it is known before the first term, and the bins never move.
    highest = tl.zeros((ROWS, COLUMNS), tl.int32)
    for block in range(blocks):
        highest = tl.maximum(highest, _position(x_scales, w_scales, block, m, n, M, N, x_stride))
    level, flags = highest // BIN_BITS, tl.zeros_like(highest)
    if RESUME:
        flags = tl.load(tags + index, mask=mask, other=0)
        level = tl.maximum(level, flags >> FLAG_BITS)
        low, middle, high = load_raised(bins, index, level - (flags >> FLAG_BITS), mask)
    else:
        low = tl.zeros((ROWS, COLUMNS), tl.int64)
        middle, high = low, low

    for block in range(blocks):
        term = tl.load(terms + (tl.cast(block, tl.int64) * M + m) * pitch + n, mask=mask, other=0)
        shift = _position(x_scales, w_scales, block, m, n, M, N, x_stride) - level * BIN_BITS
        a, b, c = spread(tl.abs(term >> FLAG_BITS), term < 0, shift)
        low, middle, high = low + a, middle + b, high + c
        flags |= term.to(tl.int32)

    if y is not None:
        tl.store(y + index, rounded(low, middle, high, level * BIN_BITS - ORIGIN, flags), mask=mask)
    else:
        tl.debug_barrier()  # a thread may overwrite what another one loaded
        store_bins(bins, index, low, middle, high, mask)
        tl.store(tags + index, level << FLAG_BITS | flags & FLAGS, mask=mask)


@triton.jit
def _position(
    x_scales: tl.tensor,
    w_scales: tl.tensor,
    block: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    x_stride: tl.tensor,
) -> tl.tensor:
    ex = tl.load(x_scales + tl.cast(block, tl.int64) * x_stride + m, mask=m < M, other=0)
    return ex + TERM_POSITION + tl.load(w_scales + tl.cast(block, tl.int64) * N + n, mask=n < N, other=0)
