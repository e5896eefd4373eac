"""The public functions."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..._runtime.precision import check_floating
from . import checks
from .format import State
from .operators import FINALIZE, GEMM, MERGE, PARTIAL, SUM


def det_gemm(x: Tensor, w: Tensor) -> Tensor:
    """Returns `x` (M, K) times `w` (N, K) transposed, as (M, N) float64. Differentiable.

    A result's bits depend only on its row of x, its row of w and their dtypes, which may differ.

    >>> x, w = torch.randn(4, 2048), torch.randn(3, 2048)
    >>> shards = map(mamba3.det.det_gemm_partial, x.split(1024, 1), w.split(1024, 1))
    >>> torch.equal(mamba3.det.det_finalize(*mamba3.det.det_combine(shards)), mamba3.det.det_gemm(x, w))
    True
    """
    checks.check_factors(x, w)
    return GEMM(x, w, None, torch.float64)


def det_gemm_partial(x: Tensor, w: Tensor) -> State:
    """`det_gemm` of `x` (M, K) and `w` (N, K) before its rounding. It carries no gradient.

    Returns the state: a pair of bins (M, N, 3) int64 and tags (M, N) int32.
    The states of shards of K that are cut at multiples of 1024 combine to the state of the whole.
    """
    checks.check_factors(x, w)
    return PARTIAL(x.detach(), w.detach())


def det_combine(states: Iterable[State]) -> State:
    """Returns the sum of `states` of one shape, in new tensors. Its bits are the same under any order and grouping."""
    if not isinstance(states, Iterable):
        raise TypeError(f"states must be an iterable of states, got {type(states).__name__}")
    states = list(states)
    checks.check_states(states)
    bins, tags = states[0]
    if len(states) == 1:
        return bins.clone(memory_format=torch.contiguous_format), tags.clone(memory_format=torch.contiguous_format)
    for state in states[1:]:
        bins, tags = MERGE(bins, tags, *state)
    return bins, tags


def det_finalize(bins: Tensor, tags: Tensor) -> Tensor:
    """Returns the value of the state `bins` (..., 3) and `tags` (...), as (...) float64."""
    checks.check_parts(bins, tags)
    return FINALIZE(bins, tags)


def det_sum(x: Tensor, dim: int) -> Tensor:
    """Returns `x` summed along `dim` as float64, with the same bits for any permutation along it. Differentiable."""
    check_floating("x", x)
    checks.check_axis(x, dim)
    return SUM(x, dim % x.dim()) if x.dim() else SUM(x[None], 0)
