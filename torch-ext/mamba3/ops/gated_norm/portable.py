"""The gated norm in PyTorch, in float32 or more."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu

from .args import Norm


class _Forward:
    """The steps of the forward pass, each (rows, groups, size) or what broadcasts to it."""

    def __init__(self, n: Norm) -> None:
        self._size, self._wide = n.size, torch.promote_types(n.x.dtype, torch.float32)
        self.x, self.weight = self.grouped(n.x), self.grouped(n.weight)
        one = self.x.new_ones(())
        gate = one if n.z is None else silu(self.grouped(n.z))
        self.before, self.after = (one, gate) if n.norm_before_gate else (gate, one)
        u = self.x * self.before
        self.r = torch.rsqrt((u * u).mean(-1, keepdim=True) + n.eps)
        self.normed = u * self.r
        self.scaled = self.normed * self.weight + (0 if n.bias is None else self.grouped(n.bias))

    def grouped(self, x: Tensor) -> Tensor:
        return x.to(self._wide).unflatten(-1, (x.shape[-1] // self._size, self._size))

    def result(self) -> Tensor:
        return (self.scaled * self.after).flatten(1)


def forward(n: Norm, out: Tensor) -> None:
    out.copy_(_Forward(n).result())


def backward(n: Norm, dout: Tensor, grads: Sequence[Tensor | None], out: Tensor | None) -> None:
    f = _Forward(n)
    dout = f.grouped(dout)
    dscaled = dout * f.after
    dnormed = dscaled * f.weight
    du = f.r * (dnormed - f.normed * (dnormed * f.normed).mean(-1, keepdim=True))
    dz = dout * f.scaled if n.norm_before_gate else du * f.x
    if n.z is not None:
        dz = torch.ops.aten.silu_backward(dz, f.grouped(n.z))
    for grad, value in zip(grads, (du * f.before, dz, (dscaled * f.normed).sum(0), dscaled.sum(0)), strict=True):
        if grad is not None:
            grad.copy_(value.flatten(-2))
    if out is not None:
        out.copy_(f.result())
