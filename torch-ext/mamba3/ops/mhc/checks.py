"""Checks of the arguments, which read metadata only."""

from torch import Tensor

from ..._runtime.counts import check_count
from ..._runtime.precision import check_floating

MIN_COPIES, MAX_COPIES = 2, 8  # a thread holds a token's n(n + 1) mixes, and their gradients, in registers


def stream(residual: Tensor) -> None:
    check_floating("residual", residual)
    if residual.dim() < 2 or not MIN_COPIES <= residual.shape[-2] <= MAX_COPIES or residual.shape[-1] == 0:
        raise ValueError(
            f"residual must have shape (..., n, h) with n from {MIN_COPIES} to {MAX_COPIES} and h ≥ 1, "
            f"got {tuple(residual.shape)}"
        )


def companion(name: str, x: Tensor, residual: Tensor, axes: str, shape: tuple[int, ...]) -> None:
    check_floating(name, x)
    if x.device != residual.device:
        raise ValueError(f"{name} must be on residual's device, {residual.device}, got {x.device}")
    if x.dim() != len(shape) or x.shape != shape:
        raise ValueError(f"{name} must have shape ({axes}) = {shape}, got {tuple(x.shape)}")


def copies(mhc_mult: int) -> None:
    check_count("mhc_mult", mhc_mult)
    if not MIN_COPIES <= mhc_mult <= MAX_COPIES:
        raise ValueError(f"mhc_mult must be from {MIN_COPIES} to {MAX_COPIES}, got {mhc_mult}")


def number(name: str, x: float) -> float:
    if not isinstance(x, (float, int)):
        raise TypeError(f"{name} must be a number, got {type(x).__name__}")
    return float(x)


def eps(name: str, x: float) -> float:
    if not number(name, x) >= 0:
        raise ValueError(f"{name} must be at least 0, got {x}")
    return float(x)
