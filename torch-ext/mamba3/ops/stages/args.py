"""The checked records in which the stages' arguments travel. Their shapes are in `api`."""

from typing import NamedTuple

import torch
from torch import Tensor


class Cumsum(NamedTuple):
    dt: Tensor
    A: Tensor
    dt_bias: Tensor | None
    chunk_size: int
    softplus: bool
    dt_min: float
    dt_max: float


class Tokens(NamedTuple):
    """What makes the states."""

    B: Tensor
    x: Tensor
    dt: Tensor
    dA_cumsum: Tensor


class Passing(NamedTuple):
    states: Tensor
    dA_chunk_cumsum: Tensor
    initial_states: Tensor | None
    seq_idx: Tensor | None
    chunk_size: int  # 0 without seq_idx
    dtype: torch.dtype  # of the entering states


class ChunkScan(NamedTuple):
    B: Tensor
    C: Tensor
    x: Tensor
    dt: Tensor
    dA_cumsum: Tensor
    prev_states: Tensor
    D: Tensor | None
    z: Tensor | None
