"""The rotation of queries and keys, on an N axis in pair order: (a₀, b₀, a₁, b₁, ...)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def to_pairs(x: Tensor, interleaved: bool) -> Tensor:
    return x if interleaved else torch.stack(x.chunk(2, dim=-1), dim=-1).flatten(-2)


def from_pairs(x: Tensor, interleaved: bool) -> Tensor:
    return x if interleaved else torch.cat((x[..., 0::2], x[..., 1::2]), dim=-1)


def phase_of(theta: Tensor, N: int) -> Tensor:
    """exp(iθ), and 1 for the pairs that do not turn: (..., Na) -> (..., N/2). It carries no gradient."""
    theta = pad(theta.detach(), (0, N // 2 - theta.shape[-1]))
    return torch.complex(theta.cos(), theta.sin())


def rotate(x: Tensor, bias: Tensor, theta: Tensor, phase: Tensor) -> Tensor:
    """x (m, B, G, R, C, N) plus bias (H, R, N), turned by theta (m, B, H, C, Na) -> (m, B, H, R, C, N)"""
    biased = (x[:, :, :, None] + bias.unflatten(0, (x.shape[2], -1))[..., None, :]).flatten(2, 3)
    return _Turn.apply(biased, theta, phase)


def _times(x: Tensor, phase: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.contiguous().view(-1, 2)).view(*x.shape[:-1], -1)
    return torch.view_as_real(pairs * phase[:, :, :, None]).flatten(-2)


class _Turn(torch.autograd.Function):
    """One complex product each way.

    Autograd's own formula takes lazy conjugates, which torch ignores in an operator called from a dispatch mode.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, theta: Tensor, phase: Tensor) -> Tensor:
        turned = _times(x, phase)
        ctx.save_for_backward(turned, phase)
        ctx.width = 2 * theta.shape[-1]
        return turned

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor, Tensor, None]:
        turned, phase = ctx.saved_tensors
        grad = grad.contiguous()
        a, b, da, db = (x[..., i : ctx.width : 2] for x in (turned, grad) for i in (0, 1))
        dtheta = (a * db).addcmul_(b, da, value=-1).sum(3)
        return _times(grad, phase.conj_physical()), dtheta, None
