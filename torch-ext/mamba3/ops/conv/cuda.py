"""The convolution on the compiled CUDA kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime import compiled
from ..._runtime.notices import warn_slower
from .args import Conv, Update, empty_result

_MAX_WIDTH = 4
_MAX_SIZE = 2**28  # so that tokens, and offsets in the weight, fit in 32 bits


def refusal(x: Tensor, weight: Tensor, *others: Tensor | None) -> str | None:
    """Why the kernels cannot serve this call, or None."""
    if reason := compiled.unavailable(x.device):
        return reason
    if any(t is not None and t.dtype is torch.float64 for t in (x, weight, *others)):
        return "the CUDA convolution takes nothing in float64"
    if weight.shape[1] > _MAX_WIDTH:
        return f"the CUDA convolution needs W ≤ {_MAX_WIDTH}, got W = {weight.shape[1]}"
    return "the CUDA convolution needs C and S under 2²⁸" if max(x.shape[1:]) >= _MAX_SIZE else None


def forward(c: Conv, out: Tensor) -> None:
    if not _moves_in_packs(c.x, c.channel_last):
        warn_slower(
            "the convolution moves x by the element, unless its tokens are contiguous and 16-byte aligned, or its "
            "channels are contiguous and aligned as in a contiguous tensor"
        )
    compiled.launch("cuda_conv_forward", out, *_arguments(c), out)


def backward(c: Conv, dout: Tensor, grads: Sequence[Tensor | None]) -> None:
    if not _moves_in_packs(dout, c.channel_last) and _moves_in_packs(c.x, c.channel_last):
        dout = empty_result(c.x, c.channel_last).copy_(dout)
    compiled.launch("cuda_conv_backward", dout, *_arguments(c), dout, *grads)


def update(u: Update, out: Tensor) -> None:
    compiled.launch("cuda_conv_update", out, u.x, u.state, *_filter(u), u.lengths, u.indices, out)
    torch.autograd.graph.increment_version(u.state)  # so that a backward which saved the old state raises


def _filter(given: Conv | Update) -> tuple[Tensor, Tensor | None, bool]:
    return given.weight.contiguous(), None if given.bias is None else given.bias.contiguous(), given.silu


def _arguments(c: Conv) -> tuple[Any, ...]:
    return c.x, *_filter(c), c.initial, c.seq_idx, c.channel_last


def _moves_in_packs(x: Tensor, channel_last: bool) -> bool:
    """Whether x is laid out like the result, but for gaps of 16 bytes."""
    (batch, C, S), (row, channel, token) = x.shape, x.stride()
    if channel_last:
        step, gaps = channel, [C, row * (batch > 1), token * (S > 1)]
    else:
        step, gaps = token, [(row - C * S) * (batch > 1), (channel - S) * (C > 1)]
    return step == 1 and math.gcd(x.data_ptr(), math.gcd(*gaps) * x.element_size()) % 16 == 0
