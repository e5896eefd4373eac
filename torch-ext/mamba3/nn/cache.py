"""What a model's mixers carry from one call to the next."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


@dataclass
class Cache:
    """It has the fields of `mamba_ssm`'s InferenceParams that a mixer reads. A call always continues from it."""

    key_value_memory_dict: dict[int, Any] = field(default_factory=dict)  # each mixer's state, by its layer_idx
    seqlen_offset: int = 0  # for mixers that count positions; Mamba3 does not
    state_indices: Tensor | None = None  # each sequence's slot; None means its own row, and a negative one padding
    # `generate`'s own, by layer_idx. A cache with these takes single tokens only.
    _backlogs: dict[int, Tensor] = field(default_factory=dict, init=False, repr=False)

    def at(self, state_indices: Tensor | None) -> "Cache":
        """The same states, with these slots for the sequences of a call."""
        return replace(self, state_indices=state_indices)

    @torch.no_grad()
    def clear(self, slots: Sequence[int] | Tensor | None = None) -> None:
        """Zero these slots, or all, so that new sequences can start in them. A negative slot is padding."""
        tensors = [x for x in tree_leaves(self.key_value_memory_dict) if isinstance(x, Tensor)]
        if slots is None:
            self.seqlen_offset = 0
            for x in tensors:
                x.zero_()
            return
        live = [
            slot for slot in map(operator.index, slots.tolist() if isinstance(slots, Tensor) else slots) if slot >= 0
        ]
        if not (live and tensors):
            return
        size = min(len(x) for x in tensors)
        if max(live) >= size:
            raise ValueError(f"slots must be below the cache's {size}, got {max(live)}")
        indices = {device: torch.tensor(live, device=device) for device in {x.device for x in tensors}}
        for x in tensors:
            x.index_fill_(0, indices[x.device], 0)
