"""The checks of arguments that Mamba-2's functions share, which read metadata only."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .._runtime.precision import check_floating
from .scan.checks import check_integers


def sizes_of(name: str, x: Tensor, axes: str) -> torch.Size:
    """The shape of a tensor that sets sizes."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dim() != axes.count(",") + 1:
        raise ValueError(f"{name} must have the axes ({axes}), got shape {tuple(x.shape)}")
    return x.shape


def check(name: str, x: Tensor | None, device: torch.device, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """x is floating, and has one of the shapes, each of which is under the names of its axes."""
    x = check_floating(name, x)
    if x.device != device:
        raise ValueError(f"{name} must be on x's device, {device}, got {x.device}")
    for shape in shapes.values():
        if x.dim() == len(shape) and x.shape == shape:
            return
    wanted = " or ".join(f"({axes}) = {shape}" for axes, shape in shapes.items())
    raise ValueError(f"{name} must have shape {wanted}, got {tuple(x.shape)}")


def check_optional(name: str, x: Tensor | None, device: torch.device, shapes: Mapping[str, tuple[int, ...]]) -> None:
    if x is not None:
        check(name, x, device, shapes)


def check_sizes(H: int, P: int, G: int, N: int) -> None:
    if H == 0 or P == 0:
        raise ValueError(f"x must have H ≥ 1 and P ≥ 1, got H = {H} and P = {P}")
    if G == 0 or N == 0:
        raise ValueError(f"B must have G ≥ 1 and N ≥ 1, got G = {G} and N = {N}")
    if H % G != 0:
        raise ValueError(f"the groups of B and C must divide the heads of x, got G = {G} and H = {H}")


def checked_limit(limit: Sequence[float]) -> tuple[float, float]:
    if not (isinstance(limit, (tuple, list)) and len(limit) == 2 and all(isinstance(x, (int, float)) for x in limit)):
        raise TypeError(f"dt_limit must be a pair of numbers, got {limit!r}")
    low, high = limit
    if not low <= high:
        raise ValueError(f"dt_limit must be (lowest, highest), got {limit!r}")
    return low, high


def check_state_dtype(state_dtype: torch.dtype | None) -> None:
    if state_dtype is not None and not (isinstance(state_dtype, torch.dtype) and state_dtype.is_floating_point):
        raise TypeError(f"state_dtype must be a floating torch.dtype or None, got {state_dtype!r}")


def check_per_sequence(name: str, x: Tensor | None, batch: int, device: torch.device) -> None:
    """x is None, or has an integer for each sequence."""
    if x is not None:
        check_integers(name, x, device, "x")
        if x.shape != (batch,):
            raise ValueError(f"{name} must have shape (batch,) = {(batch,)}, got {tuple(x.shape)}")
