"""A linear layer on `det_gemm`."""

import math

import torch
from torch import Tensor

from .._runtime.precision import FLOATS, check_floating
from ..ops.det import checks
from ..ops.det.operators import GEMM


class DetLinear(torch.nn.Linear):
    """`nn.Linear` in float64, with its `in_features`, `out_features`, `bias`, `device`, `dtype` and initial values.

    The output and the gradients of x and the weight are `det_gemm`s. The bias is added in float64, and its gradient is
    a `det_sum`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"dtype must be bfloat16, float16, float32 or float64, got {dtype}")
        super().__init__(in_features, out_features, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        """Maps `x` (..., in_features) to (..., out_features) float64."""
        check_floating("x", x)
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            raise ValueError(f"x must have shape (…, in_features = {self.in_features}), got {tuple(x.shape)}")
        rows = x.reshape(math.prod(x.shape[:-1]), self.in_features)
        checks.check_factors(rows, self.weight, "weight")
        return GEMM(rows, self.weight, self.bias, torch.float64).view(*x.shape[:-1], self.weight.shape[0])
