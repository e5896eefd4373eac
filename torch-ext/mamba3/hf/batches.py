"""From the keywords of transformers and its collators to the sequences of a batch, and its cache."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._runtime.checks import INTEGERS, check_tensor
from ..nn.checks import check_mask, check_tokens, warn_unknown
from ..nn.layout import Layout
from .cache import Mamba3Cache

_CACHES = ("past_key_values", "cache_params")  # earlier names of `cache`
_OFFSETS = ("cu_seq_lens_q", "cu_seqlens")
_KNOWN = (*_CACHES, *_OFFSETS, "seq_idx", "cu_seq_lens_k", "max_length_q", "max_length_k", "num_items_in_batch")


def read(
    shape: tuple[int, int],
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    cache: Any,
    use_cache: bool | None,
    caches_by_default: bool,
    must_pack: bool,
    keywords: dict[str, Any],
) -> tuple[Layout | None, Mamba3Cache | None]:
    """The layout of a call without a cache, or else its cache. Packed rows have no cache, which holds a state a row."""
    warn_unknown("the model", [name for name, x in keywords.items() if x is not None and x is not False], _KNOWN)
    cache = _first(keywords, _CACHES) if cache is None else cache
    if not (cache is None or isinstance(cache, Mamba3Cache)):
        raise TypeError(f"cache must be a Mamba3Cache, or None to make one, got {type(cache).__name__}")
    check_mask(attention_mask, shape, cache is not None, None)
    mask = None if attention_mask is None else attention_mask[:, attention_mask.shape[1] - shape[1] :] != 0
    offsets = _offsets(shape, mask, position_ids, keywords)
    if offsets is not None and (cache is not None or use_cache):
        raise ValueError("a cache holds one sequence for each row, but these rows are packed; pass use_cache=False")
    if cache is None and offsets is None and (caches_by_default if use_cache is None else use_cache):
        cache = Mamba3Cache()
    return Layout.of(*shape, mask, offsets, must_pack) if cache is None else None, cache


def _offsets(
    shape: tuple[int, int], mask: Tensor | None, position_ids: Tensor | None, keywords: dict[str, Any]
) -> Tensor | None:
    """Where the sequences start in the joined rows, or None if each row is one."""
    if (offsets := _first(keywords, _OFFSETS)) is not None:
        return offsets
    B, S = shape
    name, marks = (
        ("seq_idx", keywords["seq_idx"]) if keywords.get("seq_idx") is not None else ("position_ids", position_ids)
    )
    if marks is None:
        return None
    if check_tensor(name, marks, INTEGERS).shape == (1, S):
        marks = marks.expand(B, S)
    check_tokens(name, marks, shape, None)
    if S < 2:
        return None
    # Each token is compared with the last real one before it, since padding has marks of any value.
    real = torch.ones_like(marks, dtype=torch.bool) if mask is None else mask.to(marks.device)
    latest = torch.where(real, torch.arange(S, device=marks.device), -1).cummax(1).values[:, :-1]
    before = marks.gather(1, latest.clamp(min=0))
    starts = (marks[:, 1:] != before if name == "seq_idx" else marks[:, 1:] <= before) & real[:, 1:] & (latest >= 0)
    offsets = pad(pad(starts, (1, 0), value=True).flatten(), (0, 1), value=True).nonzero()[:, 0]
    return offsets.int() if len(offsets) > B + 1 else None


def _first(keywords: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((keywords[name] for name in names if keywords.get(name) is not None), None)


def padded_on_the_left(inputs: dict[str, Any]) -> dict[str, Any]:
    """`generate` goes on from each row's last column, so that must be its last real token."""
    name = "input_ids" if inputs.get("input_ids") is not None else "inputs_embeds"
    x, mask = inputs[name], inputs.get("attention_mask")
    if mask is None or x.shape[1] < 2:
        return inputs
    mask, order = (mask[:, -x.shape[1] :] != 0).to(x.device, torch.uint8).sort(dim=1, stable=True)
    return inputs | {name: x[torch.arange(len(x), device=x.device)[:, None], order], "attention_mask": mask}
