"""A random choice in PyTorch. With top-p, the host reads after each draw whether a row needs another."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

NO_TOKEN = -1
MAX_WIDTH = 8192


def table_width(V: int) -> int:
    """A draw sees the tokens as a table this wide, and picks a column and then a token in it.

    Each pick has its own uniform number, since the 24 bits of one are too coarse for a large vocabulary.
    """
    return min(max(1 << (V - 1).bit_length(), 32), MAX_WIDTH)


def draw(logits: Tensor, uniforms: Tensor, scale: float, top_p: float, min_p: float) -> Tensor:
    """`logits` (B, V) and `uniforms` (B, draws, 2) -> (B, 1). `scale` is the temperature's reciprocal."""
    width = table_width(logits.shape[1])
    x = pad(logits.float(), (0, -logits.shape[1] % width), value=-math.inf)
    ids, peak = torch.arange(x.shape[1], device=x.device), x.amax(1, keepdim=True)
    weights = torch.where(x == peak, 1, ((x - peak) * scale).exp())  # the peak may be +inf
    limit = top_p * weights.sum(1, keepdim=True)
    weights = torch.where(weights >= min_p, weights, 0)

    pending, tokens = peak > -math.inf, torch.full_like(peak, NO_TOKEN, dtype=torch.int64)
    for pair in uniforms.unbind(1):
        table = weights.unflatten(1, (-1, width))
        column = _pick(table.sum(1), pair[:, :1])
        drawn = column + width * _pick(table.take_along_dim(column[:, None], 2)[..., 0], pair[:, 1:])
        tokens = torch.where(pending, drawn, tokens)
        if top_p == 1:
            break
        level = x.gather(1, drawn)
        weights = torch.where((x > level) | ((x == level) & (ids < drawn)), weights, 0)
        ahead = weights.sum(1, keepdim=True)
        pending &= (ahead >= limit) & (ahead > 0)
        if not pending.any():
            break
    return tokens


def _pick(weights: Tensor, uniform: Tensor) -> Tensor:
    """The last entry that starts at or before this share of the sum. No rounding picks one without weight."""
    starts = weights.cumsum(1) - weights
    reached = (weights > 0) & (starts <= uniform * weights.sum(1, keepdim=True))
    return torch.where(reached, torch.arange(weights.shape[1], device=weights.device), 0).amax(1, keepdim=True)
