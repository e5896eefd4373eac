"""What a model's mixers carry from one call to the next."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .._runtime import torch_compat
from ..ops.delayed.api import DelayedPool
from . import saved_states

Slots = Iterable[int] | Tensor


@dataclass
class Cache:
    """The fields of `mamba_ssm`'s InferenceParams that a mixer reads. A call always continues from them.

    `key_value_memory_dict` holds each mixer's state by its layer_idx. `seqlen_offset` is for a user's mixers that
    count positions; the package's ignore it. `state_indices` (n,) gives each sequence's slot: None means its own row,
    and a negative one is padding.

    Each state is a named tuple whose tensors have a row for each slot: a `State` or a `DelayedPool` for `Mamba3`,
    (conv, ssm) for `Mamba2`, and (kv, conv, lengths, grows) for `MHA`. `generate` advances seqlen_offset. Otherwise the
    caller must.

    >>> model = mamba3.Mamba3LM(mamba3.Mamba3Config(d_model=64, n_layer=2, vocab_size=100))
    >>> pool = model.allocate_inference_cache(8)
    >>> model(torch.tensor([[1, 2, 3]]), cache=pool.at(torch.tensor([5])), last_only=True).logits.shape
    torch.Size([1, 1, 104])
    """

    key_value_memory_dict: dict[int, Any] = field(default_factory=dict)
    seqlen_offset: int = 0
    state_indices: Tensor | None = None
    _drafts: bool = field(default=False, init=False, repr=False)
    _accepted: Tensor | None = field(default=None, init=False, repr=False)
    _reads_early: bool = field(default=False, init=False, repr=False)  # see `Place.early`

    def at(self, state_indices: Tensor | None) -> "Cache":
        """A cache that shares these states, with the slots `state_indices` (n,) for the sequences of a call."""
        cache = replace(self, state_indices=state_indices)
        cache._drafts, cache._accepted = self._drafts, self._accepted
        return cache

    def draft(self, num_accepted: Tensor | None = None) -> "Cache":
        """A cache that shares these states and slots, whose calls are drafts of up to 8 tokens a sequence.

        Every layer must be a `Mamba3` with delayed writes. `num_accepted` (n,) does what `accept` would do first.
        """
        self._delayed_pools()
        cache = replace(self)
        cache._drafts, cache._accepted = True, num_accepted
        return cache

    def accept(self, num_accepted: Tensor) -> None:
        """Keep the first `num_accepted` (n,) tokens of each sequence's last `draft`, and forget the rest."""
        for pool in self._delayed_pools():
            pool.accept(num_accepted, self.state_indices)

    @torch.no_grad()
    def clear(self, slots: Slots | None = None) -> None:
        """Zero these slots, or all, so that new sequences can start in them.

        `slots` holds their numbers, of which a negative one is padding, or is a mask with a bool for every slot.

        A mask is read on the host. Clearing all slots also resets `seqlen_offset`.
        """
        tensors = self._tensors()
        if slots is None:
            self.seqlen_offset = 0
            for x in tensors:
                x.zero_()
            return
        size = min((len(x) for x in tensors), default=None)
        live = [slot for slot in _numbers("slots", slots, size) if slot >= 0]
        if not live or size is None:
            return
        if max(live) >= size:
            raise ValueError(f"slots must be below the cache's {size}, got {max(live)}")
        indices = {device: torch.tensor(live, device=device) for device in {x.device for x in tensors}}
        for x in tensors:
            x.index_fill_(0, indices[x.device], 0)

    @torch.no_grad()
    def copy_slots(self, sources: Slots, targets: Slots) -> None:
        """Give each slot of `targets` what the slot at the same place in `sources` held before the call."""
        read, written = self._slots("sources", sources, distinct=False), self._slots("targets", targets)
        if len(read) != len(written):
            raise ValueError(f"sources and targets must be equally long, got {len(read)} and {len(written)}")
        tensors = self._tensors()
        pairs = {x: torch.tensor([read, written], dtype=torch.int64, device=x) for x in {x.device for x in tensors}}
        for x in tensors:
            source, target = pairs[x.device]
            x.index_copy_(0, target, x.index_select(0, source))

    @torch.no_grad()
    def state_dict(self, slots: Slots | None = None) -> dict[str, Tensor]:
        """Copies of these `slots`, or of all, as plain tensors by name. torch.save and safetensors take them.

        The names are `layers.<index>.<field>` and `seqlen_offset`. Attention's keys end with the longest slot's.
        """
        tensors = saved_states.save(self.key_value_memory_dict, self._slots("slots", slots, distinct=False))
        return tensors | {"seqlen_offset": torch.tensor(self.seqlen_offset, device="cpu")}

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Tensor], slots: Slots | None = None) -> None:
        """Copy a `state_dict` into these `slots`, or into all and `seqlen_offset`. An error changes no slot.

        Devices and floating-point dtypes are converted.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dictionary of tensors, got {type(state_dict).__name__}")
        tensors = dict(state_dict)
        offset = tensors.pop("seqlen_offset", None)
        if not (isinstance(offset, Tensor) and offset.numel() == 1):
            raise ValueError("state_dict must have seqlen_offset, a tensor of one number, as a Cache's has")
        saved_states.load(self.key_value_memory_dict, tensors, self._slots("slots", slots))
        if slots is None:
            self.seqlen_offset = int(offset)

    def _delayed_pools(self) -> list[DelayedPool]:
        states = self.key_value_memory_dict
        if not states or not all(isinstance(state, DelayedPool) for state in states.values()):
            raise ValueError(
                "drafts need a model of Mamba3 layers only, and a cache allocated with delayed_writes=True"
            )
        return list(states.values())

    def _tensors(self) -> list[Tensor]:
        return [x for x in torch_compat.tree_leaves(self.key_value_memory_dict) if isinstance(x, Tensor)]

    def _slots(self, name: str, slots: Slots | None, distinct: bool = True) -> list[int]:
        """The checked numbers of slots that must all exist. None means every slot."""
        size = min((len(x) for x in self._tensors() if x.dim()), default=0)
        numbers = list(range(size)) if slots is None else _numbers(name, slots, size)
        if stray := [slot for slot in numbers if not 0 <= slot < size]:
            raise ValueError(f"{name} must be 0 or more and below the cache's {size}, got {stray[0]}")
        if distinct and len(set(numbers)) < len(numbers):
            raise ValueError(f"{name} must not repeat a slot, got {numbers!r:.60}")
        return numbers


def _numbers(name: str, slots: Slots, size: int | None) -> list[int]:
    """Those of a list or of a mask. `size` is None for a cache that has no states yet."""
    try:
        values = [_plain(slot) for slot in _plain(slots)]
        numbers = [operator.index(slot) for slot in values]
    except TypeError:
        raise TypeError(f"{name} must be a list or a 1-D tensor of integers or of bools, got {slots!r:.60}") from None
    flags = sum(isinstance(slot, bool) for slot in values)
    if not flags:
        return numbers
    if flags < len(values):
        raise TypeError(f"{name} must be all integers or all bools, got {slots!r:.60}")
    if size is not None and flags != size:
        raise ValueError(f"a mask of slots must have a bool for each of the cache's {size}, got {flags}")
    return [slot for slot, chosen in enumerate(values) if chosen]


def _plain(x: Any) -> Any:
    """A tensor, an array or one of their scalars as Python's own values."""
    return x.tolist() if hasattr(x, "tolist") else x
