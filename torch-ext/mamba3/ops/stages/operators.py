"""The stages' operators: the layouts of their results, and their gradients."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._runtime.backends import TritonForms
from ..._runtime.op import Gradients, empty_gradients, operator
from ..._runtime.precision import wide_dtype
from . import portable
from .args import ChunkScan, Cumsum, Passing, Tokens


@functools.cache
def _kernels() -> ModuleType:
    from . import kernels

    return kernels


_FORMS = TritonForms("mamba3.ssd", portable, _kernels)


def _options(function: str) -> dict[str, Any]:
    return {
        "name": f"ssd_{function}",
        "fill": _FORMS.fill(function),
        "user": _FORMS.user,
        "hint": "; its references have",
    }


@operator(**_options("chunk_cumsum"))
def chunk_cumsum(a: Cumsum) -> tuple[Tensor, Tensor]:
    (batch, S, H), L = a.dt.shape, a.chunk_size
    dA_cumsum = a.dt.new_empty(batch, H, (S + L - 1) // L, L, dtype=wide_dtype(a.dt, a.A, a.dt_bias))
    return dA_cumsum, torch.empty_like(dA_cumsum)


@operator(**_options("chunk_state"))
def chunk_state(a: Tokens, seq_idx: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    batch, _, H, P = a.x.shape
    return a.x.new_empty(batch, a.dt.shape[2], H, P, a.B.shape[3], dtype=dtype or wide_dtype(*a))


@operator(**_options("chunk_state_backward"), backward_of=chunk_state)
def _chunk_state_backward(a: Tokens, dout: Tensor) -> Gradients:
    return empty_gradients(**a._asdict())


@operator(**_options("state_passing"), results=["entering", "final"])
def state_passing(a: Passing) -> tuple[Tensor, Tensor]:
    (batch, _, H, dim), wide = a.states.shape, wide_dtype(a.states, a.dA_chunk_cumsum, a.initial_states)
    entering = torch.empty_like(a.states, dtype=a.dtype, memory_format=torch.contiguous_format)
    return entering, a.states.new_empty(batch, H, dim, dtype=wide)


@operator(**_options("state_passing_backward"), backward_of=state_passing)
def _state_passing_backward(
    entering: Tensor, dA_chunk_cumsum: Tensor, dentering: Tensor, dfinal: Tensor, initial_states: Tensor | None
) -> Gradients:
    initial = None if initial_states is None else dfinal
    return empty_gradients(states=dentering, dA_chunk_cumsum=dA_chunk_cumsum, initial_states=initial)


@operator(**_options("chunk_state_varlen"))
def chunk_state_varlen(a: Tokens, cu_seqlens: Tensor, chunk_states: Tensor) -> Tensor:
    return chunk_states.new_empty(cu_seqlens.shape[0] - 1, *chunk_states.shape[1:])


@operator(**_options("chunk_scan"))
def chunk_scan(a: ChunkScan) -> Tensor:
    return a.x.new_empty(a.x.shape)


@operator(**_options("chunk_scan_backward"), backward_of=chunk_scan)
def _chunk_scan_backward(a: ChunkScan, dout: Tensor) -> Gradients:
    return empty_gradients(**a._asdict())


def _chunk_state_gradients(a: Tokens, seq_idx: Tensor | None, dout: Tensor) -> Gradients:
    _refuse_packing(seq_idx)
    return _chunk_state_backward(a, dout)


def _keep_passing(a: Passing, entering: Tensor, final: Tensor) -> dict[str, Any]:
    """Entering states that were rounded may have overflowed, so backward computes those again."""
    return a._asdict() | (
        {"entering": None} if entering.dtype != final.dtype else {"entering": entering, "states": None}
    )


def _passing_gradients(a: Passing, entering: Tensor | None, dentering: Tensor, dfinal: Tensor) -> Gradients:
    _refuse_packing(a.seq_idx)
    if entering is None:
        entering, _ = state_passing(a._replace(dtype=dfinal.dtype))
    return _state_passing_backward(entering, a.dA_chunk_cumsum, dentering, dfinal, a.initial_states)


def _refuse_packing(seq_idx: Tensor | None) -> None:
    if seq_idx is not None:
        raise RuntimeError("mamba3.ssd's stages have no gradient with seq_idx")


chunk_state.differentiate(_chunk_state_gradients)
state_passing.differentiate(_passing_gradients, _keep_passing)
