"""What a function reads besides its arguments, and a check, cheap enough for every call, that none of it changed."""

import dis
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import compress
from operator import getitem, is_
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._runtime import torch_compat
from .manager import GraphManager
from .trees import SCALARS

# How many plain objects in a row the search enters. Any deeper and a logger leads to half of the process.
_OBJECT_DEPTH = 2
_ATTACHED = f"{__package__}.api"  # defines what `capture` stores in a module
_MODULE_INTERNALS = frozenset(vars(Module())) - {"training"}
_GONE = (LookupError, AttributeError, TypeError, ValueError, RuntimeError)  # a slot was deleted, or holds another kind


class Unwatched:
    """What holds watches inside a module. A watch that held it in turn would make a cycle."""


class _Attributes:
    """An object's attributes as items."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __getitem__(self, name: str) -> Any:
        return getattr(self.target, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.target, name, value)


class _Slots(NamedTuple):
    """Places that hold a value, as parallel lists, so that reading them all is one loop in C."""

    holders: list[Any]
    keys: list[Any]
    names: list[str]

    def add(self, holder: Any, key: Any, name: str) -> None:
        self.holders.append(holder)
        self.keys.append(key)
        self.names.append(name)

    def read(self) -> Iterator[Any]:
        return map(getitem, self.holders, self.keys)


class Watch:
    """The tensors, modules and scalars that `function` reaches, as a method of `owner` if there is one.

    It holds `owner` weakly, since the owner holds it. A tensor is known by its address, shape, strides and dtype, and
    is not kept alive once replaced.
    """

    def __init__(self, function: Callable[..., Any], owner: Any) -> None:
        self._tensors, self._others = _Slots([], [], []), _Slots([], [], [])
        self._sized: list[Any] = []
        self._seen: dict[tuple[int, int], bool] = {}
        self._owner_id = id(owner)
        self._globals: dict[str, Any] | None = None
        self._enter(function, "", 0)
        self._enter(owner, "self", 0)
        self._seen.clear()

        tensors = self.tensors()
        self._addresses, self._guards = list(map(Tensor.data_ptr, tensors)), _Guards(tensors)
        self._properties = list(map(_properties, tensors))
        self._values = list(self._others.read())
        self._sizes = list(map(len, self._sized))
        self.storages = frozenset(map(torch_compat.storage_address, tensors))
        self.devices = {x.device for x in tensors}

    def tensors(self) -> list[Tensor]:
        return list(self._tensors.read())

    def holds(self) -> bool:
        """Whether everything is as it was. If not, `change` says whether that matters."""
        try:
            tensors = self.tensors()
            if list(map(Tensor.data_ptr, tensors)) != self._addresses:
                return False
            if not self._guards.check(tensors):  # which also fails after a switch of autocast or inference mode
                if list(map(_properties, tensors)) != self._properties:
                    return False
                self._guards = _Guards(tensors)
            return all(map(is_, self._others.read(), self._values)) and list(map(len, self._sized)) == self._sizes
        except _GONE:
            return False

    def moved_tensor(self) -> str | None:
        """The name of a tensor that a graph would no longer find where it was."""
        for holder, key, name, old in zip(*self._tensors, self._properties, strict=True):
            with suppress(*_GONE):
                if _properties(holder[key]) == old:
                    continue
            return name
        return None

    def change(self) -> str | None:
        """The name of something that changed; None if scalars were only replaced by equal ones."""
        for holder, key, name, old in zip(*self._others, self._values, strict=True):
            with suppress(*_GONE):
                new = holder[key]
                if new is old or (isinstance(old, SCALARS) and type(new) is type(old) and repr(new) == repr(old)):
                    continue
            return name
        resized = list(map(len, self._sized)) != self._sizes
        return self.moved_tensor() or ("the length of a container, or a forward hook" if resized else None)

    def restore(self, tensors: list[Tensor]) -> None:
        """Put back what `tensors` returned."""
        for holder, key, x in zip(self._tensors.holders, self._tensors.keys, tensors, strict=True):
            with suppress(*_GONE):  # a tuple, which still has it
                holder[key] = x

    def _slot(self, holder: Any, key: Any, name: str, depth: int, always: bool) -> bool:
        """Watch holder[key] if it leads to a tensor or a module, or `always`, and say whether it is watched."""
        value = holder[key]
        if isinstance(value, Tensor):
            (self._tensors if _has_address(value) else self._others).add(holder, key, name)
            return True
        if type(value).__module__ == _ATTACHED or isinstance(value, Unwatched):  # it leads back to a watch
            return False
        wanted = self._enter(value, name, depth) or always
        if wanted:
            self._others.add(holder, key, name)
        return wanted

    def _enter(self, value: Any, name: str, depth: int) -> bool:
        if isinstance(value, SCALARS):
            return False
        visit = id(value), 0 if isinstance(value, Module) else depth
        if visit not in self._seen:
            self._seen[visit] = isinstance(value, Module)  # the answer for a cycle
            self._seen[visit] = self._search(value, name, depth)
        return self._seen[visit]

    def _search(self, value: Any, name: str, depth: int) -> bool:
        if isinstance(value, Module):
            self._search_module(value, name)
            return True
        if isinstance(value, FunctionType):
            return self._search_function(value, depth)
        if isinstance(value, MethodType):
            return self._enter(value.__func__, name, depth) | self._enter(value.__self__, name or "self", depth)
        if isinstance(value, functools.partial):
            return any([self._enter(part, name, depth) for part in (value.func, value.args, value.keywords)])
        if isinstance(value, list | tuple | dict):
            keys = list(value) if isinstance(value, dict) else range(len(value))
            keys = [key for key in keys if not isinstance(value[key], SCALARS)]
            found = any([self._slot(value, key, f"{name}[{key!r}]", depth, False) for key in keys])
            if found:
                self._sized.append(value)
            return found
        if depth == _OBJECT_DEPTH or isinstance(value, type | ModuleType | GraphManager):
            return False
        holder, names = self._attributes(value)
        return any([self._slot(holder, key, f"{name}.{key}", depth + 1, False) for key in names])

    def _attributes(self, value: Any) -> tuple[Any, list[str]]:
        names = list(getattr(value, "__dict__", ()))
        slots = [key for key in getattr(type(value), "__slots__", ()) if key[:2] != "__" and hasattr(value, key)]
        if id(value) == self._owner_id:
            return _Attributes(weakref.proxy(value)), names + slots
        return vars(value) if names and not slots else _Attributes(value), names + slots

    def _search_module(self, module: Module, name: str) -> None:
        for members in (module._parameters, module._buffers, module._modules):
            for key in members:
                self._slot(members, key, f"{name}.{key}", 0, True)
        if module._modules:
            self._sized.append(module._modules)
        if id(module) != self._owner_id:  # the owner's hooks run outside its forward
            self._sized += module._forward_hooks, module._forward_pre_hooks
            self._sized.append(vars(module))  # which grows when an adapter gives it a forward of its own
        holder, names = self._attributes(module)
        for key in names:
            if key not in _MODULE_INTERNALS:
                self._slot(holder, key, f"{name}.{key}", 0, True)

    def _search_function(self, function: FunctionType, depth: int) -> bool:
        if function.__globals__.get("__package__") == __package__:  # a captured function, which will run as it is
            return self._enter(getattr(function, "__wrapped__", None), "", depth)
        if self._globals is None:
            innermost = inspect.unwrap(function, stop=lambda f: not isinstance(vars(f)["__wrapped__"], FunctionType))
            self._globals = innermost.__globals__
        code = function.__code__
        found = [self._enter(given, "a default", depth) for given in (function.__defaults__, function.__kwdefaults__)]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                found.append(self._slot(_Attributes(cell), "cell_contents", name, depth, True))
        if function.__globals__ is self._globals:  # the user's file, and not the libraries that it calls
            names = sorted(_global_names(code) & self._globals.keys())
            found += [self._slot(self._globals, name, name, depth, True) for name in names]
        return any(found)


def _properties(x: Tensor) -> tuple[Any, ...]:
    return Tensor.data_ptr(x), x.shape, x.stride(), x.dtype


class _Guards:
    """Compares shapes, strides and dtypes six times faster than Python does. It does not import dynamo.

    torch's guards fail whenever they are given one tensor twice, so a tied weight is given once.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        places: dict[int, int] = {}
        firsts = [places.setdefault(id(x), i) for i, x in enumerate(tensors)]
        self._is_first = [i == first for i, first in enumerate(firsts)]
        self._repeats = [(i, first) for i, first in enumerate(firsts) if i != first]
        distinct = compress(tensors, self._is_first)
        self._guards = torch_compat.TensorGuards(*distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def check(self, tensors: list[Tensor]) -> bool:
        tied = all(tensors[i] is tensors[first] for i, first in self._repeats)
        return tied and self._guards.check(*compress(tensors, self._is_first))


def _has_address(x: Tensor) -> bool:
    """Sparse tensors, lazy parameters and subclasses that wrap other tensors have none, and are known by identity."""
    try:
        return x.layout is torch.strided and x.stride() is not None and x.untyped_storage().data_ptr() is not None
    except _GONE:
        return False


def _global_names(code: CodeType) -> set[str]:
    names = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    return names.union(*[_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)])
