"""The arguments of `capture`, checked."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .manager import GraphManager, default_manager

_OPERATOR = re.compile(r"\w+::\w+(\.\w+)?")


class Options(NamedTuple):
    mode: str
    dynamic_dims: dict[str, tuple[int, ...]]
    splitting_ops: frozenset[str]
    manager: GraphManager


def checked(mode: Any, dynamic_arg_dims: Any, splitting_ops: Any, manager: Any) -> Options:
    if mode not in ("full", "piecewise"):
        raise ValueError(f'mode must be "full" or "piecewise", got {mode!r}')
    if manager is not None and not isinstance(manager, GraphManager):
        raise TypeError(f"manager must be a GraphManager, got {type(manager).__name__}")
    operators = _operators(splitting_ops)
    if mode == "full" and operators:
        raise ValueError('splitting_ops needs mode="piecewise"')
    if mode == "piecewise" and not operators:
        raise ValueError('mode="piecewise" needs at least one name in splitting_ops')
    return Options(mode, _dims(dynamic_arg_dims), operators, manager or default_manager())


def _dims(given: Any) -> dict[str, tuple[int, ...]]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(f"dynamic_arg_dims must map argument names to axes, got {type(given).__name__}")
    dims = {name: tuple(axes) if isinstance(axes, Sequence) else (axes,) for name, axes in given.items()}
    for name, axes in dims.items():
        if not isinstance(name, str) or any(type(axis) is not int for axis in axes):
            raise TypeError(f"dynamic_arg_dims must map a name to an int or ints, got {name!r}: {given[name]!r}")
    return dims


def _operators(given: Any) -> frozenset[str]:
    if given is None:
        return frozenset()
    if not isinstance(given, list | tuple | set | frozenset) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"splitting_ops must be a list of operator names, got {given!r}")
    for name in given:
        if not _OPERATOR.fullmatch(name):
            raise ValueError(f'splitting_ops takes names of the form "namespace::operator", got {name!r}')
    return frozenset(given)


def check_names(options: Options, signature: inspect.Signature, name: str) -> None:
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        return
    for argument in options.dynamic_dims:
        if argument not in signature.parameters:
            raise ValueError(f"dynamic_arg_dims names {argument!r}, which is not an argument of {name}{signature}")
