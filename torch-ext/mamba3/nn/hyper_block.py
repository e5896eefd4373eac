"""One layer of a language model whose residual stream is several copies wide."""

from typing import Any

import torch
from torch import Tensor, nn

from ..mhc.modules import Mixing
from .block import Block, Device


class HyperBlock(Block):
    """A `Block`'s branches under the same names, each inside a hyper-connection in place of an addition."""

    def __init__(
        self,
        d_model: int,
        mixer: nn.Module,
        d_intermediate: int,
        *,
        mhc_mult: int,
        device: Device,
        dtype: torch.dtype | None,
        **norms: bool,
    ) -> None:
        super().__init__(d_model, mixer, d_intermediate, device=device, dtype=dtype, **norms)
        self.mhc = Mixing(d_model, mhc_mult, device, dtype)
        if d_intermediate:
            self.mhc2 = Mixing(d_model, mhc_mult, device, dtype)

    def forward(self, stream: Tensor, *, dtype: torch.dtype, **mixer_kwargs: Any) -> Tensor:  # type: ignore[override]
        """The stream is (B, S, mhc_mult, d_model), and may be wider than the `dtype` that the branches take."""
        mlp = self.mlp
        stream = self.mhc(stream, lambda x: self.mixer(self.norm(x, None)[0].to(dtype), **mixer_kwargs))
        return stream if mlp is None else self.mhc2(stream, lambda x: mlp(self.norm2(x, None)[0].to(dtype)))
