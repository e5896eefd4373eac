"""The Mamba-2 scan, as the Mamba-3 scan with R = 1 and λ = 1, and without biases or angles."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from . import shapes
from .scan import checks, operators
from .scan.args import ScanArgs
from .scan.padding import zero_tail

NO_LIMIT = (0.0, math.inf)


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = NO_LIMIT,
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
    *,
    backend: str = "auto",
) -> Any:
    """h_t = exp(dt_t A) h_{t-1} + dt_t x_t ⊗ B_t and y_t = (h_t C_t + D x_t) ⊙ silu(z_t), with every gradient.

    `x` and `z` are (batch, S, H, P), `B` and `C` (batch, S, G, N), `A` (H,) is at most 0, and `D` is (H,) or (H, P).
    `dt` (batch, S, H) gets `dt_bias` (H,), then softplus if `dt_softplus`, then the clamp `dt_limit`. `chunk_size` is a
    hint, and `backend` is as in `mamba3.forward`.

    A sequence starts wherever `seq_idx` (batch, S) changes, also to or from a negative number. In its place, the
    offsets `cu_seqlens` (n + 1,) pack n sequences into one row, and the tokens past the last offset are padding.
    `initial_states` is (batch, H, P, N), for each row's first sequence, or with `cu_seqlens` also (n, H, P, N).

    Returns y in x's shape and dtype, which sets the precision. `return_final_states` adds the float32 state after each
    row's last real token, and then `return_varlen_states` that after each sequence's, in `state_dtype` or else C's
    dtype.

    >>> x, B, dt = torch.ones(1, 3, 1, 1), torch.ones(1, 3, 1, 2), torch.ones(1, 3, 1)
    >>> mamba3.ssd.mamba_chunk_scan_combined(x, dt, torch.zeros(1), B, B, chunk_size=64).flatten()
    tensor([2., 4., 6.])
    """
    checks.check_backend(backend)
    hint = checks.chunk_hint(chunk_size)
    batch, S, H, P = shapes.sizes_of("x", x, "batch, S, H, P")
    _, _, G, N = shapes.sizes_of("B", B, "batch, S, G, N")
    device = x.device
    check_operands(x, B, C, D, z)
    shapes.check("dt", dt, device, {"batch, S, H": (batch, S, H)})
    shapes.check("A", A, device, {"H,": (H,)})
    shapes.check_optional("dt_bias", dt_bias, device, {"H,": (H,)})
    rows = {"batch, H, P, N": (batch, H, P, N)}
    if cu_seqlens is not None:
        n = checks.count_packed(cu_seqlens, batch, S, device, "x")
        rows["n, H, P, N"] = (n, H, P, N)
    elif return_varlen_states:
        raise ValueError("return_varlen_states needs cu_seqlens, got cu_seqlens=None")
    shapes.check_optional("initial_states", initial_states, device, rows)
    if seq_idx is not None:
        checks.check_seq_idx(seq_idx, batch, S, device, "x")
    shapes.check_state_dtype(state_dtype)

    dt = step_sizes(zero_tail(dt, cu_seqlens), dt_bias, dt_softplus, dt_limit, x.dtype)
    initial = initial_states
    if cu_seqlens is not None and n == 0:  # no tokens either: the row hands its state on
        cu_seqlens, initial = None, initial if initial is not None and len(initial) else None
    elif cu_seqlens is not None and initial is not None and len(initial) != n:
        opens_row = torch.arange(n, device=device) == (cu_seqlens[1:-1] < cu_seqlens[-1].clamp(max=1)).sum()
        initial = torch.where(opens_row[:, None, None, None], initial, 0)
    args = scan_args(x, dt, A, B, C, D, z, initial)
    args = args._replace(cu_seqlens=cu_seqlens, seq_idx=seq_idx if cu_seqlens is None else None, chunk_size=hint)
    y, state = operators.run_checked(args, backend, bool(return_final_states or return_varlen_states))
    if state is None:
        return y
    results, states = [y], state.ssm if N % 2 == 0 else state.ssm[..., :N].contiguous()
    if return_final_states:
        closes_row = None if cu_seqlens is None else (cu_seqlens[1:-1] < cu_seqlens[-1]).sum()[None]
        results.append(states if closes_row is None else states.index_select(0, closes_row))
    if return_varlen_states:
        results.append(states[:n].to(state_dtype or C.dtype))
    return tuple(results)


def mamba_chunk_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
) -> Tensor:
    """y from a zero state, with no clamp on dt. The arguments are those of `mamba_chunk_scan_combined`."""
    unclamped = (-math.inf, math.inf)
    return mamba_chunk_scan_combined(
        x, dt, A, B, C, chunk_size, D, z, dt_bias, dt_softplus=dt_softplus, dt_limit=unclamped
    )


def check_operands(x: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None) -> None:
    """x and B have their ranks."""
    (batch, S, H, P), (_, _, G, N), device = x.shape, B.shape, x.device
    values, keys = {"batch, S, H, P": (batch, S, H, P)}, {"batch, S, G, N": (batch, S, G, N)}
    shapes.check("x", x, device, values)
    shapes.check("B", B, device, keys)
    shapes.check("C", C, device, keys)
    shapes.check_optional("z", z, device, values)
    shapes.check_optional("D", D, device, {"H,": (H,), "H, P": (H, P)})
    shapes.check_sizes(H, P, G, N)


def step_sizes(
    dt: Tensor, bias: Tensor | None, use_softplus: bool, limit: Sequence[float], dtype: torch.dtype
) -> Tensor:
    """dt after its bias, softplus and clamp, in float32 or with a float64 x in that."""
    low, high = shapes.checked_limit(limit)
    wide = torch.promote_types(dtype, torch.float32)
    dt = dt.to(wide) if bias is None else (dt + bias.to(wide)).to(wide)
    dt = softplus(dt) if use_softplus else dt
    lowest = 0 if use_softplus else -math.inf
    return dt if low <= lowest and high == math.inf else dt.clamp(low, high)


def scan_args(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None, initial: Tensor | None
) -> ScanArgs:
    """The Mamba-3 scan's record, for a dt from `step_sizes`. An odd N gains a column of zeros."""
    if B.shape[3] % 2 != 0:  # the scan takes its columns in pairs
        B, C, initial = pad(B, (0, 1)), pad(C, (0, 1)), None if initial is None else pad(initial, (0, 1))
    if D is not None and D.dim() == 1:  # widened first, so that its gradient is summed before it is rounded
        D = D.to(dt.dtype)[:, None].expand(x.shape[2:])
    fields = dict.fromkeys(ScanArgs._fields) | {"q": C[:, :, None], "k": B[:, :, None], "v": x, "z": z, "D": D}
    fields |= {"adt": (dt * A.to(dt.dtype)).mT, "dt": dt.mT, "state_ssm": initial}
    fields |= {"interleaved": False, "norm_eps": 0.0, "by_rank": False, "batch_invariant": False, "chunk_size": 0}
    return ScanArgs._make(fields.values())
