"""An operator that has Triton kernels and a PyTorch form, both of which fill in results allocated for them."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import jit
from .opaque import Operator


class Forms(NamedTuple):
    """The two forms of a subpackage's operations."""

    subpackage: str  # also the prefix of its operators' names
    portable: ModuleType
    kernels: Callable[[], ModuleType]  # imports them, and with them triton
    # The kernels assume that there is something to read: in the first argument, or else in every tensor among them.
    first_decides: bool


class Operation(Operator):
    """Both forms have a function called `function`. It takes the operator's arguments, then the results to fill in.

    The first argument is a tensor. `allocate` takes the arguments and returns the results: contiguous, and never an
    alias. `group` gathers arguments and results into the records that the forms take.
    """

    def __init__(
        self,
        forms: Forms,
        function: str,
        parameters: str,
        results: int,
        allocate: Callable[..., Sequence[Tensor]],
        group: Callable[[Sequence[Any]], Sequence[Any]] = tuple,
    ) -> None:
        self.forms, self.function, self.allocate, self.group = forms, function, allocate, group
        returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
        super().__init__(
            f"mamba3.{forms.subpackage}",
            f"{forms.subpackage}_{function}",
            f"({parameters}) -> {returns}",
            self._run,
            lambda *arguments: _unwrapped(allocate(*arguments)),
            hint="; its references have",
        )

    def fill(self, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
        """Write the results, unseen by autograd and tracers."""
        forms, first, operands = self.forms, arguments[0], (*arguments, *results)
        readable = first.numel() if forms.first_decides else all(x.numel() for x in arguments if isinstance(x, Tensor))
        # The kernels compute in float32.
        ordinary = readable and not any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in operands)
        if ordinary and jit.serves(first.device, self.user):
            getattr(forms.kernels(), self.function)(*self.group(operands))
        else:
            with torch.autocast(first.device.type, enabled=False):
                getattr(forms.portable, self.function)(*self.group(operands))

    def _run(self, *arguments: Any) -> Any:
        results = self.allocate(*arguments)
        self.fill(arguments, results)
        return _unwrapped(results)


def _unwrapped(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
