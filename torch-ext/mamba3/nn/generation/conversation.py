"""Generating in a cache of the caller's."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ...ops.delayed.api import DelayedPool
from ..attention import MHA
from ..attention_state import AttentionState, fixed, reserve
from ..base import LanguageModel
from ..cache import Cache
from ..layer import Mamba3
from ..mamba2 import Mamba2
from .prompts import Prompts


def knows_pools(model: LanguageModel) -> bool:
    """Whether every mixer is known to honour state_indices."""
    return all(isinstance(mixer, (Mamba3, Mamba2, MHA)) for mixer in model.backbone.mixers())


@contextmanager
def continued(
    model: LanguageModel, cache: Cache, prompts: Prompts, count: int, stops: bool, ssm_dtype: torch.dtype | None
) -> Iterator[Cache]:
    """The same states with room for the whole call, which is checked before any of them changes.

    If rows may stop, the result has state_indices of its own, so that a row that has stopped can become padding.
    """
    slots = _checked_slots(model, cache, len(prompts.rows), ssm_dtype)
    pooled = cache.state_indices is not None or (stops and knows_pools(model))
    if stops and len(slots) > 1 and not pooled:
        raise ValueError(
            "a row that stops must leave the cache while the others go on, which needs mixers that honour "
            "state_indices: if yours do, pass cache.at(slots); otherwise generate one row at a time"
        )
    states = cache.key_value_memory_dict
    attention = {index: state for index, state in states.items() if isinstance(state, AttentionState)}
    for state in attention.values():
        pairs = zip(state.lengths[slots].tolist(), prompts.rows, strict=True)
        reserve(state, max((held + len(row) + count - 1 for held, row in pairs), default=0))

    indices = torch.tensor(slots, dtype=torch.int64, device=model.device) if pooled else None
    working = Cache(states | {index: fixed(state) for index, state in attention.items()}, cache.seqlen_offset, indices)
    try:
        yield working
    finally:
        states.update(working.key_value_memory_dict | attention)  # a user's mixer may replace its state
        cache.seqlen_offset = working.seqlen_offset


def _checked_slots(model: LanguageModel, cache: Cache, rows: int, ssm_dtype: torch.dtype | None) -> list[int]:
    """Each prompt's slot. A cache without states gets a slot for each prompt."""
    if not isinstance(cache, Cache):
        raise TypeError(f"cache must be a Cache, as allocate_inference_cache returns, got {type(cache).__name__}")
    states, layers = cache.key_value_memory_dict, len(model.backbone.layers)
    if not states and cache.state_indices is None and rows:
        states.update(model.allocate_inference_cache(rows, ssm_dtype=ssm_dtype).key_value_memory_dict)
    if rows and set(states) != set(range(layers)):
        raise ValueError(f"the cache must have a state for each of the model's {layers} layers, got {len(states)}")
    ssms = [
        getattr(state, "ssm", state)
        for state in states.values()
        if hasattr(state, "ssm") or isinstance(state, DelayedPool)
    ]
    held = {ssm.layout.ssm_dtype if isinstance(ssm, DelayedPool) else ssm.dtype for ssm in ssms}
    if ssm_dtype is not None and held - {ssm_dtype}:
        raise ValueError(f"ssm_dtype is {ssm_dtype}, but the cache was allocated with {(held - {ssm_dtype}).pop()}")
    slots = cache._slots("state_indices", cache.state_indices)
    if len(slots) != rows:
        raise ValueError(f"the cache needs a slot for each of the {rows} prompts, got {len(slots)}; see Cache.at")
    return slots
