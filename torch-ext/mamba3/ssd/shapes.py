"""Checks of the arguments of the scan and the state update, which read metadata only."""

from collections.abc import Mapping

import torch
from torch import Tensor

_FLOATS = frozenset((torch.bfloat16, torch.float32, torch.float16, torch.float64))


def sizes_of(name: str, x: Tensor, axes: str) -> torch.Size:
    """The shape of a tensor that sets sizes."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dim() != axes.count(",") + 1:
        raise ValueError(f"{name} must have the axes ({axes}), got shape {tuple(x.shape)}")
    return x.shape


def check(name: str, x: Tensor | None, device: torch.device, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """x is floating, and has one of the shapes, each of which is under the names of its axes."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in _FLOATS:
        raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, got {x.dtype}")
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
