"""The Mamba-2 scan, as the Mamba-3 scan with R = 1 and λ = 1, and without biases or angles."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._runtime.backends import check_backend
from .._runtime.checks import INTEGERS, Shapes, Sizes, optional
from . import mamba2_steps
from .mamba2_steps import NO_LIMIT, Steps, check_limit
from .scan import checks, operators
from .scan.args import ScanArgs
from .scan.padding import zero_tail

# What the scan shares with its stages and with the selective scan.
POSITIVE = ("H", "P", "G", "N")
TOKENS = {"x": "batch, S, H, P", "B": "batch, S, G, N"}
READOUT: dict[str, Any] = {"C": "batch, S, G, N", "D": optional("H | H, P"), "z": optional("batch, S, H, P")}
SEQ_IDX = {"seq_idx": optional("batch, S", INTEGERS)}

_SHAPES, _PACKED_SHAPES = (
    Shapes(
        {**TOKENS, **READOUT, "dt": "batch, S, H", "A": "H", "dt_bias": optional("H"), **SEQ_IDX}
        | {"cu_seqlens": optional("n + 1", INTEGERS), "initial_states": optional(states)},
        where={"n": lambda sizes: sizes["n + 1"] - 1},
        positive=POSITIVE,
    )
    for states in ("batch, H, P, N", "batch, H, P, N | n, H, P, N")
)
_DEFAULTS: dict[str, Any] = dict.fromkeys(ScanArgs._fields)
_DEFAULTS |= {"interleaved": False, "norm_eps": 0.0, "by_rank": False, "batch_invariant": False, "chunk_size": 0}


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

    A run of negative numbers in seq_idx is scanned like any other sequence.

    The gradients of A and dt_bias are one sum for each head, of terms of both signs. In 16 bits its error is about 0.2%
    of the sum's usual size, so the relative error is larger where the sum happens to be small.

    >>> x, B, dt = torch.ones(1, 3, 1, 1), torch.ones(1, 3, 1, 2), torch.ones(1, 3, 1)
    >>> mamba3.ssd.mamba_chunk_scan_combined(x, dt, torch.zeros(1), B, B, chunk_size=64).flatten()
    tensor([2., 4., 6.])
    """
    check_backend(backend)
    hint = checks.chunk_hint(chunk_size)
    shapes = _SHAPES if cu_seqlens is None else _PACKED_SHAPES
    sizes = check_groups(shapes.check(x, B, C, D, z, dt, A, dt_bias, seq_idx, cu_seqlens, initial_states))
    device, N = x.device, sizes["N"]
    if cu_seqlens is not None:
        n = checks.count_packed(cu_seqlens, sizes["batch"], sizes["S"], device, "x")
    elif return_varlen_states:
        raise ValueError("return_varlen_states needs cu_seqlens, got cu_seqlens=None")
    check_state_dtype(state_dtype)

    steps = Steps(zero_tail(dt, cu_seqlens), A, dt_bias, bool(dt_softplus), *check_limit(dt_limit), x.dtype, backend)
    initial = initial_states
    if cu_seqlens is not None and n == 0:  # no tokens either: the row hands its state on
        cu_seqlens, initial = None, initial if initial is not None and len(initial) else None
    elif cu_seqlens is not None and initial is not None and len(initial) != n:
        opens_row = torch.arange(n, device=device) == (cu_seqlens[1:-1] < cu_seqlens[-1].clamp(max=1)).sum()
        initial = torch.where(opens_row[:, None, None, None], initial, 0)
    seq_idx = seq_idx if cu_seqlens is None else None
    args = scan_args(x, steps, B, C, D, z=z, state_ssm=initial, cu_seqlens=cu_seqlens, seq_idx=seq_idx, chunk_size=hint)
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


def check_groups(sizes: Sizes) -> Sizes:
    if (H := sizes["H"]) % (G := sizes["G"]) != 0:
        raise ValueError(f"the groups of B and C must divide the heads of x, got G = {G} and H = {H}")
    return sizes


def check_state_dtype(state_dtype: torch.dtype | None) -> None:
    if state_dtype is not None and not (isinstance(state_dtype, torch.dtype) and state_dtype.is_floating_point):
        raise TypeError(f"state_dtype must be a floating torch.dtype or None, got {state_dtype!r}")


def scan_args(x: Tensor, steps: Steps, B: Tensor, C: Tensor, D: Tensor | None, **fields: Any) -> ScanArgs:
    """The Mamba-3 scan's record, with any other `fields`."""
    dt, adt = mamba2_steps.forward(steps)
    if B.shape[3] % 2 != 0:  # the scan takes its columns in pairs
        B, C = pad(B, (0, 1)), pad(C, (0, 1))
        if fields.get("state_ssm") is not None:
            fields["state_ssm"] = pad(fields["state_ssm"], (0, 1))
    if D is not None and D.dim() == 1:  # widened first, so that its gradient is summed before it is rounded
        D = D.to(dt.dtype)[:, None].expand(x.shape[2:])
    fields |= {"q": C.unsqueeze(2), "k": B.unsqueeze(2), "v": x, "D": D, "adt": adt, "dt": dt}
    return ScanArgs._make((_DEFAULTS | fields).values())
