"""The gated norm on the compiled CUDA kernels, which move only rows that are contiguous and 16-byte aligned."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime import compiled
from ..._runtime.notices import warn_slower
from .args import Norm

_WIDEST = 8192  # group that a block keeps in registers
_MAX_WIDTH = 2**30  # so that columns fit in 32 bits


def refusal(n: Norm) -> str | None:
    """Why the kernels cannot serve this call, or None."""
    if reason := compiled.unavailable(n.x.device):
        return reason
    if torch.float64 in (n.x.dtype, n.weight.dtype):
        return "the CUDA norm takes nothing in float64"
    if n.bias is not None:
        return "the CUDA norm takes no bias"
    if n.size % 8 != 0 or n.size > _WIDEST:
        return f"the CUDA norm needs groups of a multiple of 8 up to {_WIDEST}, got {n.size}"
    return "the CUDA norm needs rows narrower than 2³⁰" if n.x.shape[1] >= _MAX_WIDTH else None


def forward(n: Norm, out: Tensor) -> None:
    _launch("cuda_gated_norm_forward", n, (), (out,))


def backward(n: Norm, dout: Tensor, grads: Sequence[Tensor | None], out: Tensor | None) -> None:
    dx, dz, dweight, _ = grads
    _launch("cuda_gated_norm_backward", n, (_readable(dout),), (dx, dz, out, dweight))


def _launch(name: str, n: Norm, others: Sequence[Any], results: Sequence[Tensor | None]) -> None:
    x, z = _readable(n.x), _readable(n.z)
    if x is not n.x or z is not n.z:
        warn_slower("the gated norm copies x and z, unless their rows are contiguous and 16-byte aligned")
    rooms = [t if t is None or _fits(t) else t.new_empty(t.shape) for t in results]
    compiled.launch(name, x, x, z, _readable(n.weight), n.eps, n.size, n.norm_before_gate, *others, *rooms)
    for result, room in zip(results, rooms, strict=True):
        if result is not None and room is not None and result is not room:
            result.copy_(room)


def _fits(x: Tensor) -> bool:
    *outer, last = x.stride()
    return last == 1 and math.gcd(x.data_ptr(), sum(outer) * (len(x) > 1) * x.element_size()) % 16 == 0


def _readable(x: Tensor | None) -> Tensor | None:
    return x if x is None or _fits(x) else x.clone(memory_format=torch.contiguous_format)
