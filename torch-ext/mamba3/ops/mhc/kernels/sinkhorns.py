"""Sinkhorn's normalisation of tiles (TOKENS, SIDE, SIDE), where SIDE is n rounded up to a power of two."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch

ENTRIES = 64  # of a program's tile. It is one warp, since the rounds are a chain of shuffles that only more warps hide


def tiles(n: int) -> dict[str, Any]:
    side = triton.next_power_of_2(n)
    return {"N": n, "SIDE": side, "TOKENS": ENTRIES // side**2, "num_warps": 1}


def room_for_divisors(like: Tensor, repeat: int) -> Tensor:
    return like.new_empty(len(like), repeat, 2, like.shape[1])


def sinkhorn(x: Tensor, repeat: int, eps: float, out: Tensor) -> None:
    T, options = len(x), tiles(x.shape[1])
    launch(_sinkhorn, cdiv(T, options["TOKENS"]), x.contiguous(), None, None, out, T, repeat, eps, **options)


def sinkhorn_backward(x: Tensor, dout: Tensor, repeat: int, eps: float, dx: Tensor) -> None:
    T, options = len(x), tiles(x.shape[1])
    tensors = x.contiguous(), dout.contiguous(), room_for_divisors(x, repeat), dx
    launch(_sinkhorn, cdiv(T, options["TOKENS"]), *tensors, T, repeat, eps, **options)


@triton.jit
def coordinates(TOKENS: tl.constexpr, SIDE: tl.constexpr) -> tl.tuple:
    """The token, the row and the column, each along its axis."""
    t = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    return t[:, None, None], tl.arange(0, SIDE)[None, :, None], tl.arange(0, SIDE)[None, None, :]


@triton.jit
def _softmax(x: tl.tensor, i: tl.tensor, j: tl.tensor, N: tl.constexpr) -> tl.tensor:
    x = tl.where(j < N, x, float("-inf"))
    e = tl.exp(x - tl.max(x, 2, keep_dims=True))
    return tl.where((i < N) & (j < N), e / tl.sum(e, 2, keep_dims=True), 0.0)


@triton.jit
def normalize(
    x: tl.tensor, divisors: tl.tensor, T: tl.tensor, repeat: tl.tensor, eps: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    """The padding is zero and is divided by one. `divisors`, if given, is (T, repeat, 2, N): rows', then columns'."""
    t, i, j = coordinates(x.shape[0], x.shape[1])
    y = tl.where((i < N) & (j < N), _softmax(x, i, j, N) + eps, 0.0)
    for k in range(repeat):
        rows = tl.where(i < tl.where(k > 0, N, 0), tl.sum(y, 2, keep_dims=True) + eps, 1.0)
        y /= rows
        columns = tl.where(j < N, tl.sum(y, 1, keep_dims=True) + eps, 1.0)
        y /= columns
        if divisors is not None:
            pair = divisors + (t * repeat + k) * (2 * N)
            tl.store(pair + i, rows, mask=(t < T) & (i < N))
            tl.store(pair + N + j, columns, mask=(t < T) & (j < N))
    return y


@triton.jit
def normalize_backward(
    x: tl.tensor, dy: tl.tensor, divisors: tl.tensor, T: tl.tensor, repeat: tl.tensor, eps: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    """Runs the rounds, then undoes them one by one from their divisors."""
    t, i, j = coordinates(x.shape[0], x.shape[1])
    y = normalize(x, divisors, T, repeat, eps, N)
    tl.debug_barrier()  # a thread reads divisors that another stored
    for undone in range(repeat):
        k = repeat - 1 - undone
        pair = divisors + (t * repeat + k) * (2 * N)
        rows = tl.load(pair + i, mask=(t < T) & (i < N), other=1.0)
        columns = tl.load(pair + N + j, mask=(t < T) & (j < N), other=1.0)
        dy = (dy - tl.sum(dy * y, 1, keep_dims=True)) / columns
        y *= columns
        dy = (dy - tl.where(k > 0, tl.sum(dy * y, 2, keep_dims=True), 0.0)) / rows
        y *= rows
    softmax = _softmax(x, i, j, N)
    return softmax * (dy - tl.sum(dy * softmax, 2, keep_dims=True))


@triton.jit(do_not_specialize=["T", "repeat"])
def _sinkhorn(
    x: tl.tensor,
    dout: tl.tensor,
    divisors: tl.tensor,
    result: tl.tensor,
    T: tl.tensor,
    repeat: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    SIDE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """With dout, the result is x's gradient."""
    t, i, j = coordinates(TOKENS, SIDE)
    places, real = (t * N + i) * N + j, (t < T) & (i < N) & (j < N)
    logits = tl.load(x + places, mask=real, other=0.0)
    if dout is None:
        tile = normalize(logits, None, T, repeat, eps, N)
    else:
        tile = normalize_backward(logits, tl.load(dout + places, mask=real, other=0.0), divisors, T, repeat, eps, N)
    tl.store(result + places, tile, mask=real)
