"""The checked records in which the arguments of a delayed step travel."""

import math
from typing import NamedTuple

from torch import Tensor

from .pages import LONGEST_DRAFT, Layout


class Tokens(NamedTuple):
    """The tensors are those of ScanArgs. Mamba-2 has `A` in place of `adt`, and no biases, angles or trap."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_bias: Tensor | None
    k_bias: Tensor | None
    mimo_v: Tensor | None
    mimo_o: Tensor | None
    angles: Tensor | None
    adt: Tensor | None
    dt: Tensor
    trap: Tensor | None
    z: Tensor | None
    mimo_z: Tensor | None
    D: Tensor | None  # (H,) or (H, P)
    norm_weight: Tensor | None
    interleaved: bool
    norm_eps: float
    A: Tensor | None = None  # (H,)
    dt_bias: Tensor | None = None  # (H,)
    dt_softplus: bool = False
    dt_lowest: float = -math.inf
    dt_highest: float = math.inf


class Place(NamedTuple):
    """Where the n sequences of a call are, in a pool and among the tokens."""

    pages: Tensor
    marks: Tensor
    indices: Tensor | None  # (n,) or (n, J)
    null_index: int = -1
    cu_seqlens: Tensor | None = None
    num_accepted: Tensor | None = None
    # The kernel may read the pool while the kernels before it still run. That needs an ordinary launch between this
    # call and the last that wrote the pool, the indices or the parameters, as a model's embedding is.
    early: bool = False

    @property
    def pool(self) -> tuple[Tensor, Tensor]:
        return self.pages, self.marks

    def most_tokens(self, layout: Layout) -> int:
        """That one sequence may have."""
        most = min(LONGEST_DRAFT, layout.window)
        return most if self.indices is None or self.indices.dim() == 1 else min(most, self.indices.shape[1])
