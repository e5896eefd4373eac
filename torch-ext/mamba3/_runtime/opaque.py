"""Opaque operators: their registration, the derivatives that they refuse, and the shorter way past them.

`user` names, in an error, what the caller called. A `hint` follows the error, and may say what has that derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._ops import add_op_namespace_prefix, ops
from .dispatch import is_plain, needs_gradient
from .op import NAMES


def define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> str:
    """Register an operator for every device, and return its full name."""
    name = add_op_namespace_prefix(name)
    torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(name, "default", kernel)
    torch.library.register_fake(name, fake)
    NAMES.append(name)
    return name


def differentiate(
    user: str, forward: str, backward: str, keep: Callable[..., None], gradients: Callable[..., Any], hint: str = ""
) -> None:
    """Give the forward operator its gradient, and make the backward one refuse a second order."""

    def refuse(ctx: Any, *grads: Any) -> NoReturn:
        raise RuntimeError(f"{user} has no double backward{hint}")

    torch.library.register_autograd(forward, gradients, setup_context=keep)
    torch.library.register_autograd(backward, refuse)


def refuse_tangents(user: str, tensors: Sequence[Any], hint: str = "") -> None:
    """An operator would drop them in silence."""
    dual = forward_ad._current_level >= 0
    if dual and any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise RuntimeError(f"{user} has no forward-mode derivative{hint}")


def needs_operator(user: str, tensors: Sequence[Any], hint: str = "") -> bool:
    """Whether autograd or a tracer must see the call. Tangents are refused."""
    if is_plain(tensors):
        return needs_gradient(tensors)
    refuse_tangents(user, tensors, hint)
    return True


class Operator:
    """An operator to call. Plain eager calls without gradients go straight to `run`."""

    def __init__(
        self, user: str, name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], hint: str = ""
    ) -> None:
        self.user, self.hint, self.run = user, hint, run
        self.name = define(name, schema, run, fake)
        self.operator = getattr(ops, name).default

    def __call__(self, *arguments: Any) -> Any:
        watched = needs_operator(self.user, [x for x in arguments if isinstance(x, Tensor)], self.hint)
        return self.operator(*arguments) if watched else self.run(*arguments)

    def differentiate(self, backward: "Operator", keep: Callable[..., None], gradients: Callable[..., Any]) -> None:
        differentiate(self.user, self.name, backward.name, keep, gradients, self.hint)


def present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [x for x in tensors if x is not None]


def spread(grads: Sequence[Tensor], inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The gradients of the inputs that are present, with None for the others."""
    remaining = iter(grads)
    return [None if x is None else next(remaining) for x in inputs]
