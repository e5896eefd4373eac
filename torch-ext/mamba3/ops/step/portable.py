"""A step in PyTorch, in which a sequence's bits do not depend on its batch."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..pools import portable as pools
from ..scan.portable.rotation import from_pairs, to_pairs
from ..scan.state import State
from .args import StepArgs
from .invariant import sigmoid, sum_last


def step(args: StepArgs) -> Tensor:
    indices, slots = pools.without_null(args.state_indices, args.null_index, args.state_ssm), len(args.state_ssm)
    y, after = _advance(args, args.pool if indices is None else State(*pools.take(args.pool, indices, slots)))
    pools.put(args.pool, indices, slots, after)
    return y if indices is None else pools.without_padding(y, indices, slots, None)


def _advance(args: StepArgs, before: State) -> tuple[Tensor, State]:
    narrow = args.v.dtype
    wide = torch.promote_types(narrow, torch.float32)
    a = args._replace(q=args.q.to(narrow), k=args.k.to(narrow), z=None if args.z is None else args.z.to(narrow))
    a = a._replace(state_angle=before.angle, state_ssm=before.ssm, state_k=before.k, state_v=before.v)
    a = StepArgs._make(x.to(wide) if isinstance(x, Tensor) and x.is_floating_point() else x for x in a)
    H, R, _ = a.q_bias.shape

    def by_rank(x: Tensor, mimo: Tensor | None) -> Tensor:  # (B, H, P) -> (B, H, R, P)
        return x[:, :, None].expand(-1, -1, R, -1) if mimo is None else x[:, :, None] * mimo

    theta = (a.state_angle + math.pi * torch.tanh(a.angles) * a.dt[..., None]) % math.tau
    Q, K = (
        rotate(x.transpose(1, 2).repeat_interleave(H // x.shape[2], dim=1) + bias, theta, a.interleaved)
        for x, bias in ((a.q, a.q_bias), (a.k, a.k_bias))
    )
    decay, X = a.adt.exp()[..., None, None], by_rank(a.v, a.mimo_v)
    now, late = ((sigmoid(trap) * a.dt)[..., None, None] for trap in (a.trap, -a.trap))
    S = decay * a.state_ssm
    for values, keys in ((decay * late * by_rank(a.state_v, a.mimo_v), a.state_k.transpose(1, 2)), (now * X, K)):
        for r in range(R):
            S += values[:, :, r, :, None] * keys[:, :, r, None]

    Y = torch.stack([sum_last(S * Q[:, :, r, None]) for r in range(R)], dim=2)
    if a.D is not None:
        Y += a.D[:, None, None] * X
    if a.norm_weight is not None:
        Y = Y / (sum_last(Y * Y) / Y.shape[-1] + a.norm_eps).sqrt()[..., None] * a.norm_weight[:, None]
    if a.z is not None:
        Z = by_rank(a.z, a.mimo_z)
        Y = Y * (Z * sigmoid(Z))
    y = sum_last((Y if a.mimo_o is None else Y * a.mimo_o).mT)
    return y.to(narrow).contiguous(), State(theta, S, K.transpose(1, 2), a.v)


def rotate(x: Tensor, theta: Tensor, interleaved: bool) -> Tensor:
    """x (B, H, R, N), turned by theta (B, H, Na)."""
    first, second = to_pairs(x, interleaved).unflatten(-1, (-1, 2)).unbind(-1)
    theta = pad(theta, (0, first.shape[-1] - theta.shape[-1]))[:, :, None]
    cos, sin = theta.cos(), theta.sin()
    turned = torch.stack((first * cos - second * sin, first * sin + second * cos), dim=-1)
    return from_pairs(turned.flatten(-2), interleaved)
