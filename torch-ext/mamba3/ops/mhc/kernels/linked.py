"""`project_backward` with the term of `mhc_post` added, so that the stream's whole gradient is written once.

Each copy's gradient needs all of dout's copies. So a program takes several copies, to load those once, and few tokens.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch
from ..args import Pre
from .streams import load_copies
from .terms import TERMS, load_terms, product, split


class Tiling(NamedTuple):
    tokens: int
    columns: int
    warps: int
    stages: int
    copies: int  # of a program, at most


# Registers limit the copies, whose sums for dfn they hold, and sm_86's 99 KiB of shared memory the rest.
TILINGS = {
    torch.bfloat16: Tiling(16, 64, 4, 3, 4),
    torch.float16: Tiling(16, 64, 4, 3, 4),
    torch.float32: Tiling(16, 64, 4, 3, 2),
}

MIN_TOKENS = 320  # of a program, so that its partial sums stay small beside what it reads
PROGRAMS = 792  # at most: three waves on an H100, whose 132 processors each fit two


def fits(n: int) -> bool:
    """With more copies a tile of g outgrows the stream's, and AMD's GPUs have 64 KiB of shared memory."""
    return n <= 4 and not torch.version.hip


def linked_backward(
    p: Pre,
    pre: Tensor,
    dinput: Tensor,
    g: Tensor,
    shrink: Tensor,
    comb: Tensor,
    dout: Tensor,
    dresidual: Tensor,
    dfn: Tensor,
) -> None:
    """As `project_backward` with one `dinput` (T, h), and with Σ_j comb[i, j] · dout[j] added to dresidual[i]."""
    (T, n, h), M = p.residual.shape, len(p.fn)
    tiling = TILINGS[p.residual.dtype]
    copies = max(k for k in range(1, tiling.copies + 1) if n % k == 0)
    across, tiles = n // copies * cdiv(h, tiling.columns), cdiv(T, tiling.tokens)
    steps = max(MIN_TOKENS // tiling.tokens, cdiv(tiles, max(1, PROGRAMS // across)))
    partial = dfn.new_empty(cdiv(tiles, steps), M, n * h)
    launch(
        _linked_backward,
        len(partial) * across,
        *(p.residual, p.residual.stride(), dinput, dinput.stride(), dout, dout.stride()),
        *(p.fn.contiguous(), pre, comb.contiguous(), g, shrink, dresidual, partial, T, h, steps),
        *(n, M, g.shape[2], TERMS[p.residual.dtype], tiling.tokens, tiling.columns, copies, tiling.stages),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    torch.sum(partial, 0, out=dfn)


@triton.jit(do_not_specialize=["T", "steps"])
def _linked_backward(
    residual: tl.tensor,
    strides: tl.tuple,
    dinput: tl.tensor,
    dinput_strides: tl.tuple,
    dout: tl.tensor,
    dout_strides: tl.tuple,
    fn: tl.tensor,
    pre: tl.tensor,
    comb: tl.tensor,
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
    COPIES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    ORDERS: tl.constexpr = 3 if STREAM_TERMS == 3 else 2  # dresidual is rounded to the stream's dtype
    GROUPS: tl.constexpr = N // COPIES  # the fastest coordinate, so the programs that read the same dout run together
    first, program = (tl.program_id(0) % GROUPS).to(tl.int64) * COPIES, tl.program_id(0) // GROUPS
    across = tl.cdiv(h, COLUMNS)
    part = program // across
    c = (program % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows = tl.arange(0, ROWS)
    places, real = (rows[:, None] * N + first) * h + c, (rows[:, None] < M) & (c < h)
    w = ()  # type: tl.tuple
    totals = ()  # type: tl.tuple
    for k in tl.static_range(COPIES):
        w += (split(tl.load(fn + places + k * h, mask=real, other=0.0), ORDERS),)
        totals += (tl.zeros((ROWS, COLUMNS), tl.float32),)

    for tile in tl.range(part * steps, tl.minimum((part + 1) * steps, tl.cdiv(T, TOKENS)), num_stages=STAGES):
        tokens = tl.arange(0, TOKENS).to(tl.int64) + tl.cast(tile, tl.int64) * TOKENS
        t = tokens[:, None]
        inside = (t < T) & (c < h)
        dy = tl.load(dinput + t * dinput_strides[0] + c * dinput_strides[1], mask=inside, other=0.0).to(tl.float32)
        douts = load_copies(dout, dout_strides, t, c, inside, N)
        factor = tl.load(shrink + t, mask=t < T, other=0.0)
        # g is loaded twice, since Triton does not prefetch a tile that is also used transposed.
        grads = load_terms(g + t * (3 * ROWS) + rows[None, :], ROWS, t < T)
        transposed = load_terms(g + tokens[None, :] * (3 * ROWS) + rows[:, None], ROWS, tokens[None, :] < T)
        added = ()  # type: tl.tuple
        for k in tl.static_range(COPIES):
            i = first + k
            r = tl.load(residual + t * strides[0] + i * strides[1] + c * strides[2], mask=inside, other=0.0)
            weight = tl.load(pre + t * N + i, mask=t < T, other=0.0)
            dr = product(grads, w[k], ORDERS) + weight * dy - factor * r.to(tl.float32)
            for j in tl.static_range(N):
                dr += tl.load(comb + (t * N + i) * N + j, mask=t < T, other=0.0) * douts[j]
            tl.store(dresidual + (t * N + i) * h + c, dr, mask=inside)
            added += (totals[k] + product(transposed, split(r, STREAM_TERMS), 3),)
        totals = added
    for k in tl.static_range(COPIES):
        tl.store(partial + part.to(tl.int64) * (M * N) * h + places + k * h, totals[k], mask=real)
