"""A pool with delayed writes on the compiled CUDA kernels."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..._runtime import compiled
from .args import Place
from .pages import Layout, round_up

_SHARED_BYTES = 99 * 1024  # what every card has
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


def refusal(place: Place, layout: Layout, tokens: int = 1) -> str | None:
    """Why the kernels cannot serve a call with up to `tokens` a sequence, or None."""
    for x in place.pool:
        slot, head, word = x.stride()
        if word != 1 or math.gcd(x.data_ptr() // 4, slot, head) % 4 != 0:
            return "the CUDA kernels need the rows of a DelayedPool's tensors to be contiguous and 16-byte aligned"
    return size_refusal(layout, tokens)


@functools.cache
def size_refusal(layout: Layout, tokens: int = 1) -> str | None:
    P, N, R, _, window, *_ = layout
    if P % 16 != 0 or N % 16 != 0 or N > 256 or R > 8:
        sizes = f"P = {P}, N = {N} and R = {R}"
        return f"the CUDA kernels need a DelayedPool's P and N to be multiples of 16, N ≤ 256 and R ≤ 8, got {sizes}"
    if (needed := _shared_bytes(layout, tokens)) > _SHARED_BYTES:
        sizes = f"P = {P}, N = {N}, R = {R}, a window of {window} and a draft of {tokens}"
        return f"the CUDA kernels keep a DelayedPool's head in 99 KiB, but {sizes} take {math.ceil(needed / 1024)}"
    return None


def _shared_bytes(layout: Layout, tokens: int) -> int:
    """That of StepLayout in kernel-src/delayed/tokens.cuh."""
    P, N, _, Na, window, dtype, *_ = layout
    entries, ranks, columns = window + 1, layout.ranks, tokens * layout.ranks
    keys = (entries * ranks + columns) * (N + 8) + columns * ranks * (round_up(entries, 16) + 8)
    values = entries * (P + 8) + tokens * P
    floats = 3 * ranks * P + tokens * (2 * round_up(Na, 4) + 32) + 4 * round_up(columns, 8)
    floats += 4 * entries + round_up(Na, 4)
    return 2 * P * N + keys * layout.key_dtype.itemsize + values * dtype.itemsize + 4 * floats


def step(kernel: str, place: Place, layout: Layout, y: Tensor, *tokens: Any) -> None:
    longest = min(y.shape[1], place.most_tokens(layout))
    options = place.cu_seqlens, place.num_accepted, longest, place.early
    compiled.launch(kernel, y, *_pool(place, layout), *options, y, *tokens)


def move(place: Place, layout: Layout, state: tuple[Tensor | None, ...], into_pool: bool) -> None:
    compiled.launch("cuda_move_delayed", place.pages, *_pool(place, layout), *state, into_pool)


def _pool(place: Place, layout: Layout) -> tuple[Any, ...]:
    sizes = layout.P, layout.N, layout.R, layout.Na, layout.window
    return *place.pool, *sizes, _DTYPES[layout.dtype], layout.lossless, layout.seed, place.indices, place.null_index
