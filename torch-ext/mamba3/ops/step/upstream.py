"""The step under the signature of `mamba_ssm`'s SISO step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime.checks import Shapes, check_tensor, optional
from ..scan.checks import state_fields
from ..scan.state import State
from .api import step

_WITHOUT_RANKS = Shapes(
    {"Q": "B, G, N", "K": "B, G, N", "V": "B, H, P", "Q_bias": "H, N", "K_bias": "H, N", "Angles": "B, H, Na"}
    | {"Input_States[2]": optional("B, H, N")}
)


def mamba3_siso_step(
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
) -> tuple[Tensor, list[Tensor]]:
    """One token of `mamba3_siso_combined`, in V's dtype, on a copy of the states. It is not differentiable.

    `Q` and `K` are (B, G, N), `V` and `Z` (B, H, P), `ADT`, `DT` and `Trap` (B, H), `Q_bias` and `K_bias` (H, N),
    `Angles` (B, H, Na) and `D` (H,). `Input_States` is (angle, ssm, k, v) with k as (B, H, N), and None means zeros.
    Returns y (B, H, P) and the list of the four new states, of which v has V's dtype and the others are float32.
    """
    given = None if Input_States is None else state_fields("Input_States", Input_States)
    sizes = _WITHOUT_RANKS.check(Q, K, V, Q_bias, K_bias, Angles, None if given is None else given[2])
    wide = torch.promote_types(V.dtype, torch.float32)
    if given is None:
        axes = {axis: sizes[axis] for axis in ("H", "P", "N", "Na")}
        state = State.zeros(sizes["B"], **axes, R=1, dtype=V.dtype, device=V.device)
    else:
        angle, ssm, k, v = (
            check_tensor(f"Input_States[{i}]", x).detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
            for i, (x, dtype) in enumerate(zip(given, (wide, wide, V.dtype, V.dtype), strict=True))
        )
        state = State(angle, ssm, k[:, None], v)
    vectors = Q[:, None], K[:, None], V, Q_bias[:, None], K_bias[:, None]
    y = step(*vectors, None, None, Angles, ADT, DT, Trap, state, Z, None, D, rotary="interleaved")
    return y, [state.angle, state.ssm, state.k[:, 0].to(wide), state.v]
