"""The layer's public entry, and the checks of its arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.backends import check_backend
from ..._runtime.checks import Shapes, check_count, check_number, optional
from ..._runtime.op import is_direct, tensors_in
from ..._runtime.precision import autocast_dtype
from ..conv.api import is_silu
from ..mamba2_scan import SEQ_IDX, check_state_dtype
from ..mamba2_steps import NO_LIMIT, check_limit
from ..scan.checks import chunk_hint
from . import passes
from .args import Mixer

# The first tensors give N and M, on which the shapes of the others depend.
_FIRST = Shapes(
    {"zxbcdt": "batch, S, columns", "A": "H", "dt_bias": "H", "D": "H | H, P", "conv1d_weight": "C, W"}, positive=["W"]
)
_OTHERS = Shapes(
    {
        "zxbcdt": "batch, S, columns",
        "conv1d_bias": optional("C"),
        "initial_states": optional("batch, H, P, N"),
        "rmsnorm_weight": optional("H·P"),
        "outproj_weight": optional("out, M + H·P"),
        "outproj_bias": optional("out"),
        **SEQ_IDX,
    }
)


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
    dt_limit: Sequence[float] = NO_LIMIT,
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

    z and dt must be finite even where seq_idx is negative. Besides the inputs, backward keeps only the scan's output
    and checkpoints, and computes the convolution and the norm again.
    """
    check_backend(backend)
    check_state_dtype(state_dtype)
    dt_min, dt_max = check_limit(dt_limit)
    P: Any = D.shape[1] if isinstance(D, Tensor) and D.dim() == 2 and headdim is None else headdim
    m = Mixer(
        *(zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, initial_states, rmsnorm_weight),
        *(outproj_weight, outproj_bias, seq_idx),
        P=check_count("headdim", P),
        G=check_count("ngroups", ngroups),
        dt_min=dt_min,
        dt_max=dt_max,
        silu=is_silu(activation),
        eps=0.0 if rmsnorm_weight is None and rmsnorm_eps is None else check_number("rmsnorm_eps", rmsnorm_eps, 0),
        norm_before_gate=bool(norm_before_gate),
        chunk_size=chunk_hint(chunk_size),
        return_final=bool(return_final_states),
        backend=backend,
    )
    _check_tensors(m)
    if outproj_weight is not None:
        dtype = autocast_dtype(zxbcdt) or zxbcdt.dtype
        bias = None if outproj_bias is None else outproj_bias.to(dtype)
        m = m._replace(out_weight=outproj_weight.to(dtype), out_bias=bias)
    # A traced call always saves, since a graph traced without gradients may still be trained.
    out, final, _, _ = passes.forward(m, not is_direct(tensors_in(m)))
    return out if final is None else (out, final)


def _check_tensors(m: Mixer) -> None:
    sizes = _FIRST.check(m.zxbcdt, m.A, m.dt_bias, m.D, m.conv_weight, sizes={"P": m.P})
    H, G, C, columns, width = m.H, m.G, sizes["C"], sizes["columns"], m.width
    if H == 0 or H % G != 0:
        raise ValueError(f"ngroups must divide the heads of A, of which there must be some, got {G} and H = {H}")
    if m.N <= 0 or width + 2 * G * m.N != C:
        raise ValueError(f"conv1d_weight must have H·P + 2·G·N = {width} + {2 * G}·N rows for some N ≥ 1, got {C}")
    if m.M < 0 or columns != 2 * m.M + width + C + H:
        raise ValueError(f"zxbcdt must have {width + C + H} columns, or an even number more, got {columns}")
    if m.out_weight is None and m.out_bias is not None:
        raise ValueError("outproj_bias needs outproj_weight, got outproj_weight=None")
    sizes |= {"N": m.N, "H·P": width, "M + H·P": m.M + width}
    _OTHERS.check(m.zxbcdt, m.conv_bias, m.initial, m.norm_weight, m.out_weight, m.out_bias, m.seq_idx, sizes=sizes)
