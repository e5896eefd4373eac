"""A stage as an opaque operator with a fake, the choice of its backend, and the shorter way for plain eager calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ... import jit
from ..._ops import add_op_namespace_prefix, ops
from ...dispatch import is_plain, needs_gradient
from . import portable


class Stage:
    """Both backends have a function called `name`. It takes the operator's arguments, then the results to fill in.

    The tensors come first in `parameters`. `allocate` takes the arguments and returns the results: contiguous, and
    never an alias.
    """

    def __init__(self, name: str, parameters: str, results: int, allocate: Callable[..., Sequence[Tensor]]) -> None:
        self.name, self.allocate, self.tensors = name, allocate, parameters.count("Tensor")
        self.qualified_name = add_op_namespace_prefix(f"ssd_{name}")
        returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
        torch.library.define(self.qualified_name, f"({parameters}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(self.qualified_name, "default", self._run)
        torch.library.register_fake(self.qualified_name, lambda *arguments: _unwrapped(allocate(*arguments)))
        self.operator = getattr(ops, f"ssd_{name}").default

    def __call__(self, *arguments: Any) -> Any:
        tensors = arguments[: self.tensors]
        if forward_ad._current_level >= 0 and any(_has_tangent(x) for x in tensors):
            raise RuntimeError("mamba3.ssd's stages have no forward-mode derivative; their references have")
        if is_plain(tensors) and not needs_gradient(tensors):
            return self._run(*arguments)
        return self.operator(*arguments)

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


def _has_tangent(x: Tensor | None) -> bool:
    return x is not None and forward_ad.unpack_dual(x).tangent is not None
