"""What the operators around the Mamba-2 scan have in common."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._ops import add_op_namespace_prefix
from ..dispatch import is_plain, needs_gradient

_warned: set[str] = set()


def define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> str:
    """Register an operator for every device, and return its full name."""
    name = add_op_namespace_prefix(name)
    torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(name, "default", kernel)
    torch.library.register_fake(name, fake)
    return name


def differentiate(
    function: str, forward: str, backward: str, keep: Callable[..., None], gradients: Callable[..., Any]
) -> None:
    """Give the forward operator its gradient, and make the backward one refuse a second order."""

    def refuse(ctx: Any, *grads: Any) -> NoReturn:
        raise RuntimeError(f"{function} has no double backward")

    torch.library.register_autograd(forward, gradients, setup_context=keep)
    torch.library.register_autograd(backward, refuse)


def needs_operator(function: str, tensors: Sequence[Any]) -> bool:
    """Whether autograd or a tracer must see the call. Tangents are refused, since an operator would drop them."""
    dual = forward_ad._current_level >= 0
    if dual and any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise RuntimeError(f"{function} has no forward-mode derivative")
    return not is_plain(tensors) or needs_gradient(tensors)


def present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [x for x in tensors if x is not None]


def spread(grads: Sequence[Tensor], inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The gradients of the inputs that are present, with None for the others."""
    remaining = iter(grads)
    return [None if x is None else next(remaining) for x in inputs]


def warn_slower(reason: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"mamba3 takes a slower path: {reason}", stacklevel=2)
