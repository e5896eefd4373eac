"""The floating dtypes that the package takes, and those in which it computes."""

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def wide_dtype(*tensors: Tensor | None) -> torch.dtype:
    """float64 if any tensor is, and float32 otherwise."""
    return torch.float64 if any(x is not None and x.dtype == torch.float64 for x in tensors) else torch.float32


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype in which autocast would now multiply x; None if it would leave x alone."""
    device = x.device.type
    if device == "meta" or x.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)
