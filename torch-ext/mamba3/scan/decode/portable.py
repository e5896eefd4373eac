"""A step in PyTorch: the portable scan over one token, on the pool's chosen slots."""

import torch
from torch import Tensor

from .. import portable
from ..args import ScanArgs
from .args import StepArgs


def step(args: StepArgs) -> Tensor:
    """It never reads `state_indices` on the host, so a CUDA graph can capture it."""
    indices, slots = args.state_indices, args.state_ssm.shape[0]
    if slots == 0:
        return args.v.new_zeros(args.v.shape)
    if indices is None:
        y, after = _scan(args, args.pool)
        for field, new in zip(args.pool, after, strict=True):
            field.copy_(new)
        return y

    live = (indices >= 0) & (indices < slots)
    # Padding repeats the first live row, or with none rewrites slot 0 as it is: equal values, in whichever order.
    source = torch.where(live, torch.arange(len(live), device=live.device), live.int().argmax())
    chosen = torch.where(live, indices, 0).long()[source]
    before = tuple(field[chosen] for field in args.pool)
    y, after = _scan(args, before)
    for field, old, new in zip(args.pool, before, after, strict=True):
        field.index_copy_(0, chosen, torch.where(live.any(), new[source].to(field.dtype), old))
    return torch.where(live[:, None, None], y, 0)


def _scan(a: StepArgs, state: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
    q, k, v, angles = (x[:, None] for x in (a.q, a.k, a.v, a.angles))
    adt, dt, trap = (x[..., None] for x in (a.adt, a.dt, a.trap))
    z = None if a.z is None else a.z[:, None]
    tensors = (q, k, v, a.q_bias, a.k_bias, a.mimo_v, a.mimo_o, angles, adt, dt, trap, z, a.mimo_z, a.D, a.norm_weight)
    y, after = portable.forward(ScanArgs._make((*tensors, *state, None, a.interleaved, a.norm_eps, 1)), True)
    assert after is not None
    return y.view(a.v.shape), after
