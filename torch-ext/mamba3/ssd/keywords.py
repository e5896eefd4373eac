"""From the keywords of transformers to the arguments of this package."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def seq_idx_of(keywords: Mapping[str, Any], batch: int, S: int, after_cache: bool = False) -> Tensor | None:
    """(batch, S), from `seq_idx`, or else the offsets in `cu_seqlens` or `cu_seq_lens_q`, which run through the rows.

    They count from the first token, since a cache that records states keeps the last few from the scan. The
    convolution's input is `after_cache`: it may have older tokens in front, which join the first sequence.
    """
    seq_idx, cu_seqlens = keywords.get("seq_idx"), keywords.get("cu_seqlens")
    if cu_seqlens is None:
        cu_seqlens = keywords.get("cu_seq_lens_q")
    if seq_idx is None and cu_seqlens is not None:
        positions, row_length = torch.arange(S, device=cu_seqlens.device), cu_seqlens[-1] // batch
        if after_cache:
            positions = (positions + row_length - S).clamp(min=0)
        positions = positions + row_length * torch.arange(batch, device=cu_seqlens.device)[:, None]
        return torch.searchsorted(cu_seqlens.long().contiguous(), positions, right=True)
    if after_cache and isinstance(seq_idx, Tensor) and seq_idx.dim() == 2 and 0 < seq_idx.shape[1] < S:
        return torch.cat((seq_idx[:, :1].expand(-1, S - seq_idx.shape[1]), seq_idx), dim=1)
    return seq_idx


def dilated(weight: Tensor, dilation: int) -> Tensor:
    """The same convolution without dilation: zeros between the weight's columns."""
    return weight if dilation == 1 else pad(weight[..., None], (dilation - 1, 0)).flatten(1)[:, dilation - 1 :]
