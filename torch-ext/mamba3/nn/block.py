"""One layer of the language model: a mixer and an optional MLP, each behind a norm."""

from typing import Any

import torch
from torch import Tensor, nn

from ..mhc.modules import Mixing
from ..ops.add_norm import add_norm
from ..ops.swiglu import swiglu, swiglu_linear
from .hooks import is_bare_linear

NORM_EPS = 1e-5
MLP_MULTIPLE = 128

Device = torch.device | str | None


class AddNorm(nn.Module):
    """Adds a branch's result to the residual stream, and normalises the sum for the next branch."""

    def __init__(self, width: int, rms: bool, wide: bool, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.rms, self.wide, self.eps = rms, wide, NORM_EPS
        self.weight = nn.Parameter(torch.ones(width, device=device, dtype=dtype))
        self.bias = None if rms else nn.Parameter(torch.zeros(width, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return add_norm(x, residual, self.weight, self.bias, self.eps, rms=self.rms, wide=self.wide)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, rms={self.rms}"


class GatedMLP(nn.Module):
    """fc2(a ⊙ silu(b)), where a and b are the halves of fc1(x)."""

    def __init__(self, d_model: int, d_intermediate: int, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        width = d_intermediate + -d_intermediate % MLP_MULTIPLE
        self.fc1 = nn.Linear(d_model, 2 * width, bias=False, device=device, dtype=dtype)
        self.fc2 = nn.Linear(width, d_model, bias=False, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        x, fc2 = self.fc1(x), self.fc2
        return swiglu_linear(x, fc2.weight) if is_bare_linear(fc2) else fc2(swiglu(x))


class Block(nn.Module):
    """stream += mixer(norm(stream)), then stream += mlp(norm2(stream)) if the MLP's width `d_intermediate` > 0.

    `mixer` is any module from (B, S, `d_model`) to the same shape. The norms are RMS norms if `rms_norm`, and else
    layer norms. `residual_in_fp32` keeps the stream in float32. The norms and the MLP are made with `device` and
    `dtype`.
    """

    def __init__(
        self,
        d_model: int,
        mixer: nn.Module,
        d_intermediate: int = 0,
        *,
        rms_norm: bool = True,
        residual_in_fp32: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(mixer, nn.Module):
            raise TypeError(f"a mixer must be a torch.nn.Module, got {mixer!r}")
        self.norm = AddNorm(d_model, rms_norm, residual_in_fp32, device, dtype)
        self.mixer = mixer
        self.mlp: GatedMLP | None = None
        if d_intermediate:
            self.norm2 = AddNorm(d_model, rms_norm, residual_in_fp32, device, dtype)
            self.mlp = GatedMLP(d_model, d_intermediate, device, dtype)

    def forward(self, x: Tensor, residual: Tensor | None = None, **mixer_kwargs: Any) -> tuple[Tensor, Tensor]:
        """Takes and returns the stream (B, S, d_model) as two terms, `x` and `residual`, which is None at first.

        That lets each addition share a kernel with the next norm. `mixer_kwargs` go to the mixer.
        """
        x, stream = self.norm(x, residual)
        x = self.mixer(x, **mixer_kwargs)
        if self.mlp is not None:
            x, stream = self.norm2(x, stream)
            x = self.mlp(x)
        return x, stream


class HyperBlock(Block):
    """A `Block`'s branches under the same names, each inside a hyper-connection in place of an addition."""

    def __init__(self, d_model: int, mixer: nn.Module, d_intermediate: int, *, mhc_mult: int, **options: Any) -> None:
        super().__init__(d_model, mixer, d_intermediate, **options)
        self.mhc = Mixing(d_model, mhc_mult, options["device"], options["dtype"])
        if d_intermediate:
            self.mhc2 = Mixing(d_model, mhc_mult, options["device"], options["dtype"])

    def forward(self, stream: Tensor, *, dtype: torch.dtype, **mixer_kwargs: Any) -> Tensor:  # type: ignore[override]
        """The stream is (B, S, mhc_mult, d_model), and may be wider than the `dtype` that the branches take."""
        mlp = self.mlp
        stream = self.mhc(stream, lambda x: self.mixer(self.norm(x, None)[0].to(dtype), **mixer_kwargs))
        return stream if mlp is None else self.mhc2(stream, lambda x: mlp(self.norm2(x, None)[0].to(dtype)))
