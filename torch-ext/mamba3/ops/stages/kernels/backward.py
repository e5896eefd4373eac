"""The gradients of `chunk_state` and `chunk_scan`, as sequences of launches."""

import torch
from torch import Tensor

from ..args import ChunkScan, Tokens
from ..portable import sums_gradient
from .mixing import mix
from .scalars import pair_gradients, state_forms
from .states import entering_gradient
from .tiles import tiling


def chunk_state_backward(a: Tokens, dstates: Tensor, *grads: Tensor) -> None:
    dB, dx, ddt, ddA_cumsum = grads
    tiles, sums = tiling(a.B, a.x), a.dA_cumsum.float()
    mix(dx, a.B, None, None, dstates, a.dt, a.dA_cumsum, tiles, reverse=True)
    mix(dB, a.x, None, None, dstates.mT, a.dt, a.dA_cumsum, tiles, reverse=True)
    dsteps, _ = state_forms(a.x, dstates, a.B, a.dt.shape[3], tiles)
    dsteps *= (sums[..., -1:] - sums).clamp_(max=0).exp_()
    ddt.copy_(dsteps)
    ddA_cumsum.copy_(sums_gradient(dsteps * a.dt))


def chunk_scan_backward(a: ChunkScan, dy: Tensor, *grads: Tensor) -> None:
    dB, dC, dx, ddt, ddA_cumsum, dentering, dD, dz = grads
    tiles = tiling(a.B, a.C, a.x)
    if a.z is not None:  # y is computed again rather than kept; the gated dy could leave float16's range
        gated = a.x.new_empty(a.x.shape, dtype=torch.bfloat16 if tiles.precision == "bfloat16" else torch.float32)
        mix(gated, a.C, a.B, a.x, a.prev_states, a.dt, a.dA_cumsum, tiles, D=a.D, z=a.z, dy=dy, dz=dz)
        dy = gated
    mix(dx, a.B, a.C, dy, None, a.dt, a.dA_cumsum, tiles, reverse=True, D=a.D)
    mix(dB, a.x, dy, a.C, None, a.dt, a.dA_cumsum, tiles, reverse=True)
    mix(dC, dy, a.x, a.B, a.prev_states.mT, a.dt, a.dA_cumsum, tiles)
    entering_gradient(a.C, dy, a.dA_cumsum, dentering, tiles)

    forms, dskip = state_forms(dy, a.prev_states, a.C, a.dt.shape[3], tiles, None if a.D is None else a.x)
    within = pair_gradients(a, dy, ddt, tiles)
    ddA_cumsum.copy_(within.addcmul_(forms, a.dA_cumsum.float().exp()))
    if dskip is not None:
        dD.copy_(dskip if dD.dim() == 2 else dskip.sum(1))
