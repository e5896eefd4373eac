"""The mixers' states as a cache of transformers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import transformers
from torch import Tensor

from .._runtime import torch_compat
from ..nn.cache import Cache

T = TypeVar("T")
MAX_JOINED = 64  # tokens that a crop kept ride with the next call up to one chunk's worth; more get a pass of their own


class Tokens(NamedTuple):
    embeds: Tensor  # (B, S, d_model)
    mask: Tensor | None  # (B, S), zero at padding

    @property
    def length(self) -> int:
        return self.embeds.shape[1]


class Mamba3Cache(transformers.Cache):
    """The states that a call continues from and updates. A new one is empty, and takes its size from its first call.

    A recurrence cannot be run backwards. So while it records the past, as it does for an assistant model, it keeps a
    copy of the states and the inputs since then. `crop` returns to the copy, and the next call repeats what was kept.
    """

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.reset()

    def reset(self) -> None:
        """Forgets everything."""
        self._states: dict[int, Any] | None = None
        self._rows, self._length = -1, 0
        self._recording = False
        self._saved: dict[int, Any] | None = None  # the states before `_log`
        self._log: list[Tokens] = []
        self._kept: Tokens | None = None  # in the length, but not yet in the states

    def advance(self, tokens: Tokens, allocate: Callable[[], Cache], run: Callable[[Tokens, Cache], T]) -> T:
        """`run` on these tokens and the states. There may be repeated tokens in front of them."""
        rows, length = len(tokens.embeds), self._length + tokens.length
        if self._states is None:
            self._states, self._rows = allocate().key_value_memory_dict, rows
        if rows != self._rows:
            raise ValueError(f"the cache holds {self._rows} rows, but the batch has {rows}")
        if self._kept is not None and self._kept.length > MAX_JOINED:
            run(self._kept, Cache(self._states, self._length - self._kept.length))
        elif self._kept is not None:
            tokens = _joined([self._kept, tokens])
        self._kept = None
        if self._recording:
            if self._saved is None:
                self._saved = _each(torch.clone, self._states)
            self._log.append(tokens._replace(embeds=tokens.embeds.detach()))
        result = run(tokens, Cache(self._states, length - tokens.length))
        self._length = length
        return result

    def __len__(self) -> int:
        """The layers that have a state, so that a cache in use is true."""
        return len(self._states or ())

    def __repr__(self) -> str:
        return f"Mamba3Cache(layers={len(self)}, length={self._length})"

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The columns seen so far, padding included."""
        return self._length

    @property
    def batch_size(self) -> int:
        return self._rows

    def activate_past_recording(self, **kwargs: Any) -> None:
        """From now on `crop` can remove any of the tokens that came since the last crop."""
        self._recording = True

    def crop(self, tokens_to_remove: int) -> None:
        """Removes the last −`tokens_to_remove` tokens. 0 removes none, and frees the record."""
        count = -int(tokens_to_remove)
        recorded = self._log if self._kept is None else [self._kept]
        if not 0 <= count <= (most := sum(tokens.length for tokens in recorded)):
            raise ValueError(
                f"crop takes from {-most} to 0, since the cache has recorded {most} tokens, got {-count}; "
                "activate_past_recording() starts the record"
            )
        if count:
            embeds, mask = _joined(recorded)
            kept = Tokens(embeds[:, :-count], None if mask is None else mask[:, :-count])
            self._kept = kept if kept.length else None
            self._states = self._states if self._saved is None else self._saved
            self._length -= count
        self._saved, self._log = None, []

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Row i becomes the earlier row `beam_idx`[i]."""
        if self._states is not None:
            held = self._states, self._saved, self._log, self._kept
            self._states, self._saved, self._log, self._kept = _each(lambda x: x[beam_idx.to(x.device)], held)
            self._rows = len(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._states is not None:
            self.reorder_cache(torch.arange(self.batch_size, device=indices.device)[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._states is not None:
            self.reorder_cache(torch.arange(self.batch_size).repeat_interleave(repeats))


def _each(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return torch_compat.tree_map(lambda x: function(x) if isinstance(x, Tensor) else x, tree)


def _joined(parts: Sequence[Tokens]) -> Tokens:
    embeds = torch.cat([part.embeds for part in parts], dim=1)
    if all(part.mask is None for part in parts):
        return Tokens(embeds, None)
    masks = [
        torch.ones_like(x[..., 0], dtype=torch.bool) if mask is None else mask.to(x.device) != 0 for x, mask in parts
    ]
    return Tokens(embeds, torch.cat(masks, dim=1))
