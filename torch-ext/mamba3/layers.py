"""Stateless layers for `kernels.kernelize`, which grafts their `forward` onto a model's own modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import ssd
from ._runtime.op import needs_gradient
from .nn import functional
from .ops.mamba2_steps import NO_LIMIT
from .ops.scan import api, upstream
from .ops.scan.state import State
from .ops.step import api as decode
from .ops.step.upstream import mamba3_siso_step
from .ssd import keywords

__all__ = [
    "Mamba3",
    "Mamba3Scan",
    "Mamba3Step",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "mamba3_siso_combined",
    "mamba_chunk_scan_combined",
    "mamba_split_conv1d_scan_combined",
    "selective_state_update",
]


class Mamba3(nn.Module):
    """For a module with the parameters of `mamba_ssm`'s Mamba3, and these of its attributes."""

    d_model: int
    d_state: int
    headdim: int
    nheads: int
    num_bc_heads: int
    num_rope_angles: int
    mimo_rank: int
    is_mimo: bool
    is_outproj_norm: bool
    A_floor: float
    chunk_size: int
    layer_idx: int | None

    has_backward = True
    can_torch_compile = True

    def forward(
        self, u: Tensor, seq_idx: Tensor | None = None, cu_seqlens: Tensor | None = None, inference_params: Any = None
    ) -> Tensor:
        """The arguments are those of `Mamba3.forward`. Returns (B, S, d_model)."""
        return functional.mix(self, u, seq_idx, cu_seqlens, inference_params)


class Mamba3Scan(nn.Module):
    """`mamba3.forward`, for a module or function of the form `forward(self, *args, **kwargs)`."""

    has_backward = True
    can_torch_compile = True

    def forward(self, *args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, State]:
        return api.forward(*args, **kwargs)


class Mamba3Step(nn.Module):
    """`mamba3.step`, for a module or function of the form `forward(self, *args, **kwargs)`."""

    has_backward = False
    can_torch_compile = True

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return decode.step(*args, **kwargs)


# The rest have the names and the signatures of the functions that they replace in transformers. They call x
# `hidden_states`, and `kwargs` is whatever the model was called with.


class causal_conv1d_fn(nn.Module):
    """`ssd.causal_conv1d_fn` of `hidden_states` (batch, C, S), whose taps are `dilation` tokens apart."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **kwargs: Any,
    ) -> Tensor:
        seq_idx = keywords.seq_idx_of(kwargs, hidden_states.shape[0], hidden_states.shape[-1], after_cache=True)
        return ssd.causal_conv1d_fn(
            hidden_states, keywords.dilated(weight, dilation), bias, seq_idx, activation=activation
        )


class causal_conv1d_update(nn.Module):
    """`ssd.causal_conv1d_update` of `hidden_states`, (batch, C) or (batch, C, S)."""

    has_backward = False
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        return ssd.causal_conv1d_update(hidden_states, conv_state, weight, bias, activation)


class mamba3_siso_combined(nn.Module):
    """`mamba3.mamba3_siso_combined`, with `cu_seqlens` among the keywords.

    A single token that continues from `Input_States` and needs no gradient takes the step's kernel, on a copy of them.
    """

    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        Q: Tensor,
        K: Tensor,
        V: Tensor,
        ADT: Tensor,
        DT: Tensor,
        Trap: Tensor,
        Q_bias: Tensor,
        K_bias: Tensor,
        Angles: Tensor,
        D: Tensor | None = None,
        Z: Tensor | None = None,
        Input_States: Sequence[Tensor] | None = None,
        chunk_size: int = 64,
        return_final_states: bool = False,
        **kwargs: Any,
    ) -> Any:
        tensors, cu_seqlens = (Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z), kwargs.get("cu_seqlens")
        continues = Input_States is not None and cu_seqlens is None and all(x is not None for x in Input_States)
        if not continues or not _is_one_token(tensors) or needs_gradient((*tensors, *(Input_States or ()))):
            return upstream.mamba3_siso_combined(*tensors, Input_States, chunk_size, return_final_states, cu_seqlens)
        y, (angle, ssm, k, v) = mamba3_siso_step(
            *(Q[:, 0], K[:, 0], V[:, 0].to(torch.bfloat16), ADT[..., 0], DT[..., 0], Trap[..., 0], Q_bias, K_bias),
            *(Angles[:, 0], D, None if Z is None else Z[:, 0], Input_States),
        )
        return (y[:, None], angle, ssm, k.to(v.dtype), v) if return_final_states else y[:, None]


def _is_one_token(tensors: tuple[Any, ...]) -> bool:
    """False for a malformed call too, which the scan then refuses."""
    Q, K, V, ADT, DT, Trap, _, _, Angles, _, Z = tensors
    by_token = all(
        isinstance(x, Tensor) and x.dim() == 4 and x.shape[1] == 1 for x in (Q, K, V, Angles, V if Z is None else Z)
    )
    return by_token and all(isinstance(x, Tensor) and x.dim() == 3 and x.shape[2] == 1 for x in (ADT, DT, Trap))


class mamba_chunk_scan_combined(nn.Module):
    """`ssd.mamba_chunk_scan_combined` of `hidden_states` (batch, S, H, P), with `z` among the keywords."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        chunk_size: int,
        D: Tensor | None = None,
        dt_bias: Tensor | None = None,
        initial_states: Tensor | None = None,
        dt_softplus: bool = False,
        dt_limit: Sequence[float] = NO_LIMIT,
        return_final_states: bool = False,
        **kwargs: Any,
    ) -> Any:
        return ssd.mamba_chunk_scan_combined(
            *(hidden_states, dt, A, B, C, chunk_size, D, kwargs.get("z"), dt_bias, initial_states),
            seq_idx=keywords.seq_idx_of(kwargs, hidden_states.shape[0], hidden_states.shape[1]),
            dt_softplus=dt_softplus,
            dt_limit=dt_limit,
            return_final_states=return_final_states,
        )


