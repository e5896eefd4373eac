"""The convolution's public entries."""

from typing import Any

import torch
from torch import Tensor

from ..._ops import ops
from ..._runtime import opaque
from ..._runtime.dispatch import is_plain
from .. import shapes
from ..pools.checks import check_unexpanded
from ..scan.checks import check_backend, check_seq_idx
from . import operators, portable
from .args import Conv, Update, check_filter, is_silu


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    *,
    backend: str = "auto",
) -> Any:
    """out_t = activation(bias + Σ_k weight[:, W − 1 − k] ⊙ x_{t−k}), with every gradient.

    `x` is (batch, C, S), `weight` (C, W) and `bias` (C,). `activation` is None, "silu" or "swish". A sequence starts
    wherever `seq_idx` (batch, S) changes, and sees zeros before its start. A negative number there is padding, whose
    result and gradients are zero. `initial_states` (batch, C, W − 1) are the tokens before each row's first sequence.
    `backend` is as in `mamba3.forward`.

    Returns out in x's shape, dtype and layout. `return_final_states` adds the last W − 1 inputs of each row's last
    sequence, which go into `final_states_out` (batch, C, W − 1) if that is given. It may be `initial_states`.

    >>> mamba3.ssd.causal_conv1d_fn(torch.ones(1, 1, 5), torch.ones(1, 3))
    tensor([[[1., 2., 3., 3., 3.]]])
    """
    check_backend(backend)
    batch, C, S = shapes.sizes_of("x", x, "batch, C, S")
    device = x.device
    shapes.check("x", x, device, {"batch, C, S": (batch, C, S)})
    states = {"batch, C, W - 1": (batch, C, check_filter(weight, bias, C, device) - 1)}
    shapes.check_optional("initial_states", initial_states, device, states)
    shapes.check_optional("final_states_out", final_states_out, device, states)
    if final_states_out is not None:
        check_unexpanded("final_states_out", final_states_out)
    if seq_idx is not None:
        check_seq_idx(seq_idx, batch, S, device, "x")
    channel_last = False
    if x.stride(1) == 1 or x.stride(2) != 1:  # a branch, so that symbolic strides give a plain bool
        channel_last = True
    c = Conv(x, weight, bias, initial_states, seq_idx, is_silu(activation), channel_last)
    watched = opaque.needs_operator("causal_conv1d_fn", c[:5])
    out = ops.conv_forward.default(*c, backend) if watched else operators.forward(c, backend)
    if not return_final_states:
        return out
    final = portable.final_states(c)
    return out, final if final_states_out is None else final_states_out.copy_(final)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """`causal_conv1d_fn` of new tokens, which it appends to `conv_state` in place. It is not differentiable.

    `x` is (batch, C) or (batch, C, S), and `conv_state` (batch, C, L) holds the last L ≥ W − 1 tokens. `weight`,
    `bias`, `activation` and `backend` are as in that function. With `cache_seqlens` (batch,) the state is a ring, whose
    column `cache_seqlens` mod L takes the first new token. With `conv_state_indices` (batch,) it is a pool of any size,
    in which each sequence has its own slot. A negative one is padding: no slot changes, and that sequence's result is
    zero. Returns the result in x's shape and dtype.
    """
    check_backend(backend)
    single = isinstance(x, Tensor) and x.dim() == 2
    tokens = x[..., None] if single else x
    batch, C, S = shapes.sizes_of("x", tokens, "batch, C, S")
    slots, _, L = shapes.sizes_of("conv_state", conv_state, "batch, C, L")
    device = x.device
    shapes.check("x", tokens, device, {"batch, C, S": (batch, C, S)})
    W = check_filter(weight, bias, C, device)
    pool = {"batch, C, L": (batch, C, L)} if conv_state_indices is None else {"slots, C, L": (slots, C, L)}
    shapes.check("conv_state", conv_state, device, pool)
    if L < W - 1:
        raise ValueError(f"conv_state must hold at least W - 1 = {W - 1} tokens, got shape {tuple(conv_state.shape)}")
    check_unexpanded("conv_state", conv_state)
    shapes.check_per_sequence("cache_seqlens", cache_seqlens, batch, device)
    shapes.check_per_sequence("conv_state_indices", conv_state_indices, batch, device)
    u = Update(tokens, conv_state, weight, bias, cache_seqlens, conv_state_indices, is_silu(activation))
    with torch.no_grad():
        out = operators.update(u, backend) if is_plain(u[:6]) else ops.conv_update.default(*u, backend)
    return out[..., 0] if single else out
