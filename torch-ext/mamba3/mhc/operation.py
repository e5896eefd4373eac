"""An opaque operator with a fake, the choice of its backend, and the shorter way for plain eager calls."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import jit
from .._ops import add_op_namespace_prefix, ops
from ..dispatch import is_plain, needs_gradient
from . import portable


class Operation:
    """Both backends have a function called `name`. It takes the operator's arguments, then the results to fill in.

    `allocate` takes the arguments and returns the results: contiguous, and never an alias. `group` gathers arguments
    and results into the records that the backends take.
    """

    def __init__(
        self,
        name: str,
        parameters: str,
        results: int,
        allocate: Callable[..., Sequence[Tensor]],
        group: Callable[[Sequence[Any]], Sequence[Any]] = tuple,
    ) -> None:
        self.name, self.allocate, self.group = name, allocate, group
        self.qualified_name = add_op_namespace_prefix(f"mhc_{name}")
        returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
        torch.library.define(self.qualified_name, f"({parameters}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(self.qualified_name, "default", self._run)
        torch.library.register_fake(self.qualified_name, lambda *arguments: _unwrapped(allocate(*arguments)))
        self.operator = getattr(ops, f"mhc_{name}").default

    def differentiate(self, backward: "Operation", keep: Callable[..., None], gradients: Callable[..., Any]) -> None:
        torch.library.register_autograd(self.qualified_name, gradients, setup_context=keep)
        torch.library.register_autograd(backward.qualified_name, _refuse_second_order)

    def __call__(self, *arguments: Any) -> Any:
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            raise RuntimeError("mamba3.mhc has no forward-mode derivative; its references have")
        if is_plain(tensors) and not needs_gradient(tensors):
            return self._run(*arguments)
        return self.operator(*arguments)

    def fill(self, *operands: Any) -> None:
        """Takes the arguments, the stream or its like first, and then the results."""
        first = operands[0]
        # The kernels compute in float32, and may assume that there is something to read.
        ordinary = first.numel() and not any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in operands)
        if ordinary and jit.serves(first.device, "mamba3.mhc"):
            from . import kernels

            getattr(kernels, self.name)(*self.group(operands))
        else:
            with torch.autocast(first.device.type, enabled=False):
                getattr(portable, self.name)(*self.group(operands))

    def _run(self, *arguments: Any) -> Any:
        results = self.allocate(*arguments)
        self.fill(*arguments, *results)
        return _unwrapped(results)


def _unwrapped(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _refuse_second_order(ctx: Any, *grads: Any) -> NoReturn:
    raise RuntimeError("mamba3.mhc has no double backward; its references have")
