"""Drafts of Mamba-3 and Mamba-2, and all that a layer may use of a pool with delayed writes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime import compiled
from ..._runtime.backends import check_backend, use_cuda
from ..._runtime.checks import Shapes, Sizes, optional
from ..._runtime.op import operator
from .. import mamba3_mixer
from ..mamba2_scan import POSITIVE, READOUT, TOKENS, check_groups
from ..mamba2_steps import NO_LIMIT, check_limit
from ..mamba3_mixer import MixerArgs
from ..pools.checks import null_number
from ..scan import checks
from ..scan.args import ScanArgs
from . import cuda, portable
from .args import Place, Tokens
from .checks import check_dtype, check_length, check_place, check_values
from .pages import LONGEST_DRAFT, Layout
from .pool import DelayedPool

__all__ = [
    "LONGEST_DRAFT",
    "DelayedPool",
    "Place",
    "check_pool",
    "draft",
    "is_compiled",
    "selective_state_draft",
    "step_projection",
    "step_scan",
]

_MAMBA2 = Shapes({**TOKENS, **READOUT, "dt": "batch, S, H", "A": "H", "dt_bias": optional("H")}, positive=POSITIVE)
_LAYER = Shapes(
    {"the projection": "B, S, width", "B_norm.weight": "N", "C_norm.weight": "N", "dt_bias": "H"}
    | {"C_bias": "H, R, N", "B_bias": "H, R, N"}
    | dict.fromkeys(("mimo_x", "mimo_o", "mimo_z"), optional("H, R, P"))
    | {"D": "H", "norm.weight": optional("H, P")}
)


def draft(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_bias: Tensor,
    k_bias: Tensor,
    mimo_v: Tensor | None,
    mimo_o: Tensor | None,
    angles: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    pool: DelayedPool,
    z: Tensor | None = None,
    mimo_z: Tensor | None = None,
    D: Tensor | None = None,
    *,
    rotary: str = "half",
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-5,
    cu_seqlens: Tensor | None = None,
    state_indices: Tensor | None = None,
    num_accepted: Tensor | None = None,
    null_index: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """`forward` on up to 8 tokens a sequence, of which any first few can be kept. It is not differentiable.

    The arguments are those of `forward`. The tokens continue from `pool`, a `DelayedPool` whose window is at least as
    long, and are appended to it. They all count, unless `DelayedPool.accept` takes some back, or the next draft does
    with `num_accepted` (n,), which saves that call. `state_indices` may also be (n, J) for drafts of up to J tokens:
    the sequence then lives in its first slot, and slot j gets the mark after token j. Returns y (B, S, H, P).

    A num_accepted that is larger than the previous draft keeps all of it. More tokens than 8, the window or J raise
    ValueError. On a GPU `cu_seqlens` is not checked, so there the extra tokens are left out, and their y is zero. A NaN
    in a token can reach the y of earlier tokens in its draft, but leaves no trace in the pool if that token is
    rejected.

    >>> pool = mamba3.DelayedPool.zeros(1, H=4, P=16, N=16, R=1, Na=8, dtype=torch.float32)
    >>> qk, v, bias = torch.randn(1, 4, 1, 1, 16), torch.randn(1, 4, 4, 16), torch.ones(4, 1, 16)
    >>> angles, dt = torch.randn(1, 4, 4, 8), torch.rand(1, 4, 4)
    >>> y = mamba3.draft(qk, qk, v, bias, bias, None, None, angles, -dt, dt, dt, pool)
    >>> pool.accept(torch.tensor([2]))
    >>> torch.equal(pool.read().v, v[:, 1])
    True
    """
    check_backend(backend)
    tensors = (q, k, v, q_bias, k_bias, mimo_v, mimo_o, angles, adt, dt, trap, z, mimo_z, D, norm_weight)
    args = checks.record(tensors, None, cu_seqlens, rotary, norm_eps, None)
    return step_scan(args, _place(pool, state_indices, null_index, cu_seqlens, num_accepted), pool.layout, backend)


def selective_state_draft(
    pool: DelayedPool,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = NO_LIMIT,
    *,
    cu_seqlens: Tensor | None = None,
    state_indices: Tensor | None = None,
    num_accepted: Tensor | None = None,
    null_index: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """Mamba-2's `mamba3.draft`, with that function's `pool`, `state_indices`, `num_accepted` and `null_index`.

    The arguments are those of `mamba_chunk_scan_combined`. Returns y in x's shape and dtype.
    """
    check_backend(backend)
    sizes = check_groups(_MAMBA2.check(x, B, C, D, z, dt, A, dt_bias)) | {"R": 1, "Na": 0}
    place = _place(pool, state_indices, null_index, cu_seqlens, num_accepted)
    _check_call("x", x, sizes, place, pool.layout)
    operands = C.unsqueeze(2), B.unsqueeze(2), x, *(None,) * 6, dt.mT, None, z, None, D, None
    options = False, 0.0, A, dt_bias, bool(dt_softplus), *check_limit(dt_limit)
    return _step(Tokens._make((*operands, *options)), place, pool.layout, backend)


def step_scan(args: ScanArgs, place: Place, layout: Layout, backend: str) -> Tensor:
    """A Mamba-3 scan's tokens as a draft. Returns y (B, S, H, P)."""
    _check_call("v", args.v, checks.check_tensors(args), place, layout)
    return _step(Tokens(*args.operands, args.interleaved, args.norm_eps), place, layout, backend)  # type: ignore[call-arg]


