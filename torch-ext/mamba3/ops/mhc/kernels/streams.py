"""Weighted sums of a token's copies, and their gradients: out[j] = post[j] · x + Σ_i comb[i, j] · residual[i].

There are N copies in and J out. A tile is (TOKENS, COLUMNS) of one copy, and the copies are a tuple of tiles, so a
thread holds the same 8 columns of them all and N need be no power of two.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch


class Tiling(NamedTuple):
    warps: int
    widest: int  # the columns of a tile, at most
    stages: int = 1
    # Given no limit, ptxas saves registers by starting some loads only when others have arrived.
    registers: int | None = 255


FORWARD = Tiling(4, 1024)
BACKWARD = Tiling(4, 1024, 3)  # a program walks along its tokens, so only stages keep enough loads in flight

_SHARED_BYTES = 96 * 1024  # for the tiles of every stage but one; sm_86 and sm_89 have 99 KiB
_PIECE = tl.constexpr(8)  # columns of a thread: 16 bytes of bfloat16


def _tiles(tiling: Tiling, h: int) -> dict[str, Any]:
    """The widest tile that leaves at most an eighth of the threads past h."""
    columns = tiling.widest
    while columns > 64 and -h % columns * 8 > h:
        columns //= 2
    tiles = {"TOKENS": tiling.warps * 32 * _PIECE.value // columns, "COLUMNS": columns, "num_warps": tiling.warps}
    return tiles if torch.version.hip else {**tiles, "maxnreg": tiling.registers}


def _programs(tiles: dict[str, Any], T: int, h: int) -> int:
    return cdiv(T, tiles["TOKENS"]) * cdiv(h, tiles["COLUMNS"])


def expand(hidden: Tensor, n: int, out: Tensor) -> None:
    T, h = hidden.shape
    tiles = _tiles(FORWARD, h)
    launch(_expand, _programs(tiles, T, h), hidden, hidden.stride(), out, T, h, N=n, **tiles)


def expand_backward(dout: Tensor, dhidden: Tensor) -> None:
    gather(dout, dout.new_ones(dout.shape[:2]).float(), dhidden)


def post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, out: Tensor) -> None:
    T, n, h = residual.shape
    tiles = _tiles(FORWARD, h)
    inputs = residual, residual.stride(), comb.contiguous(), x, x.stride(), post.contiguous()
    launch(_mix, _programs(tiles, T, h), *inputs, out, T, h, N=n, J=n, REVERSE=False, **tiles)


def linked_post(x: Tensor, residual: Tensor, weights: Tensor, comb: Tensor, link: Tensor, out: Tensor) -> None:
    post(x, residual, weights, comb, out)


def gather(residual: Tensor, pre: Tensor, out: Tensor) -> None:
    """out = Σ_i pre[i] · residual[i]. It starts with the last tokens, which the kernel before it left in L2."""
    T, n, h = residual.shape
    tiles = _tiles(FORWARD, h)
    inputs = residual, residual.stride(), pre, None, None, None
    launch(_mix, _programs(tiles, T, h), *inputs, out, T, h, N=n, J=1, REVERSE=True, **tiles)


def post_backward(
    x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None, dout: Tensor, *grads: Tensor | None
) -> None:
    T, n, h = residual.shape
    tiles = _tiles(BACKWARD, h)
    stage = tiles["TOKENS"] * tiles["COLUMNS"] * (x.itemsize + n * (residual.itemsize + dout.itemsize))
    stages = min(BACKWARD.stages, 1 + _SHARED_BYTES // stage)
    comb = None if comb is None else comb.contiguous()
    inputs = residual, residual.stride(), comb, x, x.stride(), post.contiguous(), dout, dout.stride()
    launch(_mix_backward, cdiv(T, tiles["TOKENS"]), *inputs, *grads, T, h, n, n, stages, **tiles)


def linked_post_backward(x: Tensor, residual: Tensor, post: Tensor, dout: Tensor, *grads: Tensor) -> None:
    dx, dpost, dcomb = grads
    post_backward(x, residual, post, None, dout, dx, None, dpost, dcomb)


def gather_backward(residual: Tensor, dout: Tensor, dpre: Tensor) -> None:
    """The gradient of `gather`'s weights alone."""
    T, n, h = residual.shape
    tiles = _tiles(BACKWARD, h)
    inputs = residual, residual.stride(), None, None, None, None, dout, dout[:, None].stride()
    launch(
        _mix_backward, cdiv(T, tiles["TOKENS"]), *inputs, None, None, None, dpre, T, h, n, 1, BACKWARD.stages, **tiles
    )


