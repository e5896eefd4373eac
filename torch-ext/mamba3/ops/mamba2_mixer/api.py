"""The layer's public entry, and the checks of its arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.precision import autocast_dtype
from .. import mamba2_scan as combined
from .. import shapes
from ..conv.args import check_filter, is_silu
from ..gated_norm.args import check_eps
from ..scan import checks
from . import operators
from .args import Mixer


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: Sequence[float] = combined.NO_LIMIT,
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
    *,
    backend: str = "auto",
) -> Any:
    """A Mamba-2 layer after its input projection: convolution, scan, gate or gated norm, and output projection.

    `zxbcdt` (batch, S, 2·M + H·P + C + H) has the columns z₀, x₀, z, x, B, C, dt, where C = H·P + 2·G·N and G is
    `ngroups`. M is usually 0; otherwise silu(z₀) ⊙ x₀ goes in front of the scan's result. x, B and C pass through
    `conv1d_weight` (C, W), `conv1d_bias` (C,) and `activation`, starting from zeros. dt gets `dt_bias` (H,), then
    softplus, then the clamp `dt_limit`. The scan takes `A` (H,), `initial_states` (batch, H, P, N), the hint
    `chunk_size`, and `D`, which is (H, P), or (H,) with `headdim` = P. Both restart wherever `seq_idx` (batch, S)
    changes, and give zeros where it is negative.

    With `rmsnorm_weight` (H·P,) the gate is `rmsnorm_fn` in G groups, with `rmsnorm_eps` and `norm_before_gate`. The
    product with `outproj_weight` (out, M + H·P) and `outproj_bias` (out,) is in zxbcdt's dtype, or in autocast's.
    `state_dtype` has no effect, and `backend` is as in `mamba3.forward`.

    Returns (batch, S, out), or without a projection (batch, S, M + H·P). `return_final_states` adds the scan's float32
    states, (batch, H, P, N).
    """
    checks.check_backend(backend)
    hint = checks.chunk_hint(chunk_size)
    low, high = shapes.checked_limit(dt_limit)
    eps = 0.0 if rmsnorm_weight is None and rmsnorm_eps is None else rmsnorm_eps
    check_eps("rmsnorm_eps", eps)
    shapes.check_state_dtype(state_dtype)
    P = D.shape[1] if isinstance(D, Tensor) and D.dim() == 2 and headdim is None else headdim
    m = Mixer(
        *(zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, initial_states, rmsnorm_weight),
        *(outproj_weight, outproj_bias, seq_idx),
        P=_positive("headdim", P),
        G=_positive("ngroups", ngroups),
        dt_min=float(low),
        dt_max=float(high),
        silu=is_silu(activation),
        eps=float(eps),
        norm_before_gate=bool(norm_before_gate),
        chunk_size=hint,
        return_final=bool(return_final_states),
        backend=backend,
    )
    _check_tensors(m)
    if outproj_weight is not None:
        dtype = autocast_dtype(zxbcdt) or zxbcdt.dtype
        m = m._replace(
            out_weight=outproj_weight.to(dtype), out_bias=None if outproj_bias is None else outproj_bias.to(dtype)
        )
    out, final = operators.run(m)
    return out if final is None else (out, final)


def _positive(name: str, size: Any) -> Any:
    if not isinstance(size, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {type(size).__name__}")
    if size <= 0:
        raise ValueError(f"{name} must be positive, got {size}")
    return size


def _check_tensors(m: Mixer) -> None:
    batch, S, columns = shapes.sizes_of("zxbcdt", m.zxbcdt, "batch, S, columns")
    device, P, G = m.zxbcdt.device, m.P, m.G
    shapes.check("zxbcdt", m.zxbcdt, device, {"batch, S, columns": (batch, S, columns)})
    (H,) = shapes.sizes_of("A", m.A, "H")
    shapes.check("A", m.A, device, {"H,": (H,)})
    shapes.check("dt_bias", m.dt_bias, device, {"H,": (H,)})
    shapes.check("D", m.D, device, {"H,": (H,), "H, headdim": (H, P)})
    if H == 0 or H % G != 0:
        raise ValueError(f"ngroups must divide the heads of A, of which there must be some, got {G} and H = {H}")
    C, _ = shapes.sizes_of("conv1d_weight", m.conv_weight, "C, W")
    if m.N <= 0 or C != H * P + 2 * G * m.N:
        raise ValueError(f"conv1d_weight must have H·P + 2·G·N = {H * P} + {2 * G}·N rows for some N ≥ 1, got {C}")
    check_filter(m.conv_weight, m.conv_bias, C, device, "conv1d_")
    if m.M < 0 or columns != 2 * m.M + H * P + C + H:
        raise ValueError(f"zxbcdt must have {H * P + C + H} columns, or an even number more, got {columns}")
    shapes.check_optional("initial_states", m.initial, device, {"batch, H, P, N": (batch, H, P, m.N)})
    shapes.check_optional("rmsnorm_weight", m.norm_weight, device, {"H·P,": (H * P,)})
    if m.out_weight is not None:
        out, _ = shapes.sizes_of("outproj_weight", m.out_weight, "out, M + H·P")
        shapes.check("outproj_weight", m.out_weight, device, {"out, M + H·P": (out, m.M + H * P)})
        shapes.check_optional("outproj_bias", m.out_bias, device, {"out,": (out,)})
    elif m.out_bias is not None:
        raise ValueError("outproj_bias needs outproj_weight, got outproj_weight=None")
    if m.seq_idx is not None:
        checks.check_seq_idx(m.seq_idx, batch, S, device, "zxbcdt")
