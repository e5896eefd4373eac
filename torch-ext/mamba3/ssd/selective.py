"""The selective scan under Mamba-2's layouts, with a step for each channel and a decay for each element if need be."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu

from .._runtime.backends import choose
from .._runtime.checks import Shapes, optional
from ..ops.mamba2_scan import POSITIVE, READOUT, TOKENS, check_groups, scan_args
from ..ops.mamba2_steps import NO_LIMIT, Steps, check_limit, step_sizes
from ..ops.scan.operators import run_checked

_SHAPES = Shapes(
    {**TOKENS, **READOUT, "dt": "batch, S, H | batch, S, H, P", "A": "H | H·P, N", "dt_bias": optional("H | H, P")},
    where={"H·P": lambda sizes: sizes["H"] * sizes["P"]},
    positive=POSITIVE,
)


def ssd_selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = NO_LIMIT,
) -> Tensor:
    """y from a zero state. The arguments are those of `mamba_chunk_scan_combined`.

    As in `mamba_ssm`, the default `dt_limit` clamps nothing here. It also takes Mamba-1's `dt` (batch, S, H, P),
    `dt_bias` (H, P) and `A` (H·P, N), which it scans token by token.
    """
    check_groups(_SHAPES.check(x, B, C, D, z, dt, A, dt_bias))
    (batch, _, H, P), N = x.shape, B.shape[3]
    limit = (-math.inf, math.inf) if dt_limit == NO_LIMIT else dt_limit
    if dt.dim() == 3 and A.dim() == 1 and (dt_bias is None or dt_bias.dim() == 1):
        steps = Steps(dt, A, dt_bias, bool(dt_softplus), *check_limit(limit), x.dtype, "auto")
        return run_checked(scan_args(x, steps, B, C, D, z=z), "auto", False)[0]

    if not torch.compiler.is_compiling():
        choose("the CUDA kernels need one dt and one A for each head", "auto", warn=x.is_cuda)
    bias = None if dt_bias is None else dt_bias.reshape(H, -1)
    dt = step_sizes(dt[..., None] if dt.dim() == 3 else dt, bias, dt_softplus, limit, x.dtype)
    A = (A.view(H, 1, 1) if A.dim() == 1 else A.reshape(H, P, N)).to(dt.dtype)
    B, C = (keys.to(dt.dtype).repeat_interleave(H // keys.shape[2], dim=2)[..., None, :] for keys in (B, C))
    state, ys = dt.new_zeros(batch, H, P, N), [dt.new_empty(batch, 0, H, P)]
    for step, value, key, query in zip(*(t.unbind(1) for t in (dt[..., None], x[..., None], B, C)), strict=True):
        state = torch.exp(step * A) * state + step * value * key
        ys.append((state * query).sum(-1)[:, None])
    y = torch.cat(ys, dim=1)
    y = y if D is None else y + D.reshape(H, -1).to(y.dtype) * x
    return (y if z is None else y * silu(z.to(y.dtype))).to(x.dtype)