class mamba_split_conv1d_scan_combined(nn.Module):
    """`ssd.mamba_split_conv1d_scan_combined` of `zxbcdt`, the result of a layer's input projection.

    Best left unmapped: transformers passes it `out_proj`'s bare weight, without an adapter, and no padding mask.
    """

    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        zxbcdt: Tensor,
        conv1d_weight: Tensor,
        conv1d_bias: Tensor | None,
        dt_bias: Tensor,
        A: Tensor,
        D: Tensor,
        chunk_size: int,
        initial_states: Tensor | None = None,
        dt_limit: Sequence[float] = NO_LIMIT,
        return_final_states: bool = False,
        activation: str = "silu",
        rmsnorm_weight: Tensor | None = None,
        rmsnorm_eps: float = 1e-6,
        outproj_weight: Tensor | None = None,
        outproj_bias: Tensor | None = None,
        headdim: int | None = None,
        ngroups: int = 1,
        norm_before_gate: bool = True,
        **kwargs: Any,
    ) -> Any:
        return ssd.mamba_split_conv1d_scan_combined(
            *(zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, chunk_size, initial_states),
            seq_idx=keywords.seq_idx_of(kwargs, zxbcdt.shape[0], zxbcdt.shape[1]),
            dt_limit=dt_limit,
            return_final_states=return_final_states,
            activation=activation,
            rmsnorm_weight=rmsnorm_weight,
            rmsnorm_eps=rmsnorm_eps,
            outproj_weight=outproj_weight,
            outproj_bias=outproj_bias,
            headdim=headdim,
            ngroups=ngroups,
            norm_before_gate=norm_before_gate,
        )


class selective_state_update(nn.Module):
    """`ssd.selective_state_update` of `hidden_states` (batch, H, P), with `state_batch_indices` among the keywords."""

    has_backward = False
    can_torch_compile = True

    def forward(
        self,
        state: Tensor,
        hidden_states: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None = None,
        dt_bias: Tensor | None = None,
        dt_softplus: bool = False,
        z: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        slots = kwargs.get("state_batch_indices")
        return ssd.selective_state_update(state, hidden_states, dt, A, B, C, D, z, dt_bias, dt_softplus, slots)
