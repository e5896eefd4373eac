"""The scan under the two signatures of `mamba_ssm`, so that its own modules run on it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..._runtime.checks import Shapes, optional
from .checks import check_tensors, record, state_fields
from .operators import run
from .padding import zero_tail
from .state import State

_WITHOUT_RANKS = Shapes(
    {"Q": "B, S, G, N", "K": "B, S, G, N", "Q_bias": "H, N", "K_bias": "H, N", "Input_States[2]": optional("n, H, N")}
)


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

    `Q`, `K`, `V`, `ADT`, `DT`, `Trap`, `Q_bias`, `K_bias`, `MIMO_V`, `D`, `Z`, `chunk_size` and `cu_seqlens` are as
    there. `Angles` is (B, S, H, N // `rotary_dim_divisor`). `MIMO_Z` is ignored without Z. `MIMO_Out` is `mimo_o`,
    except that None leaves the ranks unsummed, as (B, S, R, H, P). `fuse_pregate_headwise_rms_norm` needs MIMO_Out, and
    adds the output norm with `outproj_norm_eps` and `outproj_norm_weight`: (H, P), (H · P,) or None for ones.

    Returns y, or with `return_state` (y, angle, ssm, k, v). Each packed sequence gets its own last value.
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

    `Q` and `K` are (B, S, G, N), `Q_bias` and `K_bias` (H, N), and `Input_States` (angle, ssm, k, v) with k as
    (n, H, N). `V`, `ADT`, `DT`, `Trap`, `Angles`, `D`, `Z`, `chunk_size` and `cu_seqlens` are as in `forward`.
    Returns y (B, S, H, P), or with `return_final_states` (y, angle, ssm, k, v).
    """
    initial = None
    if Input_States is not None and any(x is not None for x in Input_States):
        initial = State(*state_fields("initial_state", list(Input_States)))
    _WITHOUT_RANKS.check(Q, K, Q_bias, K_bias, None if initial is None else initial.k)
    q, k, q_bias, k_bias = Q.unsqueeze(2), K.unsqueeze(2), Q_bias.unsqueeze(1), K_bias.unsqueeze(1)
    initial = None if initial is None else initial._replace(k=initial.k.unsqueeze(1))
    tensors = (q, k, _cast(V, torch.bfloat16), q_bias, k_bias, None, None, Angles, ADT, DT, Trap, Z, None, D, None)
    args = record(tensors, initial, cu_seqlens, "interleaved", 0.0, chunk_size)
    y, state = run(args, "auto", bool(return_final_states))
    return y if state is None else (y, state.angle, state.ssm, state.k.squeeze(1), state.v)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Anything but a floating tensor is left for the checks to refuse."""
    return x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x


def _by_head(weight: Tensor | None, v: Tensor) -> Tensor:
    _, _, H, P = v.shape
    if weight is None:
        return v.new_ones(H, P)
    return weight.reshape(H, P) if isinstance(weight, Tensor) and weight.shape == (H * P,) else weight
