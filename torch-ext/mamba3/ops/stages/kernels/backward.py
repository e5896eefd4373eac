"""The gradients of `chunk_state` and `chunk_scan`, as sequences of launches."""

import torch
from torch import Tensor

from ..args import ChunkScan, Tokens
from ..portable import sums_gradient
from .mixing import chunk_scan, value_gradient, written_value_gradient
from .pairs import pair_gradients
from .reads import read_gradients
from .scores import find_scores, sum_key_gradient
from .states import entering_gradient
from .tiles import tiling


def chunk_state_backward(a: Tokens, dstates: Tensor, *grads: Tensor) -> None:
    dB, dx, ddt, ddA_cumsum = grads
    tiles = tiling(a.B, a.x)
    written_value_gradient(a, dstates, dx, tiles)
    parts, forms = read_gradients(a.x, dstates, a.B, a.dt, a.dA_cumsum, tiles)
    sum_key_gradient(dB, parts, None, None, a.dt, tiles, reverse=True)
    dsteps = forms.sum(0) if len(forms) > 1 else forms[0]
    ddt.copy_(dsteps)
    ddA_cumsum.copy_(sums_gradient(dsteps * a.dt))


def chunk_scan_backward(a: ChunkScan, dy: Tensor, *grads: Tensor) -> None:
    dB, dC, dx, ddt, ddA_cumsum, dentering, dD, dz = grads
    tiles = tiling(a.B, a.C, a.x)
    if a.z is not None:  # y is computed again rather than kept; the gated dy could leave float16's range
        gated = a.x.new_empty(a.x.shape, dtype=torch.bfloat16 if tiles.precision == "bfloat16" else torch.float32)
        chunk_scan(a, gated, dy, dz)
        dy = gated
    scores = find_scores(a.B, a.C, a.dt, tiles, reverse=True)
    value_gradient(a, scores, dy, dx, dD, tiles)
    entering_gradient(a.C, dy, a.dA_cumsum, dentering, tiles)
    parts, forms = read_gradients(dy, a.prev_states, a.C, None, a.dA_cumsum, tiles)
    dscores = pair_gradients(a, scores, dy, forms, ddt, ddA_cumsum, tiles)
    sum_key_gradient(dB, None, dscores, a.C, a.dt, tiles, reverse=True)
    sum_key_gradient(dC, parts, dscores, a.B, a.dt, tiles, reverse=False)
