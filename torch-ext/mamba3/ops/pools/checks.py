"""What a pool and its indices must be, beyond their shapes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime.checks import check_unexpanded as check_unexpanded


def check_writable(name: str, pool: Sequence[Tensor]) -> None:
    angle, ssm, k, v = pool
    if angle.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"{name}.angle must be float32 or float64 to be updated in place, got {angle.dtype}")
    if ssm.dtype is torch.float16:
        raise TypeError(f"{name}.ssm must be float32, bfloat16 or float64, got torch.float16, whose range it can pass")
    for field, x in (("angle", angle), ("ssm", ssm), ("k", k), ("v", v)):
        if 0 in x.stride():
            check_unexpanded(f"{name}.{field}", x)


def null_number(null_index: int | None) -> int:
    """The slot that stands for padding, as the operators take it."""
    if null_index is not None and (not isinstance(null_index, int) or isinstance(null_index, bool)):
        raise TypeError(f"null_index must be an int or None, got {type(null_index).__name__}")
    return -1 if null_index is None else null_index


def check_slots(
    state_indices: Tensor, slots: int, *, distinct: bool, name: str = "state_indices", null_index: int = -1
) -> None:
    """Check the values of `state_indices`, which is on the CPU."""
    live = [index for index in state_indices.tolist() if index >= 0 and index != null_index]
    if live and max(live) >= slots:
        raise ValueError(f"{name} must be below the pool's {slots} slots, got {max(live)}")
    if distinct and len(set(live)) < len(live):
        raise ValueError(f"{name} must name each slot at most once")
