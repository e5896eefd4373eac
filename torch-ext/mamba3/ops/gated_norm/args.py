"""The checked record in which the gated norm's arguments travel."""

from typing import NamedTuple

from torch import Tensor


class Norm(NamedTuple):
    x: Tensor  # (rows, width)
    z: Tensor | None  # likewise, in x's dtype
    weight: Tensor  # (width,)
    bias: Tensor | None  # (width,)
    eps: float
    size: int  # of a group
    norm_before_gate: bool


def empty_gradients(n: Norm, dz: Tensor | None = None) -> list[Tensor | None]:
    """Room for the gradients of the four tensors, but for z's if that is given."""
    return [
        dz if i == 1 and dz is not None else None if t is None else t.new_empty(t.shape) for i, t in enumerate(n[:4])
    ]


def check_eps(name: str, eps: float) -> None:
    if not isinstance(eps, (float, int)):
        raise TypeError(f"{name} must be a number, got {type(eps).__name__}")
    if not eps >= 0:
        raise ValueError(f"{name} must be at least 0, got {eps}")
