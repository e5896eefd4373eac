"""The checked record in which the scan's arguments travel."""

from typing import NamedTuple

import torch
from torch import Tensor

# The first DIFFERENTIABLE fields of ScanArgs are the floating tensors. Lists of gradients follow their order.
DIFFERENTIABLE = 19


class ScanArgs(NamedTuple):
    """One call of the scan. Tensors are as the user gave them, in any strides and floating dtypes.

    There are n sequences: B of them, or as many as `cu_seqlens` packs. The state's fields are all given or all None.
    """

    q: Tensor  # (B, S, R, G, N)
    k: Tensor  # (B, S, R, G, N)
    v: Tensor  # (B, S, H, P)
    q_bias: Tensor  # (H, R, N)
    k_bias: Tensor  # (H, R, N)
    mimo_v: Tensor | None  # (H, R, P)
    mimo_o: Tensor | None  # (H, R, P)
    angles: Tensor  # (B, S, H, Na)
    adt: Tensor  # (B, H, S)
    dt: Tensor  # (B, H, S)
    trap: Tensor  # (B, H, S)
    z: Tensor | None  # (B, S, H, P)
    mimo_z: Tensor | None  # (H, R, P)
    D: Tensor | None  # (H,)
    norm_weight: Tensor | None  # (H, P)
    state_angle: Tensor | None  # (n, H, Na)
    state_ssm: Tensor | None  # (n, H, P, N)
    state_k: Tensor | None  # (n, R, H, N)
    state_v: Tensor | None  # (n, H, P)
    cu_seqlens: Tensor | None  # (n + 1,), int32 or int64, on v's device
    interleaved: bool  # a rotary pair is (2i, 2i + 1), not (i, i + N/2)
    norm_eps: float
    chunk_size: int  # a hint; 0 is none


def state_layout(args: ScanArgs) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each field of the state that this call returns."""
    B, _, R, _, N = args.q.shape
    _, _, H, P = args.v.shape
    n = B if args.cu_seqlens is None else args.cu_seqlens.shape[0] - 1
    narrow = args.v.dtype
    wide = torch.float64 if narrow == torch.float64 else torch.float32
    return [((n, H, args.angles.shape[3]), wide), ((n, H, P, N), wide), ((n, R, H, N), narrow), ((n, H, P), narrow)]
