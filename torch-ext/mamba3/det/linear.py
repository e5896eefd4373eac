"""A linear layer on `det_gemm`."""

import math

import torch
from torch import Tensor

from .._runtime.checks import Shapes
from .._runtime.precision import FLOATS
from ..ops.det.api import check_depth
from ..ops.det.operators import gemm

_SHAPES = Shapes({"x": "..., in_features", "weight": "out_features, in_features"})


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
        sizes = _SHAPES.check(x, self.weight, sizes={"in_features": self.in_features})
        check_depth(self.in_features)
        rows = x.reshape(math.prod(sizes["..."]), self.in_features)
        return gemm(rows, self.weight, self.bias, torch.float64).view(*sizes["..."], sizes["out_features"])
