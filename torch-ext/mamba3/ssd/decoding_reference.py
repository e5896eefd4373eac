"""The convolution and Mamba-2's single step in plain PyTorch. They share no code with the kernels.

Arithmetic is float64 if any argument is, and float32 otherwise; only the results are rounded.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.precision import wide_dtype


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """The convolution of whole rows, with the same results. The arguments are those of `causal_conv1d_fn`."""
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation must be None, 'silu' or 'swish', got {activation!r}")
    wide, S, W = wide_dtype(x, weight, bias, initial_states), x.shape[2], weight.shape[1]
    before = x.new_zeros(*x.shape[:2], W - 1) if initial_states is None else initial_states
    if before.shape != (*x.shape[:2], W - 1):
        raise ValueError(f"initial_states must have shape {(*x.shape[:2], W - 1)}, got {tuple(before.shape)}")
    history = torch.cat((before.to(wide), x.to(wide)), dim=2)
    out = torch.stack([weight[:, k, None].to(wide) * history[..., k : k + S] for k in range(W)]).sum(0)
    out = out if bias is None else out + bias[:, None].to(wide)
    out = (out if activation is None else F.silu(out)).to(x.dtype)
    if not return_final_states:
        return out
    final = history[..., S:].to(x.dtype)
    return out, final if final_states_out is None else final_states_out.copy_(final)


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    """The convolution of new tokens, in place on the state. The arguments are those of `causal_conv1d_update`."""
    tokens = x[..., None] if x.dim() == 2 else x
    S, L, W = tokens.shape[2], conv_state.shape[2], weight.shape[1]
    if L < W - 1:
        raise ValueError(f"conv_state must hold at least W - 1 = {W - 1} tokens, got shape {tuple(conv_state.shape)}")

    def columns(taken: int) -> Tensor:
        """Where the state's tokens lie, oldest first, once it has taken so many more."""
        first = 0 if cache_seqlens is None else cache_seqlens[:, None, None].long() + taken
        return ((torch.arange(L, device=x.device) + first) % max(L, 1)).expand(conv_state.shape)

    before = conv_state.gather(2, columns(0))
    conv_state.scatter_(2, columns(S), torch.cat((before, tokens.to(before.dtype)), dim=2)[..., S:])
    return causal_conv1d_ref(tokens, weight, bias, before[..., L - (W - 1) :], activation=activation).reshape(x.shape)


def causal_conv1d_varlen_states_ref(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """Each packed sequence's last tokens, one at a time. The arguments are those of `causal_conv1d_varlen_states`."""
    offsets = cu_seqlens.tolist()
    states = x.new_zeros(len(offsets) - 1, state_len, x.shape[1])
    for i, end in enumerate(offsets[1:]):
        kept = min(end - offsets[i], state_len)
        states[i, state_len - kept :] = x[end - kept : end]
    return states.mT


def selective_state_update_ref(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
) -> Tensor:
    """One token, in place on the state. The arguments are those of `selective_state_update`."""
    wide = wide_dtype(state, x, dt, A, B, C, D, z, dt_bias)
    heads = state if state.dim() == 4 else state[:, None]
    batch, H, P, N = heads.shape
    values, steps = x.to(wide).reshape(batch, H, P), dt.to(wide).reshape(batch, H, P)
    steps = steps if dt_bias is None else steps + dt_bias.to(wide)
    steps = F.softplus(steps, threshold=40) if dt_softplus else steps
    B, C = (keys[:, None] if keys.dim() == 2 else keys for keys in (B, C))
    B, C = (keys.to(wide).repeat_interleave(H // keys.shape[1], dim=1)[:, :, None] for keys in (B, C))
    new = (steps[..., None] * A.to(wide)).exp() * heads.to(wide, copy=True) + (steps * values)[..., None] * B
    heads.copy_(new)
    y = (new * C).sum(-1)
    y = y if D is None else y + D.to(wide) * values
    y = y if z is None else y * F.silu(z.to(wide).reshape(batch, H, P))
    return (y if state.dim() == 4 else y[:, 0]).to(x.dtype)
