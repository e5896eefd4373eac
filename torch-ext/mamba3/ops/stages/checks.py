"""The stages' arguments. torch.compile traces these checks: they read metadata only."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.precision import FLOATS
from ..scan.checks import chunk_hint
from ..shapes import checked_limit

_INTEGERS = (torch.int32, torch.int64)


def cumsum(dt: Tensor, A: Tensor, chunk_size: int, dt_bias: Tensor | None, dt_limit: Sequence[float]) -> None:
    _, _, H = _sizes("dt", dt, "batch, S, H", None)
    _expect("A", A, "H,", (H,), dt.device)
    if dt_bias is not None:
        _expect("dt_bias", dt_bias, "H,", (H,), dt.device)
    chunk_hint(chunk_size)
    checked_limit(dt_limit)


def chunk_state(
    B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor, seq_idx: Tensor | None, states: Tensor | None
) -> None:
    shape = _check_tokens(B, x, dt, dA_cumsum, "batch, ")
    if seq_idx is not None:
        _expect("seq_idx", seq_idx, "batch, S", x.shape[:2], x.device, _INTEGERS)
    if states is not None:
        _expect("states", states, "batch, c, H, P, N", shape, x.device)


def state_passing(
    states: Tensor,
    dA_chunk_cumsum: Tensor,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    chunk_size: int | None,
    out_dtype: torch.dtype | None,
) -> None:
    batch, c, H, dim = _sizes("states", states, "batch, c, H, dim", None)
    _expect("dA_chunk_cumsum", dA_chunk_cumsum, "batch, H, c", (batch, H, c), states.device)
    if initial_states is not None:
        _expect("initial_states", initial_states, "batch, H, dim", (batch, H, dim), states.device)
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"out_dtype must be {_listed(FLOATS)}, got {out_dtype}")
    if seq_idx is None:
        return
    if chunk_size is None:
        raise ValueError("seq_idx needs chunk_size, got None")
    chunk_hint(chunk_size)
    rows, S = _sizes("seq_idx", seq_idx, "batch, S", states.device, _INTEGERS)
    if rows != batch or c * chunk_size < S or (S == 0 and c != 0):
        raise ValueError(
            f"seq_idx must have {batch} rows with the tokens of {c} chunks of chunk_size = {chunk_size}, "
            f"got shape {tuple(seq_idx.shape)}"
        )


def varlen(B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor, cu_seqlens: Tensor, chunk_states: Tensor) -> None:
    _expect("chunk_states", chunk_states, "c, H, P, N", _check_tokens(B, x, dt, dA_cumsum, ""), x.device)
    (offsets,) = _sizes("cu_seqlens", cu_seqlens, "n + 1,", x.device, _INTEGERS)
    if offsets == 0 or (offsets == 1 and x.shape[0] != 0):
        raise ValueError(f"cu_seqlens must have shape (n + 1,) for n sequences, got {tuple(cu_seqlens.shape)}")


def chunk_scan(
    B: Tensor,
    C: Tensor,
    x: Tensor,
    dt: Tensor,
    dA_cumsum: Tensor,
    prev_states: Tensor,
    D: Tensor | None,
    z: Tensor | None,
) -> None:
    _expect("prev_states", prev_states, "batch, c, H, P, N", _check_tokens(B, x, dt, dA_cumsum, "batch, "), x.device)
    _expect("C", C, "batch, S, G, N", B.shape, x.device)
    if z is not None:
        _expect("z", z, "batch, S, H, P", x.shape, x.device)
    if D is not None:
        _check_kind("D", D, x.device, FLOATS)
        if D.dim() not in (1, 2) or D.shape != x.shape[2 : 2 + D.dim()]:
            raise ValueError(f"D must have shape (H,) or (H, P) = {tuple(x.shape[2:])}, got {tuple(D.shape)}")


def _check_tokens(B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor, leading: str) -> tuple[int, ...]:
    """The four tensors that three stages share, with or without a batch axis. Returns the shape of their states."""
    *batch, S, H, P = _sizes("x", x, leading + "S, H, P", None)
    G, N = _sizes("B", B, leading + "S, G, N", x.device)[-2:]
    c, L = _sizes("dt", dt, leading + "H, c, L", x.device)[-2:]
    _expect("B", B, leading + "S, G, N", (*batch, S, G, N), x.device)
    _expect("dt", dt, leading + "H, c, L", (*batch, H, c, L), x.device)
    _expect("dA_cumsum", dA_cumsum, leading + "H, c, L", dt.shape, x.device)
    if H == 0 or P == 0:
        raise ValueError(f"x must have H ≥ 1 and P ≥ 1, got shape {tuple(x.shape)}")
    if G == 0 or N == 0 or H % G != 0:
        raise ValueError(f"B must have N ≥ 1 and groups that divide the heads of x, got N = {N}, G = {G} and H = {H}")
    if L == 0 or c * L < S:
        raise ValueError(f"dt must have chunks that hold the {S} tokens of x, got {c} chunks of {L}")
    return (*batch, c, H, P, N)


def _sizes(
    name: str, x: Tensor, axes: str, device: torch.device | None, dtypes: Sequence[torch.dtype] = FLOATS
) -> torch.Size:
    """The shape of a tensor that has these axes, of any sizes."""
    _check_kind(name, x, device, dtypes)
    if x.dim() != axes.count(", ") + 1:
        raise ValueError(f"{name} must have the axes ({axes}), got shape {tuple(x.shape)}")
    return x.shape


def _expect(
    name: str, x: Tensor, axes: str, shape: Sequence[int], device: torch.device, dtypes: Sequence[torch.dtype] = FLOATS
) -> None:
    _check_kind(name, x, device, dtypes)
    if x.shape != shape:
        raise ValueError(f"{name} must have shape ({axes}) = {tuple(shape)}, got {tuple(x.shape)}")


def _check_kind(name: str, x: Any, device: torch.device | None, dtypes: Sequence[torch.dtype]) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must be {_listed(dtypes)}, got {x.dtype}")
    if device is not None and x.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, got {x.device}")


def _listed(dtypes: Sequence[torch.dtype]) -> str:
    *others, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
    return f"{', '.join(others)} or {last}"
