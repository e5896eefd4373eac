"""Checks of the arguments, which read metadata only."""

import torch
from torch import Tensor

from ..._runtime.precision import check_floating
from .format import BINS, BLOCK, MAX_TERMS, State


def check_factors(x: Tensor, w: Tensor, w_name: str = "w") -> None:
    for name, factor, axes in (("x", x, "M, K"), (w_name, w, "N, K")):
        check_floating(name, factor)
        if factor.dim() != 2:
            raise ValueError(f"{name} must have the axes ({axes}), got shape {tuple(factor.shape)}")
    if w.shape[1] != x.shape[1]:
        raise ValueError(f"{w_name} must have shape (N, K) with x's K = {x.shape[1]}, got {tuple(w.shape)}")
    if w.device != x.device:
        raise ValueError(f"{w_name} must be on x's device, {x.device}, got {w.device}")
    if x.shape[1] > BLOCK * MAX_TERMS:
        raise ValueError(f"x must have K ≤ 2^40, got {x.shape[1]}")


def check_axis(x: Tensor, dim: int) -> None:
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise TypeError(f"dim must be an int, got {type(dim).__name__}")
    rank = max(x.dim(), 1)
    if not -rank <= dim < rank:
        raise ValueError(f"dim must be from {-rank} to {rank - 1} for x of shape {tuple(x.shape)}, got {dim}")
    if x.dim() and x.shape[dim] > MAX_TERMS:
        raise ValueError(f"x must have at most 2^30 elements along dim, got {x.shape[dim]}")


def check_parts(bins: Tensor, tags: Tensor, owner: str = "") -> None:
    for name, x, dtype in (("bins", bins, torch.int64), ("tags", tags, torch.int32)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name}{owner} must be a tensor, got {type(x).__name__}")
        if x.dtype != dtype:
            raise TypeError(f"{name}{owner} must be {dtype}, got {x.dtype}")
    if bins.shape != (*tags.shape, BINS):
        raise ValueError(f"bins{owner} must have shape {(*tags.shape, BINS)} to match tags, got {tuple(bins.shape)}")
    if bins.device != tags.device:
        raise ValueError(f"tags{owner} must be on the device of bins, {bins.device}, got {tags.device}")


def check_state(name: str, state: State) -> None:
    if not isinstance(state, (tuple, list)):
        raise TypeError(f"{name} must be a pair (bins, tags), got {type(state).__name__}")
    if len(state) != 2:
        raise ValueError(f"{name} must be a pair (bins, tags), got {len(state)} items")
    check_parts(*state, f" of {name}")


def check_states(states: list[State]) -> None:
    if not states:
        raise ValueError("states must hold at least one state, got none")
    for i, state in enumerate(states):
        check_state(f"states[{i}]", state)
        first, tags = states[0][1], state[1]
        if tags.shape != first.shape:
            raise ValueError(f"states[{i}] must have states[0]'s shape, {tuple(first.shape)}, got {tuple(tags.shape)}")
        if tags.device != first.device:
            raise ValueError(f"states[{i}] must be on states[0]'s device, {first.device}, got {tags.device}")
