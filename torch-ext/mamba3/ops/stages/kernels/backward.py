"""The gradients of `chunk_state` and `chunk_scan`, as sequences of launches."""

import torch
from torch import Tensor

from ..portable import sums_gradient
from .mixing import mix
from .scalars import pair_gradients, state_forms
from .states import entering_gradient
from .tiles import tiling


def chunk_state_backward(B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor, dstates: Tensor, *grads: Tensor) -> None:
    dB, dx, ddt, ddA_cumsum = grads
    tiles, sums = tiling(B, x), dA_cumsum.float()
    mix(dx, B, None, None, dstates, dt, dA_cumsum, tiles, reverse=True)
    mix(dB, x, None, None, dstates.mT, dt, dA_cumsum, tiles, reverse=True)
    dsteps, _ = state_forms(x, dstates, B, dt.shape[3], tiles)
    dsteps *= (sums[..., -1:] - sums).clamp_(max=0).exp_()
    ddt.copy_(dsteps)
    ddA_cumsum.copy_(sums_gradient(dsteps * dt))


def chunk_scan_backward(
    B: Tensor,
    C: Tensor,
    x: Tensor,
    dt: Tensor,
    dA_cumsum: Tensor,
    entering: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dy: Tensor,
    *grads: Tensor,
) -> None:
    dB, dC, dx, ddt, ddA_cumsum, dentering, dD, dz = grads
    tiles = tiling(B, C, x)
    if z is not None:  # y is computed again rather than kept; the gated dy could leave float16's range
        gated = x.new_empty(x.shape, dtype=torch.bfloat16 if tiles.precision == "bfloat16" else torch.float32)
        mix(gated, C, B, x, entering, dt, dA_cumsum, tiles, D=D, z=z, dy=dy, dz=dz)
        dy = gated
    mix(dx, B, C, dy, None, dt, dA_cumsum, tiles, reverse=True, D=D)
    mix(dB, x, dy, C, None, dt, dA_cumsum, tiles, reverse=True)
    mix(dC, dy, x, B, entering.mT, dt, dA_cumsum, tiles)
    entering_gradient(C, dy, dA_cumsum, dentering, tiles)

    forms, dskip = state_forms(dy, entering, C, dt.shape[3], tiles, None if D is None else x)
    within = pair_gradients(B, C, x, dy, dt, dA_cumsum, ddt, tiles)
    ddA_cumsum.copy_(within.addcmul_(forms, dA_cumsum.float().exp()))
    if dskip is not None:
        dD.copy_(dskip if dD.dim() == 2 else dskip.sum(1))
