"""The checked records in which the convolution's arguments travel."""

from typing import NamedTuple

from torch import Tensor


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
    indices: Tensor | None  # (batch,), or (n, J) in a draft
    silu: bool
    null_index: int = -1


def empty_result(x: Tensor, channel_last: bool) -> Tensor:
    batch, C, S = x.shape
    return x.new_empty_strided((batch, C, S), (S * C, 1, C)) if channel_last else x.new_empty(batch, C, S)
