"""All that a layer may use of attention."""

import torch
from torch import Tensor

from ..._runtime.precision import wide_dtype
from ..packing import sequence_of
from . import varlen
from .cached import attend_cached, check_room, grow, place

__all__ = ["attend", "attend_cached", "check_room", "grow", "place", "positions_in", "rotate"]


def attend(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    """q is (B, S, H, D), and k and v (B, S, G, D). The tokens past the last offset are a sequence of their own."""
    if cu_seqlens is None:
        return varlen.attend_rows(q, k, v, causal, scale)
    S = q.shape[1]
    offsets = torch.cat((cu_seqlens, cu_seqlens.new_full((1,), S)))
    return varlen.attend(varlen.Varlen(q[0], k[0], v[0], offsets, offsets, S, causal, scale))[None]


def positions_in(cu_seqlens: Tensor | None, S: int, device: torch.device) -> Tensor:
    """(1, S): each token's position in its sequence."""
    tokens = torch.arange(S, device=device)
    return (tokens if cu_seqlens is None else tokens - cu_seqlens[sequence_of(cu_seqlens, S)])[None]


def rotate(x: Tensor, positions: Tensor, width: int, base: float, interleaved: bool) -> Tensor:
    """The rotary embedding of the first `width` columns of x (B, S, heads, D), computed in float32 or more.

    Pair i turns by position · base^(−2i / width). It is columns (2i, 2i + 1) if `interleaved`, else (i, i + width / 2).
    """
    exponents = torch.arange(0, width, 2, dtype=wide_dtype(x), device=x.device) / width
    angles = positions[..., None, None] / base**exponents
    cos, sin = angles.cos(), angles.sin()
    turned, rest = x.split([width, x.shape[-1] - width], dim=-1)
    a, b = turned.unflatten(-1, (width // 2, 2)).unbind(-1) if interleaved else turned.chunk(2, dim=-1)
    pair = (a * cos - b * sin).to(x.dtype), (a * sin + b * cos).to(x.dtype)
    return torch.cat((torch.stack(pair, dim=-1).flatten(-2), rest) if interleaved else (*pair, rest), dim=-1)
