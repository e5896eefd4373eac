"""Modules that own the parameters of `mhc_pre` and `mhc_head`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.checks import check_count
from .._runtime.weight_decay import PartlyUndecayed, mark_undecayed
from ..ops.mhc.api import check_copies, connect, mhc_head

INITIAL_SCALE = 0.01  # the mixes start nearly constant, yet differ enough for the copies to part
INITIAL_DIAGONAL = 4.0  # comb's logit for a copy to stay itself; the softmax is not yet flat there
POST_MULT = 2.0  # post starts at 1

Device = torch.device | str | None


class _Projection(PartlyUndecayed):
    _undecayed = ("scale", "base")

    def __init__(self, d_model: int, mhc_mult: int, head: bool, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        check_count("d_model", d_model)
        check_copies(mhc_mult)
        self.d_model, self.mhc_mult = d_model, mhc_mult
        M = mhc_mult if head else mhc_mult * (mhc_mult + 2)
        wide = torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)
        self.fn = nn.Parameter(torch.empty(M, mhc_mult * d_model, device=device, dtype=wide))
        self.scale = nn.Parameter(torch.empty(1 if head else 3, device=device, dtype=wide))
        self.base = nn.Parameter(torch.empty(M, device=device, dtype=wide))
        mark_undecayed(self)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start near a plain residual connection: read the mean of the copies, and add the result to each."""
        n = self.mhc_mult
        self.fn.normal_(std=self.fn.shape[1] ** -0.5)
        self.scale.fill_(INITIAL_SCALE)
        self.base.zero_()
        self.base[:n].fill_(-math.log(n - 1))
        self.base[2 * n :: n + 1].fill_(INITIAL_DIAGONAL)

    def extra_repr(self) -> str:
        return f"{self.d_model}, mhc_mult={self.mhc_mult}"


class HyperHead(_Projection):
    """`mhc_head` with its parameters, for a stream of `mhc_mult` copies that are `d_model` wide.

    The parameters are made on `device`, in float32 unless `dtype` is float64.
    """

    def __init__(
        self, d_model: int, mhc_mult: int = 4, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(d_model, mhc_mult, True, device, dtype)

    def forward(self, residual: Tensor) -> Tensor:
        """Closes the stream `residual` (..., mhc_mult, d_model), and returns (..., d_model)."""
        return mhc_head(residual, self.fn, self.scale, self.base, mhc_mult=self.mhc_mult)


class Mixing(_Projection):
    """One hyper-connection, around a branch that belongs to the caller."""

    def __init__(
        self, d_model: int, mhc_mult: int, device: Device, dtype: torch.dtype | None, sinkhorn_repeat: int = 10
    ) -> None:
        super().__init__(d_model, mhc_mult, False, device, dtype)
        self.sinkhorn_repeat = check_count("sinkhorn_repeat", sinkhorn_repeat)

    def forward(self, residual: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        return connect(
            residual,
            branch,
            self.fn,
            self.scale,
            self.base,
            mhc_mult=self.mhc_mult,
            post_mult_value=POST_MULT,
            sinkhorn_repeat=self.sinkhorn_repeat,
        )


class HyperConnection(nn.Module):
    """What x + sublayer(x) becomes on a stream of `mhc_mult` copies that are `d_model` wide.

    `sublayer` maps (..., d_model) to the same shape, and has its own norm. `sinkhorn_repeat` goes to `mhc_pre`, whose
    parameters are made on `device`, in float32 unless `dtype` is float64.

    Those parameters are `fn`, `scale` and `base` of the submodule `mixing`, and the last two have the attribute
    `_no_weight_decay`. A new connection is nearly a plain residual one: scale is 0.01, pre is near 1/mhc_mult, post is
    near 1 (`post_mult_value` is 2), and comb favours its diagonal. Backward writes the stream's gradient once, where
    the separate functions write two for autograd to add. Hooks on the stream see the whole gradient.

    >>> layer = mamba3.mhc.HyperConnection(8, torch.nn.Linear(8, 8))
    >>> layer(mamba3.mhc.expand_to_mhc(torch.randn(5, 8), 4)).shape
    torch.Size([5, 4, 8])
    """

    def __init__(
        self,
        d_model: int,
        sublayer: nn.Module,
        mhc_mult: int = 4,
        *,
        sinkhorn_repeat: int = 10,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(sublayer, nn.Module):
            raise TypeError(f"sublayer must be a torch.nn.Module, got {type(sublayer).__name__}")
        self.mixing = Mixing(d_model, mhc_mult, device, dtype, sinkhorn_repeat)
        self.sublayer = sublayer

    def forward(self, residual: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Returns the stream after `residual` (..., mhc_mult, d_model). The sublayer gets `args` and `kwargs`."""
        return self.mixing(residual, lambda x: self.sublayer(x, *args, **kwargs))
