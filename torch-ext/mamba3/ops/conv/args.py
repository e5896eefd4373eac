"""The checked records in which the convolution's arguments travel."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import shapes


class Conv(NamedTuple):
    x: Tensor  # (batch, C, S)
    weight: Tensor  # (C, W); the last column belongs to the present token
    bias: Tensor | None  # (C,)
    initial: Tensor | None  # (batch, C, W - 1)
    seq_idx: Tensor | None  # (batch, S)
    silu: bool
    channel_last: bool  # the layout of the result and of x's gradient


class Update(NamedTuple):
    x: Tensor  # (batch, C, S)
    state: Tensor  # (slots, C, L)
    weight: Tensor
    bias: Tensor | None
    lengths: Tensor | None  # (batch,); with it the state is a ring
    indices: Tensor | None  # (batch,)
    silu: bool


def empty_result(x: Tensor, channel_last: bool) -> Tensor:
    batch, C, S = x.shape
    return x.new_empty_strided((batch, C, S), (S * C, 1, C)) if channel_last else x.new_empty(batch, C, S)


def empty_gradients(c: Conv, dx: Tensor | None = None) -> list[Tensor | None]:
    """Room for the gradients of x, unless that is given, and of the weight, the bias and the initial state."""
    others = [None if t is None else t.new_empty(t.shape) for t in (c.weight, c.bias, c.initial)]
    return [empty_result(c.x, c.channel_last) if dx is None else dx, *others]


def is_silu(activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation must be None, 'silu' or 'swish', got {activation!r}")
    return activation is not None


def check_filter(weight: Tensor, bias: Tensor | None, C: int, device: torch.device, prefix: str = "") -> int:
    """Returns W."""
    _, W = shapes.sizes_of(prefix + "weight", weight, "C, W")
    shapes.check(prefix + "weight", weight, device, {"C, W": (C, W)})
    if W == 0:
        raise ValueError(f"{prefix}weight must have W ≥ 1, got shape {tuple(weight.shape)}")
    shapes.check_optional(prefix + "bias", bias, device, {"C,": (C,)})
    return W
