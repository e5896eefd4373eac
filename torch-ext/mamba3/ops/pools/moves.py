"""Moves between a pool and a batch: one compiled kernel each for plain calls without gradients, else `portable`'s."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime import compiled
from ..._runtime.backends import use_cuda
from ..._runtime.op import is_direct, operator
from ..scan.state import State
from . import portable
from .checks import check_slots


@operator("checked_indices", fake=lambda indices, *others: indices.clone())
def checked_indices(indices: Tensor, slots: int, distinct: bool) -> Tensor:
    """Checks the values of indices on the CPU. What follows reads this copy, so a compiler cannot drop the check."""
    check_slots(indices, slots, distinct=distinct)
    return indices.clone()


def take(pool: State, indices: Tensor, slots: int) -> State:
    """Each sequence's row, and zeros for padding."""
    if not (is_direct((*pool, indices)) and _use_cuda(pool.ssm, pool)):
        return State(*portable.take(pool, indices, slots))
    dtypes = (None, torch.float32, None, None)  # the scan would convert any other ssm
    state = State(*(x.new_empty(len(indices), *x.shape[1:], dtype=d) for x, d in zip(pool, dtypes, strict=True)))
    compiled.launch("cuda_move_states", state.ssm, *pool, *state, indices, slots, False)
    return state


@operator("put_states", fake=lambda *arguments: None, mutates=("pool",))
def put(pool: State, state: State, indices: Tensor | None, slots: int) -> None:
    if _use_cuda(state.ssm, (*pool, *state)):
        compiled.launch("cuda_move_states", state.ssm, *state, *pool, indices, slots, True)
    else:
        portable.put(pool, indices, slots, state)


def without_padding(y: Tensor, indices: Tensor, slots: int, cu_seqlens: Tensor | None) -> Tensor:
    """It may write to y, which is contiguous."""
    if is_direct((y, indices)) and _use_cuda(y, (y,)):
        compiled.launch("cuda_clear_padding", y, y, indices, slots, cu_seqlens)
        return y
    return portable.without_padding(y, indices, slots, cu_seqlens) if y.numel() else y


def _use_cuda(x: Tensor, tensors: Sequence[Tensor]) -> bool:
    return use_cuda("auto", x, _refusal, tensors, warn_device=False)


def _refusal(tensors: Sequence[Tensor]) -> str | None:
    return "the CUDA moves take no state in float64" if any(x.dtype is torch.float64 for x in tensors) else None
