"""The convolution on the compiled CUDA kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime import compiled
from ..._runtime.warnings import warn_slower
from .args import Conv, Update, empty_result

_MAX_WIDTH = 4
_MAX_SIZE = 2**28  # so that tokens, and offsets in the weight, fit in 32 bits


def refusal(call: Conv | Update, state: Tensor | None) -> str | None:
    (_, C, S), W = call.x.shape, call.weight.shape[1]
    if torch.float64 in [t.dtype for t in (call.x, call.weight, call.bias, state) if t is not None]:
        return "the CUDA convolution takes nothing in float64"
    if W > _MAX_WIDTH:
        return f"the CUDA convolution needs W ≤ {_MAX_WIDTH}, got W = {W}"
    return "the CUDA convolution needs C and S under 2²⁸" if C >= _MAX_SIZE or S >= _MAX_SIZE else None


def forward(c: Conv, out: Tensor) -> None:
    if not _is_vectorizable(c.x, c.channel_last):
        warn_slower(
            "the convolution moves x by the element, unless its tokens are contiguous and 16-byte aligned, or its "
            "channels are contiguous and aligned as in a contiguous tensor"
        )
    compiled.launch("cuda_conv_forward", out, *_arguments(c), out)


def backward(c: Conv, dout: Tensor, grads: Sequence[Tensor | None]) -> None:
    if not _is_vectorizable(dout, c.channel_last) and _is_vectorizable(c.x, c.channel_last):
        dout = empty_result(c.x, c.channel_last).copy_(dout)
    compiled.launch("cuda_conv_backward", dout, *_arguments(c), dout, *grads)


def update(u: Update, out: Tensor) -> None:
    compiled.launch("cuda_conv_update", out, u.x, u.state, *_filter(u), u.lengths, u.indices, u.null_index, out)


def draft_refusal(u: Update) -> str | None:
    L = u.state.shape[2]
    return (
        f"the CUDA convolution's draft needs L ≤ {_MAX_WIDTH}, got L = {L}" if L > _MAX_WIDTH else refusal(u, u.state)
    )


def draft(u: Update, cu_seqlens: Tensor | None, num_accepted: Tensor | None, out: Tensor) -> None:
    update = u.x, u.state, *_filter(u), None, u.indices, u.null_index, out
    compiled.launch("cuda_conv_draft", out, *update, cu_seqlens, num_accepted)


def _filter(call: Conv | Update) -> tuple[Tensor, Tensor | None, bool]:
    return call.weight.contiguous(), None if call.bias is None else call.bias.contiguous(), call.silu


def _arguments(c: Conv) -> tuple[Any, ...]:
    return c.x, *_filter(c), c.initial, c.seq_idx, c.channel_last


def _is_vectorizable(x: Tensor, channel_last: bool) -> bool:
    """Whether x is laid out like the result, but for gaps of 16 bytes."""
    (batch, C, S), (row, channel, token) = x.shape, x.stride()
    if channel_last:
        step, gaps = channel, [C, row * (batch > 1), token * (S > 1)]
    else:
        step, gaps = token, [(row - C * S) * (batch > 1), (channel - S) * (C > 1)]
    return step == 1 and math.gcd(x.data_ptr(), math.gcd(*gaps) * x.element_size()) % 16 == 0
