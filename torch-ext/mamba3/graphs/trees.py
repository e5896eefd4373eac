"""Nested arguments and results, as a list of tensors and a hashable description of all the rest.

torch's pytree cannot serve. It is private, takes twice as long on every replay, and leaves scalars out of its
description. It also passes a slice or a dataclass as one leaf, unless its type is registered for the whole process.
"""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._runtime import torch_compat

SCALARS = (type(None), int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, torch.memory_format)
_TENSORS, _SEQUENCES = (Tensor, torch.nn.Parameter), (tuple, list, torch.Size)

# None stands for a tensor. Anything else is (type, details, subtrees); a scalar has its value, and None for subtrees.
Tree = tuple[Any, Any, tuple[Any, ...] | None] | None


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
        return kind, _ByText(value) if isinstance(value, (float, complex)) else value, None
    details: Any = None
    if kind in _SEQUENCES or (isinstance(value, tuple) and hasattr(kind, "_fields")):
        children = value
    elif kind is slice:
        children = value.start, value.stop, value.step
    elif kind is dict:
        children, details = value.values(), tuple(value)
    elif kind in torch_compat.pytree_nodes:
        children, context = torch_compat.pytree_nodes[kind].flatten_fn(value)
        details = _ByText(context)
    elif dataclasses.is_dataclass(kind):
        details = tuple(field.name for field in dataclasses.fields(kind))
        children = [getattr(value, field) for field in details]
    else:
        raise TypeError(
            f"{name} holds a {kind.__name__}; a captured call takes and returns only plain tensors, scalars, and "
            "tuples, lists, dicts and dataclasses of them"
        )
    return kind, details, tuple([flatten(child, tensors, name) for child in children])


def unflatten(tree: Tree, tensors: Iterator[Tensor]) -> Any:
    if tree is None:
        return next(tensors)
    kind, details, subtrees = tree
    if subtrees is None:
        return details.value if isinstance(details, _ByText) else details
    children = [unflatten(subtree, tensors) for subtree in subtrees]
    if details is None:
        return kind(children) if kind in _SEQUENCES else kind(*children)
    if kind is dict:
        return dict(zip(details, children, strict=True))
    if isinstance(details, _ByText):
        return torch_compat.pytree_nodes[kind].unflatten_fn(children, details.value)
    value = object.__new__(kind)  # a dataclass, whose __post_init__ has already had its effect on the fields
    for field, child in zip(details, children, strict=True):
        object.__setattr__(value, field, child)
    return value


def call_tree(trees: list[Tree], positional: int, keywords: tuple[str, ...]) -> Tree:
    """The tree of (args, kwargs), from that of each argument."""
    return tuple, None, ((tuple, None, tuple(trees[:positional])), (dict, keywords, tuple(trees[positional:])))


def outline(tree: Tree) -> Any:
    """The tree without its scalars' types and values."""
    if tree is None:
        return None
    kind, details, subtrees = tree
    return () if subtrees is None else (kind, details, *map(outline, subtrees))
