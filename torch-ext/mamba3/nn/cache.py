"""What a model's mixers carry from one call to the next."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .._runtime import torch_compat


@dataclass
class Cache:
    """The fields of `mamba_ssm`'s InferenceParams that a mixer reads. A call always continues from them.

    `key_value_memory_dict` holds each mixer's state by its layer_idx. `seqlen_offset` is for a user's mixers that
    count positions; the package's ignore it. `state_indices` (n,) gives each sequence's slot: None means its own row,
    and a negative one is padding.

    >>> model = mamba3.Mamba3LM(mamba3.Mamba3Config(d_model=64, n_layer=2, vocab_size=100))
    >>> pool = model.allocate_inference_cache(8)
    >>> model(torch.tensor([[1, 2, 3]]), cache=pool.at(torch.tensor([5])), last_only=True).logits.shape
    torch.Size([1, 1, 104])
    """

    key_value_memory_dict: dict[int, Any] = field(default_factory=dict)
    seqlen_offset: int = 0
    state_indices: Tensor | None = None
    # `generate`'s own, by layer_idx. A cache with these takes single tokens only.
    _backlogs: dict[int, Tensor] = field(default_factory=dict, init=False, repr=False)

    def at(self, state_indices: Tensor | None) -> "Cache":
        """A cache that shares these states, with the slots `state_indices` (n,) for the sequences of a call."""
        return replace(self, state_indices=state_indices)

    @torch.no_grad()
    def clear(self, slots: Iterable[int] | Tensor | None = None) -> None:
        """Zero these slots, or all, so that new sequences can start in them.

        `slots` holds their numbers, of which a negative one is padding, or is a mask with a bool for every slot.
        """
        tensors = [x for x in torch_compat.tree_leaves(self.key_value_memory_dict) if isinstance(x, Tensor)]
        if slots is None:
            self.seqlen_offset = 0
            for x in tensors:
                x.zero_()
            return
        size = min((len(x) for x in tensors), default=None)
        live = _chosen(slots, size)
        if not live or size is None:
            return
        if max(live) >= size:
            raise ValueError(f"slots must be below the cache's {size}, got {max(live)}")
        indices = {device: torch.tensor(live, device=device) for device in {x.device for x in tensors}}
        for x in tensors:
            x.index_fill_(0, indices[x.device], 0)


def _chosen(slots: Iterable[int] | Tensor, size: int | None) -> list[int]:
    """The slots' numbers, without padding. `size` is None for a cache that has no states yet."""
    try:
        values = [_plain(slot) for slot in _plain(slots)]
        numbers = [operator.index(slot) for slot in values]
    except TypeError:
        raise TypeError(f"slots must be a list or a 1-D tensor of integers or of bools, got {slots!r:.60}") from None
    flags = sum(isinstance(slot, bool) for slot in values)
    if not flags:
        return [slot for slot in numbers if slot >= 0]
    if flags < len(values):
        raise TypeError(f"slots must be all integers or all bools, got {slots!r:.60}")
    if size is not None and flags != size:
        raise ValueError(f"a mask of slots must have a bool for each of the cache's {size}, got {flags}")
    return [slot for slot, chosen in enumerate(values) if chosen]


def _plain(x: Any) -> Any:
    """A tensor, an array or one of their scalars as Python's own values."""
    return x.tolist() if hasattr(x, "tolist") else x