def step_projection(args: MixerArgs, place: Place, layout: Layout, backend: str) -> Tensor:
    """`step_scan` from a layer's projection, with its norms and its dt in the same kernel."""
    H, P, R, N = args.H, args.P, args.R, args.N
    sizes = {"H": H, "P": P, "R": R, "N": N, "Na": args.Na, "width": 2 * (H * P + R * args.G * N) + 3 * H + args.Na}
    sizes = _LAYER.check(args.projection, *_parameters(args), sizes=sizes)
    _check_call("the projection", args.projection, sizes, place, layout)
    return _step_projection(args, place, layout, backend)


def check_pool(pool: DelayedPool, indices: Tensor | None, sizes: Sizes, x: Tensor) -> None:
    """For a layer whose input is x, and that changes another state first."""
    check_place(Place(pool.pages, pool.marks, indices), pool.layout, sizes, ("the input", x.device))


def is_compiled(layout: Layout, device: torch.device) -> bool:
    """Whether the CUDA kernels would step such a pool."""
    return compiled.unavailable(device) is None and cuda.size_refusal(layout) is None


def _parameters(a: MixerArgs) -> tuple[Tensor | None, ...]:
    return a.k_weight, a.q_weight, a.dt_bias, a.q_bias, a.k_bias, a.mimo_v, a.mimo_o, a.mimo_z, a.D, a.norm_weight


def _place(
    pool: Any, indices: Tensor | None, null: int | None, cu_seqlens: Tensor | None, kept: Tensor | None
) -> Place:
    if not isinstance(pool, DelayedPool):
        raise TypeError(f"pool must be a DelayedPool, got {type(pool).__name__}")
    return Place(pool.pages, pool.marks, indices, null_number(null), cu_seqlens, kept)


def _check_call(name: str, x: Tensor, sizes: Sizes, place: Place, layout: Layout) -> None:
    B, S = x.shape[:2]
    sizes["n"] = B if place.cu_seqlens is None else checks.count_packed(place.cu_seqlens, B, S, x.device, name)
    check_place(place, layout, sizes, (name, x.device), drafts=True)
    check_dtype(name, x, layout)
    if place.cu_seqlens is None:
        check_length(S, place, layout)


def _uses_cuda(place: Place, layout: Layout, backend: str, y: Tensor) -> bool:
    check_values(place, layout, y.shape[1])
    return use_cuda(backend, y, cuda.refusal, place, layout, min(y.shape[1], place.most_tokens(layout)))


def _portable(tokens: Tokens, place: Place, layout: Layout, y: Tensor) -> None:
    if y.numel():
        y.copy_(portable.step(tokens, place, layout))
    elif place.indices is None or place.indices.dim() == 1:  # a draft of no tokens still settles the last
        n = len(y) if place.cu_seqlens is None else len(place.cu_seqlens) - 1
        kept = place.marks.new_full((n,), layout.window) if place.num_accepted is None else place.num_accepted
        portable.accept(place._replace(num_accepted=kept), layout)


def _fill(tokens: Tokens, place: Place, layout: Layout, backend: str, y: Tensor) -> None:
    if _uses_cuda(place, layout, backend, y):
        cuda.step("cuda_delayed_step", place, layout, y, *tokens)
    else:
        _portable(tokens, place, layout, y)


@operator("delayed_step", fill=_fill, mutates=("place_pages", "place_marks"))
def _step(tokens: Tokens, place: Place, layout: Layout, backend: str) -> Tensor:
    return tokens.v.new_empty(tokens.v.shape)


def _fill_projection(args: MixerArgs, place: Place, layout: Layout, backend: str, y: Tensor) -> None:
    x = args.projection
    if _uses_cuda(place, layout, backend, y):
        x = x if x.dtype is layout.dtype and x.stride(2) == 1 else x.to(layout.dtype).contiguous()
        options = args.G, args.eps, args.A_floor, args.interleaved
        cuda.step("cuda_delayed_projection", place, layout, y, x, *_parameters(args), *options)
    else:
        scan = mamba3_mixer.whole_scan_args(args)
        _portable(Tokens(*scan.operands, args.interleaved, args.eps), place, layout, y)  # type: ignore[call-arg]


@operator("delayed_projection", fill=_fill_projection, mutates=("place_pages", "place_marks"))
def _step_projection(args: MixerArgs, place: Place, layout: Layout, backend: str) -> Tensor:
    return args.projection.new_empty(*args.projection.shape[:2], args.H, args.P)
