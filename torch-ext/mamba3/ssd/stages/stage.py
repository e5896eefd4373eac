"""A stage as an opaque operator with a fake, the choice of its backend, and the shorter way for plain eager calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import jit
from ..._ops import ops
from ...dispatch import is_plain
from .. import opaque
from . import portable


class Stage:
    """Both backends have a function called `name`. It takes the operator's arguments, then the results to fill in.

    The tensors come first in `parameters`. `allocate` takes the arguments and returns the results: contiguous, and
    never an alias.
    """

    def __init__(self, name: str, parameters: str, results: int, allocate: Callable[..., Sequence[Tensor]]) -> None:
        self.name, self.allocate, self.tensors = name, allocate, parameters.count("Tensor")
        returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
        self.qualified_name = opaque.define(
            f"ssd_{name}",
            f"({parameters}) -> {returns}",
            self._run,
            lambda *arguments: _unwrapped(allocate(*arguments)),
        )
        self.operator = getattr(ops, f"ssd_{name}").default

    def __call__(self, *arguments: Any) -> Any:
        watched = opaque.needs_operator("a stage of mamba3.ssd", arguments[: self.tensors])
        return self.operator(*arguments) if watched else self._run(*arguments)

    def into(self, result: Tensor, *arguments: Any) -> Tensor:
        """Write the only result into the caller's tensor. Gradients must be off."""
        if not (is_plain((result, *arguments[: self.tensors])) and result.is_contiguous()):
            return result.copy_(self(*arguments))
        self._fill(arguments, (result,))
        torch.autograd.graph.increment_version(result)
        return result

    def _run(self, *arguments: Any) -> Any:
        results = self.allocate(*arguments)
        self._fill(arguments, results)
        return _unwrapped(results)

    def _fill(self, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
        tensors = [x for x in arguments[: self.tensors] if x is not None]
        device = tensors[0].device
        # The kernels compute in float32, and may assume that there is something to read.
        ordinary = all(x.numel() for x in tensors) and all(x.dtype != torch.float64 for x in (*tensors, *results))
        if ordinary and jit.serves(device, "mamba3.ssd"):
            from . import kernels

            getattr(kernels, self.name)(*arguments, *results)
        else:
            with torch.autocast(device.type, enabled=False):
                getattr(portable, self.name)(*arguments, *results)


def _unwrapped(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
