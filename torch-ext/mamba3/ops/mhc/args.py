"""The checked record in which the arguments of `mhc_pre` and `mhc_head` travel."""

from typing import NamedTuple

from torch import Tensor


class Pre(NamedTuple):
    """M is n(n + 2). The head has M = n and one scale, and its post and comb are empty."""

    residual: Tensor  # (T, n, h)
    fn: Tensor  # (M, n·h), times the norm's weight
    scale: Tensor  # (3,)
    base: Tensor  # (M,)
    norm_eps: float
    pre_eps: float
    post_mult: float = 1.0
    sinkhorn_eps: float = 0.0
    repeat: int = 1

    @property
    def head(self) -> bool:
        return self.fn.shape[0] == self.residual.shape[1]


class Kept(NamedTuple):
    """What forward leaves for backward."""

    pre: Tensor  # (T, n)
    m: Tensor  # (T, M), before scale and base
    rstd: Tensor  # (T,): 1 / sqrt(mean(r²) + norm_eps)
