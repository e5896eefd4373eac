"""Moves between a pool and a batch: one compiled kernel each for plain calls without gradients, else `portable`'s."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._ops import ops
from ..._runtime import compiled, opaque
from ..._runtime.dispatch import is_plain, needs_gradient
from ..scan.state import State
from . import portable
from .checks import check_slots


def checked_indices(indices: Tensor, slots: int, distinct: bool) -> Tensor:
    """The indices, whose values are checked if they are on the CPU."""
    if not indices.is_cpu:
        return indices
    if not is_plain((indices,)):
        return ops.checked_indices.default(indices, slots, distinct)
    check_slots(indices, slots, distinct=distinct)
    return indices


def take(pool: Sequence[Tensor], indices: Tensor, slots: int) -> State:
    if not _compiled_serves(*pool, indices):
        return State(*portable.take(pool, indices, slots))
    dtypes = (None, torch.float32, None, None)  # the scan would convert any other ssm
    state = State(*(x.new_empty(len(indices), *x.shape[1:], dtype=d) for x, d in zip(pool, dtypes, strict=True)))
    compiled.launch("cuda_move_states", state.ssm, *pool, *state, indices, slots, False)
    return state


def put(pool: Sequence[Tensor], indices: Tensor | None, slots: int, state: Sequence[Tensor]) -> None:
    with torch.no_grad():
        (_put if is_plain((*pool, *state, indices)) else ops.put_states.default)(*pool, *state, indices, slots)


def without_padding(y: Tensor, indices: Tensor, slots: int, cu_seqlens: Tensor | None) -> Tensor:
    """It may write to y, which is contiguous."""
    if y.numel() == 0:
        return y
    if not _compiled_serves(y, indices):
        return portable.without_padding(y, indices, slots, cu_seqlens)
    compiled.launch("cuda_clear_padding", y, y, indices, slots, cu_seqlens)
    return y


def _compiled_serves(*tensors: Tensor) -> bool:
    return (
        is_plain(tensors)
        and not needs_gradient(tensors)
        and compiled.unavailable(tensors[0].device) is None
        and all(x.dtype is not torch.float64 for x in tensors)
    )


def _put(*inputs: Any) -> None:
    pool, state, (indices, slots) = inputs[:4], State(*inputs[4:8]), inputs[8:]
    with torch.no_grad():
        if not _compiled_serves(*pool, *state):
            return portable.put(pool, indices, slots, state)
    compiled.launch("cuda_move_states", state.ssm, *state, *pool, indices, slots, True)
    torch.autograd.graph.increment_version(pool)  # so that a backward which saved the old state raises


def _checked_copy(indices: Tensor, slots: int, distinct: bool) -> Tensor:
    check_slots(indices, slots, distinct=distinct)
    return indices.clone()


_CHECKED_INDICES = opaque.define(
    "checked_indices",
    "(Tensor indices, SymInt slots, bool distinct) -> Tensor",
    _checked_copy,
    lambda indices, *_: indices.clone(),
)
_PUT = opaque.define(
    "put_states",
    "(Tensor(a!) pool_angle, Tensor(b!) pool_ssm, Tensor(c!) pool_k, Tensor(d!) pool_v, "
    "Tensor angle, Tensor ssm, Tensor k, Tensor v, Tensor? indices, SymInt slots) -> ()",
    _put,
    lambda *_: None,
)
FAKE_OPS = (_CHECKED_INDICES, _PUT)
