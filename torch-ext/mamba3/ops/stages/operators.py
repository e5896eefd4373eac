"""The stages' operators: their schemas, the layouts of their results, and their gradients."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._runtime.operation import Forms, Operation
from ..._runtime.precision import wide_dtype
from . import portable

Results = Sequence[Tensor]
Gradients = tuple[Tensor | None, ...]


@functools.cache
def _kernels() -> ModuleType:
    from . import kernels

    return kernels


def _cumsum_results(dt: Tensor, A: Tensor, dt_bias: Tensor | None, L: int, *options: Any) -> Results:
    batch, S, H = dt.shape
    shape, dtype = (batch, H, (S + L - 1) // L, L), wide_dtype(dt, A, dt_bias)
    return dt.new_empty(shape, dtype=dtype), dt.new_empty(shape, dtype=dtype)


def _chunk_state_results(
    B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor, seq_idx: Tensor | None, dtype: torch.dtype | None
) -> Results:
    batch, _, H, P = x.shape
    return (x.new_empty(batch, dt.shape[2], H, P, B.shape[3], dtype=dtype or wide_dtype(B, x, dt, dA_cumsum)),)


def _passing_results(
    states: Tensor, sums: Tensor, initial: Tensor | None, seq_idx: Tensor | None, L: int, dtype: torch.dtype
) -> Results:
    batch, _, H, dim = states.shape
    final = states.new_empty(batch, H, dim, dtype=wide_dtype(states, sums, initial))
    return states.new_empty(states.shape, dtype=dtype), final


def _varlen_results(B: Tensor, x: Tensor, dt: Tensor, sums: Tensor, cu_seqlens: Tensor, states: Tensor) -> Results:
    return (states.new_empty(cu_seqlens.shape[0] - 1, *states.shape[1:]),)


def _chunk_scan_results(B: Tensor, C: Tensor, x: Tensor, *others: Any) -> Results:
    return (x.new_empty(x.shape),)


def _gradient_results(*arguments: Any) -> Results:
    """One like each argument but the last, which is the gradient fed back. That of an absent argument is empty."""
    return [arguments[0].new_empty(0) if x is None else x.new_empty(x.shape) for x in arguments[:-1]]


def _passing_gradient_results(entering: Tensor, sums: Tensor, dentering: Tensor, dfinal: Tensor) -> Results:
    return dentering.new_empty(dentering.shape), sums.new_empty(sums.shape), dfinal.new_empty(dfinal.shape)


_FORMS = Forms("ssd", portable, _kernels, first_decides=False)
_TOKENS = "Tensor B, Tensor x, Tensor dt, Tensor dA_cumsum"
_SCAN = "Tensor B, Tensor C, Tensor x, Tensor dt, Tensor dA_cumsum, Tensor prev_states, Tensor? D, Tensor? z"

CUMSUM = Operation(
    _FORMS,
    "chunk_cumsum",
    "Tensor dt, Tensor A, Tensor? dt_bias, int chunk_size, bool softplus, float low, float high",
    2,
    _cumsum_results,
)
CHUNK_STATE = Operation(
    _FORMS, "chunk_state", f"{_TOKENS}, Tensor? seq_idx, ScalarType? dtype", 1, _chunk_state_results
)
STATE_PASSING = Operation(
    _FORMS,
    "state_passing",
    "Tensor states, Tensor dA_chunk_cumsum, Tensor? initial_states, Tensor? seq_idx, int chunk_size, ScalarType dtype",
    2,
    _passing_results,
)
VARLEN = Operation(
    _FORMS, "chunk_state_varlen", f"{_TOKENS}, Tensor cu_seqlens, Tensor chunk_states", 1, _varlen_results
)
CHUNK_SCAN = Operation(_FORMS, "chunk_scan", _SCAN, 1, _chunk_scan_results)

_CHUNK_STATE_BACKWARD = Operation(_FORMS, "chunk_state_backward", f"{_TOKENS}, Tensor dstates", 4, _gradient_results)
_STATE_PASSING_BACKWARD = Operation(
    _FORMS,
    "state_passing_backward",
    "Tensor entering, Tensor dA_chunk_cumsum, Tensor dentering, Tensor dfinal",
    3,
    _passing_gradient_results,
)
_CHUNK_SCAN_BACKWARD = Operation(_FORMS, "chunk_scan_backward", f"{_SCAN}, Tensor dy", 8, _gradient_results)
_BACKWARDS = (_CHUNK_STATE_BACKWARD, _STATE_PASSING_BACKWARD, _CHUNK_SCAN_BACKWARD)

FAKE_OPS: tuple[str, ...] = tuple(
    stage.name for stage in (CUMSUM, CHUNK_STATE, STATE_PASSING, VARLEN, CHUNK_SCAN, *_BACKWARDS)
)


def _keep_tensors(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*(x for x in inputs if x is None or isinstance(x, Tensor)))


def _chunk_state_gradients(ctx: Any, dstates: Tensor) -> Gradients:
    B, x, dt, dA_cumsum, seq_idx, *_ = ctx.saved_tensors
    _refuse_packing(seq_idx)
    return *_CHUNK_STATE_BACKWARD(B, x, dt, dA_cumsum, dstates), None, None


def _keep_passing(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    # Entering states that were rounded may have overflowed, so backward computes those again.
    entering, final = output
    ctx.rounded = entering.dtype != final.dtype
    ctx.save_for_backward(inputs[0] if ctx.rounded else entering, *inputs[1:4])


def _passing_gradients(ctx: Any, dentering: Tensor, dfinal: Tensor) -> Gradients:
    kept, sums, initial, seq_idx = ctx.saved_tensors
    _refuse_packing(seq_idx)
    entering = STATE_PASSING(kept, sums, initial, None, 0, dfinal.dtype)[0] if ctx.rounded else kept
    dstates, dsums, dinitial = _STATE_PASSING_BACKWARD(entering, sums, dentering, dfinal)
    return dstates, dsums, None if initial is None else dinitial.to(initial.dtype), None, None, None


def _chunk_scan_gradients(ctx: Any, dy: Tensor) -> Gradients:
    inputs = ctx.saved_tensors
    return tuple(None if x is None else grad for x, grad in zip(inputs, _CHUNK_SCAN_BACKWARD(*inputs, dy), strict=True))


def _refuse_packing(seq_idx: Tensor | None) -> None:
    if seq_idx is not None:
        raise RuntimeError("mamba3.ssd's stages have no gradient with seq_idx")


CHUNK_STATE.differentiate(_CHUNK_STATE_BACKWARD, _keep_tensors, _chunk_state_gradients)
STATE_PASSING.differentiate(_STATE_PASSING_BACKWARD, _keep_passing, _passing_gradients)
CHUNK_SCAN.differentiate(_CHUNK_SCAN_BACKWARD, _keep_tensors, _chunk_scan_gradients)
