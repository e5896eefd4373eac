"""The scan under the two signatures of `mamba_ssm`, so that its own modules run on it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu

from .checks import check_tensors, record
from .operators import run
from .padding import zero_tail


def mamba3_mimo(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    MIMO_V: Tensor,
    MIMO_Z: Tensor | None,
    MIMO_Out: Tensor | None,
    Angles: Tensor,
    D: Tensor | None,
    Z: Tensor | None,
    chunk_size: int,
    rotary_dim_divisor: int,
    dtype: torch.dtype,
    return_state: bool = False,
    cu_seqlens: Tensor | None = None,
    fuse_pregate_headwise_rms_norm: bool = False,
    outproj_norm_weight: Tensor | None = None,
    outproj_norm_eps: float = 1e-5,
) -> Tensor | tuple[Tensor, ...]:
    """`forward` with `rotary="half"`, in `dtype`. Errors name `forward`'s arguments.

    Args:
        MIMO_Z: ignored without Z.
        MIMO_Out: None returns the ranks unsummed, as (B, S, R, H, P).
        Angles: (B, S, H, N // rotary_dim_divisor).
        fuse_pregate_headwise_rms_norm: the output norm, with `outproj_norm_weight` as (H, P), (H · P,) or None for
            ones. It needs MIMO_Out.

    Returns:
        y, or with `return_state` (y, angle, ssm, k, v). Each packed sequence gets its own last value.
    """
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(f"dtype must be a floating torch.dtype, got {dtype!r}")
    mimo_z = None if Z is None else MIMO_Z
    tensors = (Q, K, _cast(V, dtype), Q_bias, K_bias, MIMO_V, MIMO_Out, Angles, ADT, DT, Trap, Z, mimo_z, D, None)
    args = record(tensors, None, cu_seqlens, "half", outproj_norm_eps, chunk_size)
    check_tensors(args)
    N, Na = Q.shape[4], Angles.shape[3]
    if rotary_dim_divisor < 2 or Na != N // rotary_dim_divisor:
        raise ValueError(f"Angles must have N // rotary_dim_divisor = {N} // {rotary_dim_divisor} angles, got {Na}")
    if fuse_pregate_headwise_rms_norm:
        if MIMO_Out is None:
            raise ValueError("fuse_pregate_headwise_rms_norm needs MIMO_Out, got MIMO_Out=None")
        args = args._replace(norm_weight=_by_head(outproj_norm_weight, V))
    if MIMO_Out is None:
        args = args._replace(z=None, mimo_z=None, by_rank=True)

    y, state = run(args, "auto", bool(return_state))
    if MIMO_Out is None and Z is not None:
        z = zero_tail(Z, cu_seqlens).to(dtype).to(torch.promote_types(dtype, torch.float32))[:, :, None]
        y = zero_tail((y * silu(z if mimo_z is None else z * mimo_z.transpose(0, 1))).to(dtype), cu_seqlens)
    return y if state is None else (y, *state)


def mamba3_siso_combined(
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
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """`forward` with `rotary="interleaved"` and no R axis. Like upstream it runs in bfloat16, whatever it is given.

    Args:
        Q, K: (B, S, G, N).
        Q_bias, K_bias: (H, N).
        Input_States: (angle, ssm, k, v), with k as (n, H, N).

    Returns:
        y, or with `return_final_states` (y, angle, ssm, k, v).
    """
    q, k = _with_rank("Q", Q, "B, S, G, N", 2), _with_rank("K", K, "B, S, G, N", 2)
    q_bias, k_bias = _with_rank("Q_bias", Q_bias, "H, N", 1), _with_rank("K_bias", K_bias, "H, N", 1)
    initial = None
    if Input_States is not None and any(x is not None for x in Input_States):
        initial = [_with_rank("Input_States[2]", x, "n, H, N", 1) if i == 2 else x for i, x in enumerate(Input_States)]
    tensors = (q, k, _cast(V, torch.bfloat16), q_bias, k_bias, None, None, Angles, ADT, DT, Trap, Z, None, D, None)
    args = record(tensors, initial, cu_seqlens, "interleaved", 0.0, chunk_size)
    y, state = run(args, "auto", bool(return_final_states))
    return y if state is None else (y, state.angle, state.ssm, state.k.squeeze(1), state.v)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Anything but a floating tensor is left for the checks to refuse."""
    return x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x


def _with_rank(name: str, x: Tensor, axes: str, position: int) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dim() != axes.count(",") + 1:
        raise ValueError(f"{name} must have the axes ({axes}), got shape {tuple(x.shape)}")
    return x.unsqueeze(position)


def _by_head(weight: Tensor | None, v: Tensor) -> Tensor:
    _, _, H, P = v.shape
    if weight is None:
        return v.new_ones(H, P)
    return weight.reshape(H, P) if isinstance(weight, Tensor) and weight.shape == (H * P,) else weight
