"""The gated RMS norm between Mamba-2's scan and its output projection."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from .._runtime import compiled
from .._runtime.backends import check_backend, use_cuda
from .._runtime.checks import Shapes, check_count, check_number, optional
from .._runtime.op import Gradients, empty_gradients, operator
from .._runtime.warnings import warn_slower

_SHAPES = Shapes(
    {"x": "..., width", "z": optional("..., width"), "weight": "width", "bias": optional("width")}, positive=["width"]
)
_MAX_GROUP = 8192  # that a thread block keeps in registers
_MAX_WIDTH = 2**30  # so that columns fit in 32 bits


class Norm(NamedTuple):
    x: Tensor  # (rows, width)
    z: Tensor | None  # likewise, in x's dtype
    weight: Tensor  # (width,)
    bias: Tensor | None  # (width,)
    eps: float
    group_size: int
    norm_before_gate: bool


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    *,
    backend: str = "auto",
) -> Tensor:
    """norm(x) ⊙ silu(z), or without `norm_before_gate` norm(x ⊙ silu(z)), with every gradient.

    norm(u) = u / sqrt(mean(u²) + `eps`) ⊙ weight + bias. `x` and `z` are (..., width), and `weight` and
    `bias` (width,). The mean is over `group_size` adjacent columns, a divisor of the width and by default all of it.
    `backend` is as in `mamba3.forward`. Returns x's shape and dtype.

    The kernels take groups of a multiple of 8 up to 8192 and no bias, and read rows in place if they are aligned to 16
    bytes.

    >>> mamba3.ssd.rmsnorm_fn(torch.tensor([3.0, -3.0]), torch.ones(2))
    tensor([ 1.0000, -1.0000])
    """
    check_backend(backend)
    width = _SHAPES.check(x, z, weight, bias)["width"]
    group_size = width if group_size is None else check_count("group_size", group_size)
    if width % group_size != 0:
        raise ValueError(f"group_size must divide the width {width}, got {group_size}")
    rows, gate = x.reshape(-1, width), None if z is None else z.reshape(-1, width)
    if gate is not None and gate.dtype != x.dtype:
        dtype = torch.promote_types(x.dtype, gate.dtype)
        rows, gate = rows.to(dtype), gate.to(dtype)
    n = Norm(rows, gate, weight, bias, check_number("eps", eps, least=0), group_size, bool(norm_before_gate))
    return _forward(n, backend).view(x.shape).to(x.dtype)


def fill_forward(n: Norm, backend: str, out: Tensor) -> None:
    if use_cuda(backend, n.x, _refusal, n):
        _launch("cuda_gated_norm_forward", n, (), (out,))
    else:
        out.copy_(_Portable(n).result())


def fill_backward(n: Norm, backend: str, dout: Tensor, *grads: Tensor | None, out: Tensor | None = None) -> None:
    """`grads` are those of x, z, the weight and the bias. `out` receives the forward pass's result again."""
    if use_cuda(backend, n.x, _refusal, n):
        dx, dz, dweight, _ = grads
        _launch("cuda_gated_norm_backward", n, (_aligned(dout),), (dx, dz, out, dweight))
        return
    portable = _Portable(n)
    for grad, value in zip(grads, portable.gradients(dout), strict=True):
        if grad is not None:
            grad.copy_(value.flatten(-2))
    if out is not None:
        out.copy_(portable.result())


@operator("gated_norm_forward", fill=fill_forward, user="rmsnorm_fn")
def _forward(n: Norm, backend: str) -> Tensor:
    return torch.empty_like(n.x, memory_format=torch.contiguous_format)


@operator("gated_norm_backward", fill=fill_backward, backward_of=_forward)
def _backward(n: Norm, backend: str, dout: Tensor) -> Gradients:
    return empty_gradients(x=n.x, z=n.z, weight=n.weight, bias=n.bias)


def _refusal(n: Norm) -> str | None:
    if torch.float64 in (n.x.dtype, n.weight.dtype):
        return "the CUDA norm takes nothing in float64"
    if n.bias is not None:
        return "the CUDA norm takes no bias"
    if n.group_size % 8 != 0 or n.group_size > _MAX_GROUP:
        return f"the CUDA norm needs groups of a multiple of 8 up to {_MAX_GROUP}, got {n.group_size}"
    return "the CUDA norm needs rows narrower than 2³⁰" if n.x.shape[1] >= _MAX_WIDTH else None


def _launch(name: str, n: Norm, others: Sequence[Tensor | None], results: Sequence[Tensor | None]) -> None:
    """The kernels move only rows that are contiguous and 16-byte aligned, so any others pass through a copy."""
    x, z = _aligned(n.x), _aligned(n.z)
    if x is not n.x or z is not n.z:
        warn_slower("the gated norm copies x and z, unless their rows are contiguous and 16-byte aligned")
    buffers = [t if t is None or _is_aligned(t) else t.new_empty(t.shape) for t in results]
    compiled.launch(name, n.x, x, z, _aligned(n.weight), n.eps, n.group_size, n.norm_before_gate, *others, *buffers)
    for result, buffer in zip(results, buffers, strict=True):
        if result is not None and buffer is not None and result is not buffer:
            result.copy_(buffer)


def _is_aligned(x: Tensor) -> bool:
    *outer, last = x.stride()
    return last == 1 and math.gcd(x.data_ptr(), sum(outer) * (x.shape[0] > 1) * x.element_size()) % 16 == 0


def _aligned(x: Tensor | None) -> Tensor | None:
    return x if x is None or _is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


class _Portable:
    """The forward pass's steps in float32 or more, each (rows, groups, group_size) or what broadcasts to it."""

    def __init__(self, n: Norm) -> None:
        self.n, self.wide = n, torch.promote_types(n.x.dtype, torch.float32)
        self.x, self.weight = self.grouped(n.x), self.grouped(n.weight)
        one = self.x.new_ones(())
        gate = one if n.z is None else silu(self.grouped(n.z))
        self.before, self.after = (one, gate) if n.norm_before_gate else (gate, one)
        u = self.x * self.before
        self.rstd = torch.rsqrt((u * u).mean(-1, keepdim=True) + n.eps)
        self.normed = u * self.rstd
        self.scaled = self.normed * self.weight + (0 if n.bias is None else self.grouped(n.bias))

    def grouped(self, x: Tensor) -> Tensor:
        return x.to(self.wide).unflatten(-1, (x.shape[-1] // self.n.group_size, self.n.group_size))

    def result(self) -> Tensor:
        return (self.scaled * self.after).flatten(1)

    def gradients(self, dout: Tensor) -> tuple[Tensor, ...]:
        dout = self.grouped(dout)
        dscaled = dout * self.after
        dnormed = dscaled * self.weight
        du = self.rstd * (dnormed - self.normed * (dnormed * self.normed).mean(-1, keepdim=True))
        dz = dout * self.scaled if self.n.norm_before_gate else du * self.x
        if self.n.z is not None:
            dz = torch.ops.aten.silu_backward(dz, self.grouped(self.n.z))
        return du * self.before, dz, (dscaled * self.normed).sum(0), dscaled.sum(0)
