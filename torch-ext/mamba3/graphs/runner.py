"""What the two modes share: when a call just runs, and how its arguments are taken apart."""

import inspect
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import torch_compat
from .._runtime.warnings import warn
from . import cuda
from .manager import LOCK, Cache
from .options import Options
from .trees import Tree, call_tree, flatten
from .watch import Watch


class _Thread(threading.local):
    inside = False  # a captured function is running


_thread = _Thread()


def runs_as_it_is() -> bool:
    """Whether gradients are on, no GPU is in use, or an enclosing capture or trace has to see the operators."""
    return (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or not cuda.in_use()
        or _thread.inside
        or torch_compat.is_intercepted(function_modes=False)
        or cuda.is_capturing()
    )


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tree: Tree  # of (args, kwargs)
    tensors: list[Tensor]
    dynamic: dict[int, list[int]]  # the dynamic axes of the tensors that have any

    def static_kinds(self) -> Hashable:
        """Each tensor's dtype, and its sizes along the other axes."""
        return tuple(
            (x.dtype, *[None if axis in self.dynamic.get(i, ()) else size for axis, size in enumerate(x.shape)])
            for i, x in enumerate(self.tensors)
        )


class Runner(ABC):
    """Captures one function, or one method for one object. Each call brings that object, which holds the runner."""

    def __init__(self, function: Callable[..., Any], signature: inspect.Signature, name: str, options: Options) -> None:
        self.function, self.signature, self.name, self.options = function, signature, name, options
        self.cache = Cache(options.manager, name)
        self.watch: Watch | None = None
        parameters = signature.parameters.values()
        self._positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")

    def __call__(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with LOCK:
            _thread.inside = True
            try:
                return self.run(owner, args, kwargs)
            finally:
                _thread.inside = False

    @abstractmethod
    def run(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def watched(self, owner: Any) -> Watch:
        """What the function now reaches. If that has changed, the graphs go."""
        watch = self.watch
        if watch is None or not watch.holds():
            if watch is not None and (changed := watch.change()):
                self.cache.drop(f"{changed} changed")
            watch = self.watch = Watch(self.function, owner)
        return watch

    def bound(self, owner: Any) -> Callable[..., Any]:
        return self.function if owner is None else self.function.__get__(owner)

    def parse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if kwargs:  # f(x=x) is the same call as f(x)
            bound = self.signature.bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        tensors: list[Tensor] = []
        dynamic: dict[int, list[int]] = {}
        trees = []
        names = (self._positional + [self._rest] * len(args))[: len(args)]
        for name, value in (*zip(names, args, strict=True), *kwargs.items()):
            first = len(tensors)
            trees.append(flatten(value, tensors, f"argument {name!r} of {self.name}"))
            if axes := self.options.dynamic_dims.get(name):
                for i in range(first, len(tensors)):
                    dynamic[i] = _within(axes, tensors[i].ndim, name)
        return Arguments(args, kwargs, call_tree(trees, len(args), tuple(kwargs)), tensors, dynamic)

    def warn_unplaced(self) -> None:
        message = f"{self.name} runs eagerly, because neither its arguments nor what it is seen to use hold a tensor"
        warn(message, RuntimeWarning)


def _within(axes: tuple[int, ...], ndim: int, name: str) -> list[int]:
    for axis in axes:
        if not -ndim <= axis < ndim:
            raise ValueError(f"dynamic_arg_dims gives {name!r} the axis {axis}, but it has {ndim} dimensions")
    return [axis % ndim for axis in axes]
