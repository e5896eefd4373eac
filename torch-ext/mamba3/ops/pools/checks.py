"""What a pool and its indices must be, beyond their shapes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..scan.checks import check_integers
from ..scan.state import State


def check_writable(name: str, pool: Sequence[Tensor]) -> None:
    angle, ssm = pool[:2]
    if angle.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"{name}.angle must be float32 or float64 to be updated in place, got {angle.dtype}")
    if ssm.dtype is torch.float16:
        raise TypeError(f"{name}.ssm must be float32, bfloat16 or float64, got torch.float16, whose range it can pass")
    for field, x in zip(State._fields, pool, strict=True):
        check_unexpanded(f"{name}.{field}", x)


def check_unexpanded(name: str, x: Tensor) -> None:
    strides = x.stride()
    if 0 in strides and any(size > 1 and step == 0 for size, step in zip(x.shape, strides, strict=True)):
        raise ValueError(f"{name} is updated in place, so it must not be expanded; got strides {strides}")


def check_indices(state_indices: Tensor, symbol: str, sequences: int, device: torch.device) -> None:
    check_integers("state_indices", state_indices, device)
    shape = tuple(state_indices.shape)
    if shape != (sequences,):
        raise ValueError(f"state_indices must have shape ({symbol},) = {(sequences,)}, got {shape}")


def check_slots(state_indices: Tensor, slots: int, *, distinct: bool, name: str = "state_indices") -> None:
    """Check the values of `state_indices`, which is on the CPU."""
    live = [index for index in state_indices.tolist() if index >= 0]
    if live and max(live) >= slots:
        raise ValueError(f"{name} must be below the pool's {slots} slots, got {max(live)}")
    if distinct and len(set(live)) < len(live):
        raise ValueError(f"{name} must name each slot at most once")
