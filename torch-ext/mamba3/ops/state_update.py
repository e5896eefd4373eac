"""One token of Mamba-2, in place on a pool of states."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import compiled
from .._runtime.backends import check_backend, use_cuda
from .._runtime.checks import INTEGERS, Shapes, check_unexpanded, optional
from .._runtime.op import operator
from .delayed.api import DelayedPool, selective_state_draft
from .mamba2_scan import POSITIVE, check_groups
from .pools import portable as pools
from .pools.checks import check_slots, null_number
from .step.invariant import sigmoid, softplus, sum_last

_X: dict[str, Any] = {"x": "batch, H, P"}
_OTHERS: dict[str, Any] = {"dt": "batch, H, P", "A": "H, P, N", "B": "batch, G, N", "C": "batch, G, N"}
_OTHERS |= {"D": optional("H, P"), "z": optional("batch, H, P"), "dt_bias": optional("H, P")}
_TOKEN_SHAPES = Shapes(_X | _OTHERS, positive=POSITIVE)
_SHAPES, _POOL_SHAPES = (
    Shapes(
        {**_X, "state": f"{rows}, H, P, N", **_OTHERS, "state_batch_indices": optional("batch", INTEGERS)},
        positive=POSITIVE,
    )
    for rows in ("batch", "slots")
)


class _Update(NamedTuple):
    """A checked call. Every tensor has its axis of heads or groups."""

    state: Tensor
    x: Tensor
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    dt_bias: Tensor | None
    indices: Tensor | None
    null_index: int
    dt_softplus: bool


def selective_state_update(
    state: Tensor | DelayedPool,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
    *,
    null_index: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """state ← exp(dt A) state + dt x ⊗ B in place, and y = (state C + D x) ⊙ silu(z). It is not differentiable.

    `state` is (batch, H, P, N). `x`, `dt` and `z` are (batch, H, P), `B` and `C` (batch, G, N), and `D` and
    `dt_bias` (H, P). dt gets the bias, then softplus if `dt_softplus`. `A` is (H, P, N), where a stride of 0 over N
    saves an exponential for each element. An axis H or G of 1 may be left out. With `state_batch_indices` (batch,) the
    state is a pool of any size, in which each sequence has its own slot. A negative one or `null_index` is padding:
    no slot changes, and that sequence's y is zero. A `DelayedPool` is faster, and needs one dt, A and dt_bias a head,
    expanded to these shapes. `backend` is as in `mamba3.step`. Returns y, (batch, H, P) in x's dtype.

    A sequence's bits do not depend on its batch. The kernel takes float32, bfloat16 and float16, N a multiple of 4, and
    a state whose rows are contiguous and aligned to 4 elements.

    >>> state, x, B = torch.zeros(1, 2, 4), torch.ones(1, 2), torch.ones(1, 4)
    >>> mamba3.ssd.selective_state_update(state, x, dt=x, A=-torch.ones(2, 4), B=B, C=B)
    tensor([[4., 4.]])
    """
    check_backend(backend)
    has_heads = not (isinstance(state, Tensor) and state.dim() == 3)
    if isinstance(state, DelayedPool):
        has_heads = not (isinstance(x, Tensor) and x.dim() == 2)
    state = _with_heads(state, 4, 1)
    x, dt, B, C, z = [_with_heads(t, 3, 1) for t in (x, dt, B, C, z)]
    A, D, dt_bias = _with_heads(A, 3, 0), _with_heads(D, 2, 0), _with_heads(dt_bias, 2, 0)
    if isinstance(state, DelayedPool):
        _TOKEN_SHAPES.check(x, dt, A, B, C, D, z, dt_bias)
        steps = _of_heads("dt", dt, 1)[:, None], _of_heads("A", A, 2)
        others = D, None if z is None else z[:, None], None if dt_bias is None else _of_heads("dt_bias", dt_bias, 1)
        slots: dict[str, Any] = {"state_indices": state_batch_indices, "null_index": null_index, "backend": backend}
        y = selective_state_draft(
            state, x[:, None], *steps, B[:, None], C[:, None], *others, dt_softplus, (-math.inf, math.inf), **slots
        )
        return y[:, 0] if has_heads else y[:, 0, 0]
    shapes = _SHAPES if state_batch_indices is None else _POOL_SHAPES
    check_groups(shapes.check(x, state, dt, A, B, C, D, z, dt_bias, state_batch_indices))
    check_unexpanded("state", state)
    options = state_batch_indices, null_number(null_index), bool(dt_softplus)
    y = _update(_Update(state, x, dt, A, B, C, D, z, dt_bias, *options), backend)
    return y if has_heads else y.squeeze(1)


def _with_heads(x: Any, rank: int, axis: int) -> Any:
    """x with its axis of heads or groups, if that was left out."""
    return x.unsqueeze(axis) if isinstance(x, Tensor) and x.dim() == rank - 1 else x


def _of_heads(name: str, x: Tensor, axes: int) -> Tensor:
    """x without its last `axes`, over which it must be expanded."""
    if any(size > 1 and stride != 0 for size, stride in zip(x.shape[-axes:], x.stride()[-axes:], strict=True)):
        raise ValueError(f"a DelayedPool needs one {name} a head, expanded with strides of 0, got strides {x.stride()}")
    return x[..., 0] if axes == 1 else x[..., 0, 0]


def _fill(u: _Update, backend: str, y: Tensor) -> None:
    if y.numel() == 0:
        return
    if u.indices is not None and u.indices.is_cpu:
        check_slots(u.indices, len(u.state), distinct=True, name="state_batch_indices", null_index=u.null_index)
    if use_cuda(backend, u.x, _refusal, u):
        compiled.launch("cuda_update_state", y, *u, y)
    else:
        y.copy_(_portable(u))


@operator("selective_state_update", fill=_fill, mutates=["state"])
def _update(u: _Update, backend: str) -> Tensor:
    return torch.empty_like(u.x, memory_format=torch.contiguous_format)


def _refusal(u: _Update) -> str | None:
    state, N = u.state, u.state.shape[3]
    if torch.float64 in (u.x.dtype, state.dtype):
        return "the CUDA state update takes neither x nor the state in float64"
    if N % 4 != 0:
        return f"the CUDA state update needs N to be a multiple of 4, got N = {N}"
    *outer, last = state.stride()
    if last != 1 or math.gcd(state.data_ptr() // state.element_size(), *outer) % 4 != 0:
        return "the CUDA state update needs the state's rows to be contiguous and aligned to 4 elements"
    return None


def _portable(u: _Update) -> Tensor:
    """A sequence's bits do not depend on its batch, and no index is read on the host."""
    pool, slots, wide = [u.state], len(u.state), torch.promote_types(u.x.dtype, torch.float32)
    u = u._replace(indices=pools.without_null(u.indices, u.null_index, u.state))
    (before,) = pool if u.indices is None else pools.take(pool, u.indices, slots)
    x, A = u.x.to(wide), (u.A[..., :1] if u.A.stride(2) == 0 else u.A).to(wide)
    dt = u.dt.to(wide) if u.dt_bias is None else u.dt.to(wide) + u.dt_bias.to(wide)
    dt = softplus(dt) if u.dt_softplus else dt
    B, C = (keys.to(wide).repeat_interleave(x.shape[1] // keys.shape[1], dim=1)[:, :, None] for keys in (u.B, u.C))
    state = torch.exp(dt[..., None] * A) * before.to(wide) + (dt * x)[..., None] * B
    y = sum_last(state * C)
    y = y if u.D is None else y + u.D.to(wide) * x
    y = y if u.z is None else y * (u.z.to(wide) * sigmoid(u.z.to(wide)))
    pools.put(pool, u.indices, slots, [state])
    return y if u.indices is None else pools.without_padding(y, u.indices, slots, None)
