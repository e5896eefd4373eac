"""One token of Mamba-2, in place on a pool of states."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import ops
from .._runtime import compiled, opaque
from .._runtime.dispatch import is_plain
from . import shapes
from .pools import portable as pools
from .pools.checks import check_slots, check_unexpanded
from .scan.backends import accepts
from .scan.checks import check_backend
from .step.invariant import sigmoid, softplus, sum_last

_SCHEMA = (
    "(Tensor(a!) state, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? dt_bias, "
    "Tensor? indices, bool dt_softplus, str backend) -> Tensor"
)
_MAX_WIDTH = 4096  # so that B and C fit in shared memory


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
    dt_softplus: bool


def selective_state_update(
    state: Tensor,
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
    backend: str = "auto",
) -> Tensor:
    """state ← exp(dt A) state + dt x ⊗ B in place, and y = (state C + D x) ⊙ silu(z). It is not differentiable.

    `state` is (batch, H, P, N). `x`, `dt` and `z` are (batch, H, P), `B` and `C` (batch, G, N), and `D` and
    `dt_bias` (H, P). dt gets the bias, then softplus if `dt_softplus`. `A` is (H, P, N), where a stride of 0 over N
    saves an exponential for each element. An axis H or G of 1 may be left out. With `state_batch_indices` (batch,) the
    state is a pool of any size, in which each sequence has its own slot. A negative one is padding: no slot changes,
    and that sequence's y is zero. `backend` is as in `mamba3.step`. Returns y, (batch, H, P) in x's dtype.

    >>> state, x, B = torch.zeros(1, 2, 4), torch.ones(1, 2), torch.ones(1, 4)
    >>> mamba3.ssd.selective_state_update(state, x, dt=x, A=-torch.ones(2, 4), B=B, C=B)
    tensor([[4., 4.]])
    """
    check_backend(backend)
    has_heads = not (isinstance(state, Tensor) and state.dim() == 3)
    given = (state, 3, 1), (x, 2, 1), (dt, 2, 1), (A, 2, 0), (B, 2, 1), (C, 2, 1), (D, 1, 0), (z, 2, 1), (dt_bias, 1, 0)
    with torch.no_grad():
        tensors = [t.unsqueeze(axis) if isinstance(t, Tensor) and t.dim() == rank else t for t, rank, axis in given]
        u = _Update._make((*tensors, state_batch_indices, bool(dt_softplus)))
        _check(u)
        y = _run(u, backend) if is_plain(u[:-1]) else ops.selective_state_update.default(*u, backend)
    return y if has_heads else y.squeeze(1)


def _check(u: _Update) -> None:
    slots, H, P, N = shapes.sizes_of("state", u.state, "batch, H, P, N")
    batch, G = shapes.sizes_of("x", u.x, "batch, H, P")[0], shapes.sizes_of("B", u.B, "batch, G, N")[1]
    device = u.x.device
    values, keys, channels = {"batch, H, P": (batch, H, P)}, {"batch, G, N": (batch, G, N)}, {"H, P": (H, P)}
    shapes.check("state", u.state, device, {"batch, H, P, N": (batch if u.indices is None else slots, H, P, N)})
    for name, t, shape in (("x", u.x, values), ("dt", u.dt, values), ("B", u.B, keys), ("C", u.C, keys)):
        shapes.check(name, t, device, shape)
    shapes.check("A", u.A, device, {"H, P, N": (H, P, N)})
    shapes.check_optional("D", u.D, device, channels)
    shapes.check_optional("z", u.z, device, values)
    shapes.check_optional("dt_bias", u.dt_bias, device, channels)
    shapes.check_sizes(H, P, G, N)
    check_unexpanded("state", u.state)
    shapes.check_per_sequence("state_batch_indices", u.indices, batch, device)


def _run(u: _Update, backend: str) -> Tensor:
    x = u.x
    if x.numel() == 0:
        return x.new_empty(x.shape)
    if u.indices is not None and u.indices.is_cpu:
        check_slots(u.indices, len(u.state), distinct=True, name="state_batch_indices")
    if backend == "portable" or not accepts(_refusal(u), backend, x.is_cuda and x.dtype is not torch.float64):
        return _portable(u)
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    compiled.launch("cuda_update_state", y, *u, y)
    torch.autograd.graph.increment_version(u.state)  # so that a backward which saved the old state raises
    return y


def _refusal(u: _Update) -> str | None:
    state, N = u.state, u.state.shape[3]
    if reason := compiled.unavailable(state.device):
        return reason
    if torch.float64 in (u.x.dtype, state.dtype):
        return "the CUDA state update takes neither x nor the state in float64"
    if N % 4 != 0 or N > _MAX_WIDTH:
        return f"the CUDA state update needs N to be a multiple of 4 up to {_MAX_WIDTH}, got N = {N}"
    *outer, last = state.stride()
    if last != 1 or math.gcd(state.data_ptr() // state.element_size(), *outer) % 4 != 0:
        return "the CUDA state update needs the state's rows to be contiguous and aligned to 4 elements"
    return None


def _portable(given: _Update) -> Tensor:
    """A sequence's bits do not depend on its batch, and no index is read on the host."""
    pool, indices, slots = [given.state], given.indices, len(given.state)
    (before,) = pool if indices is None else pools.take(pool, indices, slots)
    wide = torch.promote_types(given.x.dtype, torch.float32)
    u = _Update._make((before.to(wide), *(t if t is None else t.to(wide) for t in given[1:9]), *given[9:]))
    dt = u.dt if u.dt_bias is None else u.dt + u.dt_bias
    dt = softplus(dt) if u.dt_softplus else dt
    B, C = (keys.repeat_interleave(u.x.shape[1] // keys.shape[1], dim=1)[:, :, None] for keys in (u.B, u.C))
    A = u.A[..., :1] if given.A.stride(2) == 0 else u.A
    state = torch.exp(dt[..., None] * A) * u.state + (dt * u.x)[..., None] * B
    y = sum_last(state * C)
    y = y if u.D is None else y + u.D * u.x
    y = (y if u.z is None else y * (u.z * sigmoid(u.z))).to(given.x.dtype).contiguous()
    pools.put(pool, indices, slots, [state])
    return y if indices is None else pools.without_padding(y, indices, slots, None)


def _fake(state: Tensor, x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


UPDATE_OP = opaque.define(
    "selective_state_update", _SCHEMA, lambda *inputs: _run(_Update._make(inputs[:-1]), inputs[-1]), _fake
)
