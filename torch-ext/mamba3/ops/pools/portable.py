"""Moves between a pool and a batch in PyTorch. They read no index on the host, so a CUDA graph can capture them.

An index outside [0, slots) is padding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def take(pool: Sequence[Tensor], indices: Tensor, slots: int) -> list[Tensor]:
    """Each sequence's row, and zeros for padding. It is differentiable."""
    if slots == 0:
        return [x.new_zeros(indices.shape[0], *x.shape[1:]) for x in pool]
    live = _live(indices, slots)
    chosen = torch.where(live, indices, 0)
    return [_only(live, x[chosen]) for x in pool]


def put(pool: Sequence[Tensor], indices: Tensor | None, slots: int, state: Sequence[Tensor]) -> None:
    if indices is None:
        for field, new in zip(pool, state, strict=True):
            field.copy_(new)
    elif slots > 0 and len(indices) > 0:
        live = _live(indices, slots)
        # Padding repeats the first live row, or with none rewrites slot 0 as it is: equal values, in whichever order.
        source = torch.where(live, torch.arange(len(live), device=live.device), live.int().argmax())
        chosen = torch.where(live, indices, 0).long()[source]
        for field, new in zip(pool, state, strict=True):
            field.index_copy_(0, chosen, torch.where(live.any(), new[source].to(field.dtype), field[:1]))


def without_padding(y: Tensor, indices: Tensor, slots: int, cu_seqlens: Tensor | None) -> Tensor:
    """y, with zeros for the sequences that are padding."""
    live = _live(indices, slots)
    if cu_seqlens is None:
        return _only(live, y)
    tokens = torch.arange(y.shape[1], device=y.device)
    sequence = torch.searchsorted(cu_seqlens[1:-1].long().contiguous(), tokens, right=True)
    return torch.where(live[sequence][:, None, None], y, 0)


def without_null(indices: Tensor | None, null_index: int, pool: Tensor) -> Tensor | None:
    """The indices with −1 for `null_index`. None stands for each of the pool's rows."""
    if null_index < 0:
        return indices
    indices = torch.arange(len(pool), device=pool.device) if indices is None else indices
    return torch.where(indices == null_index, -1, indices)


def _live(indices: Tensor, slots: int) -> Tensor:
    return (indices >= 0) & (indices < slots)


def _only(live: Tensor, rows: Tensor) -> Tensor:
    return torch.where(live.view(-1, *(1,) * (rows.dim() - 1)), rows, 0)
