"""The gated RMS norm as a module."""

import torch
from torch import Tensor, nn

from .._runtime.checks import check_count
from ..ops.gated_norm import rmsnorm_fn


class RMSNorm(nn.Module):
    """`rmsnorm_fn` with `eps`, `group_size` and `norm_before_gate`, and a weight (`hidden_size`,) that starts as ones.

    The weight is on `device`, in `dtype`. There is no bias.

    >>> mamba3.ssd.RMSNorm(8, group_size=4)(torch.randn(3, 8), z=torch.randn(3, 8)).shape
    torch.Size([3, 8])
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("hidden_size", hidden_size)
        if group_size is not None and hidden_size % check_count("group_size", group_size) != 0:
            raise ValueError(f"group_size must divide hidden_size = {hidden_size}, got {group_size}")
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, z: Tensor | None = None, *, backend: str = "auto") -> Tensor:
        """`x` and the gate `z` are (..., hidden_size). `backend` is as in `mamba3.forward`."""
        return rmsnorm_fn(
            x, self.weight, self.bias, z, self.eps, self.group_size, self.norm_before_gate, backend=backend
        )

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, group_size={self.group_size}"
