"""Functions whose result for one row does not depend on the others.

The order of torch's own sums and matrix products follows the shape, and on a CPU its sigmoid, silu and softplus round a
tensor's last elements in another way.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + torch.exp(-x))


def softplus(x: Tensor) -> Tensor:
    return x.clamp(min=0) + torch.log1p(torch.exp(-x.abs()))


def sum_last(x: Tensor) -> Tensor:
    """Over the last axis, by halves."""
    while x.shape[-1] > 1:
        first, second = (pad(x, (0, 1)) if x.shape[-1] % 2 else x).chunk(2, dim=-1)
        x = first + second
    return x[..., 0]
