"""Stateless layers for `kernels.kernelize`, which grafts their `forward` onto a model's own modules."""

from typing import Any

from torch import Tensor, nn

from .nn import mixing
from .scan import api
from .scan.decode import api as decode
from .scan.state import State

__all__ = ["Mamba3", "Mamba3Scan", "Mamba3Step"]


class Mamba3(nn.Module):
    """For a module with the parameters of `mamba_ssm`'s Mamba3, and these of its attributes."""

    d_model: int
    d_state: int
    headdim: int
    nheads: int
    num_bc_heads: int
    num_rope_angles: int
    mimo_rank: int
    is_mimo: bool
    is_outproj_norm: bool
    A_floor: float
    chunk_size: int
    layer_idx: int | None

    has_backward = True
    can_torch_compile = True

    def forward(
        self, u: Tensor, seq_idx: Tensor | None = None, cu_seqlens: Tensor | None = None, inference_params: Any = None
    ) -> Tensor:
        return mixing.mix(self, u, seq_idx, cu_seqlens, inference_params)


class Mamba3Scan(nn.Module):
    """`mamba3.forward`, for a module or function of the form `forward(self, *args, **kwargs)`."""

    has_backward = True
    can_torch_compile = True

    def forward(self, *args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, State]:
        return api.forward(*args, **kwargs)


class Mamba3Step(nn.Module):
    """`mamba3.step`, likewise."""

    has_backward = False
    can_torch_compile = True

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return decode.step(*args, **kwargs)
