"""Nested arguments and results, as a list of tensors and a hashable description of all the rest."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import SUPPORTED_NODES

SCALARS = (type(None), int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, torch.memory_format)
_TENSORS = (Tensor, torch.nn.Parameter)

# None stands for a tensor. Anything else is (rebuild, context, children).
Tree = tuple[Any, Any, tuple[Any, ...]] | None


class _ByText:
    """A value compared by its repr, which tells 0.0 from -0.0, finds NaN equal to itself, and hashes a list."""

    def __init__(self, value: Any) -> None:
        self.value, self.text = value, repr(value)

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByText) and self.text == other.text


def flatten(value: Any, tensors: list[Tensor], name: str) -> Tree:
    """Append the tensors in `value` to `tensors`. An error calls the value `name`."""
    kind = type(value)
    if kind in _TENSORS:
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            raise TypeError(f"{name} holds a sparse, nested or quantized tensor, which cannot be captured")
        tensors.append(value)
        return None
    if isinstance(value, SCALARS):
        return (_real, _ByText(value), ()) if isinstance(value, float | complex) else (_exact, (kind, value), ())
    context: Any
    if kind in (tuple, list, torch.Size):
        rebuild, context, children = _sequence, kind, value
    elif kind is dict:
        rebuild, context, children = _dictionary, tuple(value), value.values()
    elif kind is slice:
        rebuild, context, children = _record, kind, (value.start, value.stop, value.step)
    elif isinstance(value, tuple) and hasattr(kind, "_fields"):
        rebuild, context, children = _record, kind, value
    elif kind in SUPPORTED_NODES:
        children, details = SUPPORTED_NODES[kind].flatten_fn(value)
        rebuild, context = _registered, (kind, _ByText(details))
    elif dataclasses.is_dataclass(kind):
        names = tuple(field.name for field in dataclasses.fields(kind))
        rebuild, context, children = _dataclass, (kind, names), [getattr(value, field) for field in names]
    else:
        raise TypeError(
            f"{name} holds a {kind.__name__}; a captured call takes and returns only plain tensors, scalars, and "
            "tuples, lists, dicts and dataclasses of them"
        )
    return rebuild, context, tuple([flatten(child, tensors, name) for child in children])


def unflatten(tree: Tree, tensors: Iterator[Tensor]) -> Any:
    if tree is None:
        return next(tensors)
    rebuild, context, children = tree
    return rebuild(context, [unflatten(child, tensors) for child in children])


def call_tree(trees: list[Tree], positional: int, keywords: tuple[str, ...]) -> Tree:
    """The tree of (args, kwargs), from that of each argument."""
    args, kwargs = (_sequence, tuple, tuple(trees[:positional])), (_dictionary, keywords, tuple(trees[positional:]))
    return _sequence, tuple, (args, kwargs)


def outline(tree: Tree) -> Any:
    """The tree without the values of its scalars."""
    if tree is None:
        return None
    rebuild, context, children = tree
    return () if rebuild in (_real, _exact) else (context, *map(outline, children))


def _real(context: Any, children: list[Any]) -> Any:
    return context.value


def _exact(context: Any, children: list[Any]) -> Any:
    return context[1]


def _sequence(context: Any, children: list[Any]) -> Any:
    return context(children)


def _dictionary(context: Any, children: list[Any]) -> Any:
    return dict(zip(context, children, strict=True))


def _record(context: Any, children: list[Any]) -> Any:
    return context(*children)


def _registered(context: Any, children: list[Any]) -> Any:
    return SUPPORTED_NODES[context[0]].unflatten_fn(children, context[1].value)


def _dataclass(context: Any, children: list[Any]) -> Any:
    value = object.__new__(context[0])  # __post_init__ has already had its effect on the fields
    for name, child in zip(context[1], children, strict=True):
        object.__setattr__(value, name, child)
    return value
