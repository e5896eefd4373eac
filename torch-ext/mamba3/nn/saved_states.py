"""Slots of the mixers' states as plain tensors, named "layers.<index>.<field>"."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._runtime import torch_compat
from ..ops.delayed.api import DelayedPool
from .attention_state import AttentionState, reserve


def save(states: dict[int, Any], slots: list[int]) -> dict[str, Tensor]:
    """Attention's keys end with the longest of these slots, so that they load into a cache of another room."""
    complete = _complete(states, slots)
    fields, copied = _fields(states | complete), _fields(complete)
    for prefix, state in _attention(states).items():
        fields[f"{prefix}kv"] = state.kv[:, : min(_longest(state.lengths[slots]), state.kv.shape[1] - 1)]
    return {name: (x if name in copied else x[slots]).contiguous() for name, x in fields.items()}


def load(states: dict[int, Any], tensors: Mapping[str, Tensor], slots: list[int]) -> None:
    """Everything is checked before a slot changes."""
    complete = _complete(states, slots)
    fields, copied, attention = _fields(states | complete), _fields(complete), _attention(states)
    if missing := [name for name in fields if name not in tensors]:
        raise ValueError(f"state_dict lacks {missing[0]}, so it is not of this cache's model")
    if extra := [name for name in tensors if name not in fields]:
        raise ValueError(f"the cache has no {extra[0]}; allocate it with the model that state_dict is of")
    keys = {f"{prefix}kv" for prefix in attention}
    for name, x in fields.items():
        saved, shape = tensors[name], [len(slots), *x.shape[1:]]
        if not isinstance(saved, Tensor) or saved.is_floating_point() != x.is_floating_point():
            found = getattr(saved, "dtype", type(saved).__name__)
            raise TypeError(f"{name} must be a tensor like the cache's, which is {x.dtype}, got {found}")
        if name in keys and saved.dim() > 1:
            shape[1] = saved.shape[1]
        if list(saved.shape) != shape:
            raise ValueError(f"{name} must have shape {tuple(shape)} for {len(slots)} slots, got {tuple(saved.shape)}")
    for prefix, state in attention.items():
        held, counted = tensors[f"{prefix}kv"].shape[1], _longest(tensors[f"{prefix}lengths"])
        if counted > held:
            raise ValueError(f"{prefix}lengths counts {counted} tokens, but {prefix}kv holds {held}")
        reserve(state, held)

    for name, x in fields.items():
        saved = tensors[name].to(x, copy=True)
        if name in keys:
            x[slots, saved.shape[1] :] = 0
            x = x[:, : saved.shape[1]]
        x[slice(None) if name in copied else slots] = saved
    for index, rows in complete.items():
        state = states[index]
        if isinstance(state, DelayedPool):
            state.write(rows, _indices(state, slots))
        else:
            state.conv[slots] = rows.conv
            state.ssm.write(rows.ssm, _indices(state.ssm, slots))


def _complete(states: dict[int, Any], slots: list[int]) -> dict[int, Any]:
    """For each layer with delayed writes, these slots as that layer would hold them without."""
    found = {}
    for index, state in states.items():
        if isinstance(state, DelayedPool):
            found[index] = state.read(_indices(state, slots))
        elif isinstance(pool := getattr(state, "ssm", None), DelayedPool):
            found[index] = state._replace(conv=state.conv[slots], ssm=pool.read(_indices(pool, slots)).ssm)
    return found


def _indices(pool: DelayedPool, slots: list[int]) -> Tensor:
    return pool.pages.new_tensor(slots)


def _fields(states: dict[int, Any]) -> dict[str, Tensor]:
    """A tensor is named after its field in a named tuple, and otherwise numbered."""
    found = {}
    for index, state in states.items():
        leaves = torch_compat.tree_leaves(state)
        names = getattr(state, "_fields", ())
        for name, x in zip(names if len(names) == len(leaves) else range(len(leaves)), leaves, strict=True):
            if x is None or (name == "grows" and isinstance(state, AttentionState)):  # which describes the cache
                continue
            if not isinstance(x, Tensor) or x.dim() == 0:
                raise TypeError(f"layer {index}'s state must hold only tensors with a row for each slot, got {x!r:.60}")
            found[f"layers.{index}.{name}"] = x
    return found


def _attention(states: dict[int, Any]) -> dict[str, AttentionState]:
    return {f"layers.{index}.": state for index, state in states.items() if isinstance(state, AttentionState)}


def _longest(lengths: Tensor) -> int:
    return int(lengths.max()) if len(lengths) else 0
