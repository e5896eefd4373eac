"""The checked record in which the layer's arguments travel."""

from typing import NamedTuple

from torch import Tensor


class Mixer(NamedTuple):
    zxbcdt: Tensor  # (batch, S, 2·M + H·P + C + H), where C = H·P + 2·G·N
    conv_weight: Tensor  # (C, W)
    conv_bias: Tensor | None  # (C,)
    dt_bias: Tensor  # (H,)
    A: Tensor  # (H,)
    D: Tensor  # (H,) or (H, P)
    initial: Tensor | None  # (batch, H, P, N)
    norm_weight: Tensor | None  # (H·P,)
    out_weight: Tensor | None  # (out, M + H·P), in the dtype of the product
    out_bias: Tensor | None  # (out,), likewise
    seq_idx: Tensor | None  # (batch, S)
    P: int
    G: int
    dt_min: float
    dt_max: float
    silu: bool
    eps: float
    norm_before_gate: bool
    chunk_size: int
    return_final: bool
    backend: str

    @property
    def H(self) -> int:
        return self.A.shape[0]

    @property
    def width(self) -> int:
        return self.H * self.P

    @property
    def N(self) -> int:
        return (self.conv_weight.shape[0] - self.width) // (2 * self.G)

    @property
    def M(self) -> int:
        """The width of the gated MLP that runs beside the scan; usually 0."""
        return (self.zxbcdt.shape[2] - self.width - self.conv_weight.shape[0] - self.H) // 2

    @property
    def keeps_y(self) -> bool:
        """Whether backward needs the scan's output."""
        return self.norm_weight is not None or self.out_weight is not None


class Columns(NamedTuple):
    """Views of the projection, or of its gradient."""

    mlp_gate: Tensor
    mlp_value: Tensor
    z: Tensor
    xBC: Tensor
    dt: Tensor

    @staticmethod
    def of(m: Mixer, projection: Tensor) -> "Columns":
        return Columns(*projection.split([m.M, m.M, m.width, m.conv_weight.shape[0], m.H], dim=-1))
