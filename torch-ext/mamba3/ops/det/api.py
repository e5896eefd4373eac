"""The public functions, and the checks of their arguments."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..._runtime.checks import Shapes, Spec, check_tensor
from . import operators
from .format import BINS, BLOCK, MAX_TERMS, State

_FACTORS = Shapes({"x": "M, K", "w": "N, K"})
_STATE = Shapes({"bins": Spec(f"..., {BINS}", [torch.int64]), "tags": Spec("...", [torch.int32])})


def det_gemm(x: Tensor, w: Tensor) -> Tensor:
    """Returns `x` (M, K) times `w` (N, K) transposed, as (M, N) float64. Differentiable.

    A result's bits depend only on its row of x, its row of w and their dtypes, which may differ.

    The gradients are det_gemm(dy, w.T) and det_gemm(dy.T, x.T), cast to the inputs' dtypes. There is no forward-mode
    derivative.

    On a GPU it takes 13 int8 matrix products, and one more for each float64 input. It walks K in spans of 8 blocks, or
    up to 256 if M and N are small. It holds 5 bytes for each element of a span of x and w (6 for float64), 256 MiB of
    terms or those of 128 rows if that is more, and with several spans a state of 28 bytes for each result.

    >>> x, w = torch.randn(4, 2048), torch.randn(3, 2048)
    >>> shards = map(mamba3.det.det_gemm_partial, x.split(1024, 1), w.split(1024, 1))
    >>> torch.equal(mamba3.det.det_finalize(*mamba3.det.det_combine(shards)), mamba3.det.det_gemm(x, w))
    True
    """
    check_depth(_FACTORS.check(x, w)["K"])
    return operators.gemm(x, w, None, torch.float64)


def det_gemm_partial(x: Tensor, w: Tensor) -> State:
    """`det_gemm` of `x` (M, K) and `w` (N, K) before its rounding. It carries no gradient.

    Returns the state: a pair of bins (M, N, 3) int64 and tags (M, N) int32.
    The states of shards of K that are cut at multiples of 1024 combine to the state of the whole.
    """
    check_depth(_FACTORS.check(x, w)["K"])
    return operators.partial(x.detach(), w.detach())


def det_combine(states: Iterable[State]) -> State:
    """Returns the sum of `states` of one shape, in new tensors. Its bits are the same under any order and grouping."""
    if not isinstance(states, Iterable):
        raise TypeError(f"states must be an iterable of states, got {type(states).__name__}")
    states = list(states)
    if not states:
        raise ValueError("states must hold at least one state, got none")
    bins, tags = check_state("states[0]", states[0])
    for i, state in enumerate(states[1:], 1):
        _, other = check_state(f"states[{i}]", state)
        if other.shape != tags.shape:
            raise ValueError(f"states[{i}] must have states[0]'s shape, {tuple(tags.shape)}, got {tuple(other.shape)}")
        if other.device != tags.device:
            raise ValueError(f"states[{i}] must be on states[0]'s device, {tags.device}, got {other.device}")
        bins, tags = operators.merge(bins, tags, *state)
    if len(states) == 1:
        return bins.clone(memory_format=torch.contiguous_format), tags.clone(memory_format=torch.contiguous_format)
    return bins, tags


def det_finalize(bins: Tensor, tags: Tensor) -> Tensor:
    """Returns the value of the state `bins` (..., 3) and `tags` (...), as (...) float64."""
    _STATE.check(bins, tags)
    return operators.finalize(bins, tags)


def det_sum(x: Tensor, dim: int) -> Tensor:
    """Returns `x` summed along `dim` as float64, with the same bits for any permutation along it. Differentiable."""
    rank = max(check_tensor("x", x).dim(), 1)
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise TypeError(f"dim must be an int, got {type(dim).__name__}")
    if not -rank <= dim < rank:
        raise ValueError(f"dim must be from {-rank} to {rank - 1} for x of shape {tuple(x.shape)}, got {dim}")
    x = x if x.dim() else x[None]
    if x.shape[dim] > MAX_TERMS:
        raise ValueError(f"x must have at most 2^30 elements along dim, got {x.shape[dim]}")
    return operators.total(x, dim % rank)


def check_depth(K: int) -> None:
    if K > BLOCK * MAX_TERMS:
        raise ValueError(f"x must have K ≤ 2^40, got {K}")


def check_state(name: str, state: State) -> State:
    if not isinstance(state, (tuple, list)):
        raise TypeError(f"{name} must be a pair (bins, tags), got {type(state).__name__}")
    if len(state) != 2:
        raise ValueError(f"{name} must be a pair (bins, tags), got {len(state)} items")
    _STATE.check(*state, owner=name)
    return state
