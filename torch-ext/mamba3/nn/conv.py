"""The short convolution of Mamba2 and MHA, over rows or packed sequences, with or without a state."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._runtime.op import needs_gradient
from ..ops.conv.api import causal_conv1d_fn, causal_conv1d_update
from ..ops.packing import as_seq_idx, sequence_of
from ..ops.pools.api import read_rows, write_rows
from .block import Device


class CausalConv1d(nn.Conv1d):
    """A depthwise `Conv1d`'s parameters, applied causally along the tokens. `spread` bounds the initial weights."""

    def __init__(
        self,
        channels: int,
        width: int,
        bias: bool,
        activation: str | None,
        spread: float | None,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        self.activation, self.spread = activation, spread  # the constructor resets the parameters
        super().__init__(channels, channels, width, 1, width - 1, 1, channels, bias, device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.spread is not None:
            nn.init.uniform_(self.weight, -self.spread, self.spread)

    def forward(
        self,
        x: Tensor,
        *,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        state: Tensor | None = None,
        indices: Tensor | None = None,
        backend: str = "auto",
    ) -> Tensor:
        """(B, S, C) -> the same. `state` (slots, C, W) holds each slot's last W inputs, and is updated in place."""
        S, W = x.shape[1], self.weight.shape[2]
        weight, bias, activation = self.weight[:, 0], self.bias, self.activation

        def convolve(x: Tensor, seq_idx: Tensor | None = None) -> Tensor:
            return causal_conv1d_fn(x.mT, weight, bias, seq_idx, activation=activation, backend=backend).mT

        if state is None:
            return convolve(x, seq_idx if cu_seqlens is None else as_seq_idx(cu_seqlens, S))
        if S == 1 and seq_idx is None and cu_seqlens is None and not needs_gradient((x, weight, bias)):
            return causal_conv1d_update(x[:, 0], state, weight, bias, activation, None, indices, backend=backend)[
                :, None
            ]

        before = read_rows(state, indices).to(x.dtype)
        if cu_seqlens is not None:
            history, tokens, last = _behind_states(x[0], before.mT, cu_seqlens)
            write_rows(state, indices, history[last].mT)
            return convolve(history[None]).index_select(1, tokens)
        y, final = causal_conv1d_fn(
            x.mT, weight, bias, seq_idx, before[..., 1:], True, None, activation, backend=backend
        )
        # The oldest column is there for the layout of `mamba_ssm`: nothing reads it.
        after = torch.cat((before, x[:, -W:].mT), dim=2)[..., -W:] if seq_idx is None else pad(final, (1, 0))
        write_rows(state, indices, after)
        return y.mT


def zero_conv_state(rows: int, channels: int, width: int, device: Device, dtype: torch.dtype) -> Tensor:
    """(rows, channels, width), channel-last like the tokens."""
    return torch.zeros(rows, width, channels, device=device, dtype=dtype).mT


def _behind_states(x: Tensor, states: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x (S, C) with each sequence's state (n, W, C) in front of it, so that one plain convolution serves them all.

    Also returns where the tokens are in it, (S,), and where each sequence's last W are, (n, W).
    """
    (S, C), (n, W, _), device = x.shape, states.shape, x.device
    tokens = torch.arange(S, device=device) + (sequence_of(cu_seqlens, S) + 1).clamp(max=n) * W
    shifts = torch.arange(n * W, device=device).view(n, W)
    history = x.new_empty(S + n * W, C).index_copy_(0, tokens, x)
    history.index_copy_(0, (cu_seqlens[:-1, None] + shifts).flatten(), states.flatten(0, 1))
    return history, tokens, cu_seqlens[1:, None] + shifts
