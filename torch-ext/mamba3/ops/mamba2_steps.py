"""Mamba-2's dt and A·dt, from the raw steps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from .._runtime import compiled
from .._runtime.backends import use_cuda
from .._runtime.op import Gradients, empty_gradients, operator

NO_LIMIT = (0.0, math.inf)


class Steps(NamedTuple):
    """dt = clamp(softplus(raw + bias), lowest, highest)."""

    raw: Tensor  # (B, S, H)
    A: Tensor  # (H,)
    bias: Tensor | None  # (H,)
    softplus: bool
    lowest: float
    highest: float
    dtype: torch.dtype  # of the scan's values; the results are in float32, or in float64 with those
    backend: str


def check_limit(limit: Sequence[float]) -> tuple[float, float]:
    if not (isinstance(limit, (tuple, list)) and len(limit) == 2 and all(isinstance(x, (int, float)) for x in limit)):
        raise TypeError(f"dt_limit must be a pair of numbers, got {limit!r}")
    low, high = limit
    if not low <= high:
        raise ValueError(f"dt_limit must be (lowest, highest), got {limit!r}")
    return float(low), float(high)


def step_sizes(
    dt: Tensor, bias: Tensor | None, use_softplus: bool, limit: Sequence[float], dtype: torch.dtype
) -> Tensor:
    """dt alone and in PyTorch, in any shape."""
    low, high = check_limit(limit)
    dt = _biased(dt, bias, dtype)
    dt = softplus(dt) if use_softplus else dt
    lowest = 0 if use_softplus else -math.inf
    return dt if low <= lowest and high == math.inf else dt.clamp(low, high)


def _biased(dt: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    return dt.to(wide) if bias is None else (dt + bias.to(wide)).to(wide)


def _uses_cuda(s: Steps) -> bool:
    """The scan beside it warns where the kernels do not serve."""
    return use_cuda("portable" if s.backend == "portable" else "auto", s.raw, _refusal, s, warn=False)


def _refusal(s: Steps) -> str | None:
    wide = torch.float64 in (s.dtype, s.raw.dtype, s.A.dtype, None if s.bias is None else s.bias.dtype)
    return "the CUDA kernels take no float64" if wide else None


def _fill_forward(s: Steps, dt: Tensor, adt: Tensor) -> None:
    if _uses_cuda(s):
        compiled.launch("cuda_mamba2_steps", dt, *s[:6], dt, adt)
    else:
        dt.copy_(step_sizes(s.raw, s.bias, s.softplus, (s.lowest, s.highest), s.dtype).mT)
        torch.mul(dt, s.A.to(dt.dtype)[:, None], out=adt)


@operator("mamba2_steps", fill=_fill_forward, results=("dt", "adt"), any_strides=True, user="mamba3.forward")
def forward(s: Steps) -> tuple[Tensor, Tensor]:
    """Both are (B, H, S)."""
    (B, S, H), wide = s.raw.shape, torch.promote_types(s.dtype, torch.float32)
    return s.raw.new_empty(B, H, S, dtype=wide), s.raw.new_empty(B, H, S, dtype=wide)


def _fill_backward(s: Steps, ddt: Tensor, dadt: Tensor, draw: Tensor, dA: Tensor, dbias: Tensor | None) -> None:
    if _uses_cuda(s):
        compiled.launch("cuda_mamba2_steps_backward", ddt, *s[:6], ddt, dadt, draw, dA, dbias)
        return
    biased = _biased(s.raw, s.bias, s.dtype)
    free, total = softplus(biased) if s.softplus else biased, torch.addcmul(ddt.mT, dadt.mT, s.A.to(ddt.dtype))
    total = torch.ops.aten.softplus_backward(total, biased, 1, 20) if s.softplus else total
    total = total.masked_fill((free < s.lowest) | (free > s.highest), 0)
    draw.copy_(total)
    dA.copy_((dadt.mT * free.clamp(s.lowest, s.highest)).sum((0, 1)))
    if dbias is not None:
        dbias.copy_(total.sum((0, 1)))


@operator("mamba2_steps_backward", fill=_fill_backward, backward_of=forward, any_strides=True)
def backward(s: Steps, ddt: Tensor, dadt: Tensor) -> Gradients:
    return empty_gradients(raw=s.raw, A=s.A, bias=s.bias)