@triton.jit
def _place(program: tl.tensor, h: tl.tensor, TOKENS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    across = tl.cdiv(h, COLUMNS)
    t = (program // across).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    return t, (program % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def load_copies(
    stream: tl.tensor, strides: tl.tuple, t: tl.tensor, c: tl.tensor, inside: tl.tensor, N: tl.constexpr
) -> tl.tuple:
    copies = ()  # type: tl.tuple
    pointers = stream + t * strides[0] + c * strides[2]
    for _ in tl.static_range(N):
        copies += (tl.load(pointers, mask=inside, other=0.0).to(tl.float32),)
        pointers += strides[1]
    return copies


@triton.jit
def _load_mixes(mixes: tl.tensor, t: tl.tensor, T: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values = ()  # type: tl.tuple
    for k in tl.static_range(COUNT):
        values += (tl.load(mixes + tl.minimum(t, T - 1) * COUNT + k),)
    return values


@triton.jit
def _weighted(weights: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr, tiles: tl.tuple) -> tl.tensor:
    total = weights[FIRST] * tiles[0]
    for k in tl.static_range(1, len(tiles)):
        total = tl.fma(weights[FIRST + k * STEP], tiles[k], total)
    return total


@triton.jit
def _add_products(sums: tl.tuple, left: tl.tuple, right: tl.tuple) -> tl.tuple:
    """sums[i · len(right) + j] += left[i] · right[j], over the columns that a thread holds."""
    added = ()  # type: tl.tuple
    for i in tl.static_range(len(left)):
        for j in tl.static_range(len(right)):
            pieces = tl.reshape(left[i] * right[j], (sums[0].shape[0], sums[0].shape[1], _PIECE))
            added += (sums[i * len(right) + j] + tl.sum(pieces, 2),)
    return added


@triton.jit
def _zero_sums(COUNT: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    sums = ()  # type: tl.tuple
    for _ in tl.static_range(COUNT):
        sums += (tl.zeros((TOKENS, COLUMNS // _PIECE), tl.float32),)
    return sums


@triton.jit
def _store_sums(out: tl.tensor, sums: tl.tuple, t: tl.tensor, T: tl.tensor, PADDED: tl.constexpr) -> None:
    k = tl.arange(0, PADDED)[None, :]
    row = tl.zeros((t.shape[0], PADDED), tl.float32)
    for i in tl.static_range(len(sums)):
        row = tl.where(k == i, tl.sum(sums[i], 1)[:, None], row)
    tl.store(out + t * len(sums) + k, row, mask=(t < T) & (k < len(sums)))


@triton.jit(do_not_specialize=["T"])
def _expand(
    hidden: tl.tensor,
    strides: tl.tuple,
    out: tl.tensor,
    T: tl.tensor,
    h: tl.tensor,
    N: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    t, c = _place(tl.program_id(0), h, TOKENS, COLUMNS)
    inside = (t < T) & (c < h)
    tile = tl.load(hidden + t * strides[0] + c * strides[1], mask=inside)
    for j in tl.static_range(N):
        tl.store(out + (t * N + j) * h + c, tile, mask=inside)


@triton.jit(do_not_specialize=["T"])
def _mix(
    residual: tl.tensor,
    residual_strides: tl.tuple,
    comb: tl.tensor,
    x: tl.tensor,
    x_strides: tl.tuple,
    post: tl.tensor,
    out: tl.tensor,
    T: tl.tensor,
    h: tl.tensor,
    N: tl.constexpr,
    J: tl.constexpr,
    REVERSE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program = tl.num_programs(0) - 1 - tl.program_id(0) if REVERSE else tl.program_id(0)
    t, c = _place(program, h, TOKENS, COLUMNS)
    inside = (t < T) & (c < h)
    weights = _load_mixes(comb, t, T, N * J)
    if x is None:
        tiles = load_copies(residual, residual_strides, t, c, inside, N)
    else:
        weights = _load_mixes(post, t, T, J) + weights
        branch = tl.load(x + t * x_strides[0] + c * x_strides[1], mask=inside, other=0.0).to(tl.float32)
        tiles = (branch,) + load_copies(residual, residual_strides, t, c, inside, N)
    for j in tl.static_range(J):
        total = _weighted(weights, j, J, tiles)
        tl.store(out + (t * J + j) * h + c, total, mask=inside)


@triton.jit(do_not_specialize=["T"])
def _mix_backward(
    residual: tl.tensor,
    residual_strides: tl.tuple,
    comb: tl.tensor,
    x: tl.tensor,
    x_strides: tl.tuple,
    post: tl.tensor,
    dout: tl.tensor,
    dout_strides: tl.tuple,
    dx: tl.tensor,
    dresidual: tl.tensor,
    dpost: tl.tensor,
    dcomb: tl.tensor,
    T: tl.tensor,
    h: tl.tensor,
    N: tl.constexpr,
    J: tl.constexpr,
    STAGES: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Without comb it writes no dresidual, and without x as well only dcomb."""
    t = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    comb_sums = _zero_sums(N * J, TOKENS, COLUMNS)
    if x is not None:
        post_sums = _zero_sums(J, TOKENS, COLUMNS)
        posts = _load_mixes(post, t, T, J)
    if comb is not None:
        combs = _load_mixes(comb, t, T, N * J)
    for tile in tl.range(tl.cdiv(h, COLUMNS), num_stages=STAGES):
        c = (tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)
        inside = (t < T) & (c < h)
        grads = load_copies(dout, dout_strides, t, c, inside, J)
        copies = load_copies(residual, residual_strides, t, c, inside, N)
        if x is not None:
            branch = tl.load(x + t * x_strides[0] + c * x_strides[1], mask=inside, other=0.0).to(tl.float32)
            post_sums = _add_products(post_sums, (branch,), grads)
        comb_sums = _add_products(comb_sums, copies, grads)
        if x is not None:
            tl.store(dx + t * h + c, _weighted(posts, 0, 1, grads), mask=inside)
        if comb is not None:
            for i in tl.static_range(N):
                tl.store(dresidual + (t * N + i) * h + c, _weighted(combs, i * J, 1, grads), mask=inside)
    _store_sums(dcomb, comb_sums, t, T, 16 if N * J <= 16 else 64)
    if x is not None:
        _store_sums(dpost, post_sums, t, T, 8)
