"""The tokens past the last offset of `cu_seqlens`, which are padding."""

import torch
from torch import Tensor


def zero_tail(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """x (1, S, ...) with zeros for the padding. Its gradient has them too, and a NaN there passes neither way."""
    if cu_seqlens is None:
        return x
    real = torch.arange(x.shape[1], device=x.device) < cu_seqlens[-1]
    return torch.where(real.view(-1, *(1,) * (x.dim() - 2)), x, 0)
