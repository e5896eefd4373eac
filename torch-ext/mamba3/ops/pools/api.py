"""What a layer may use of the pools, for a state that is one tensor with a row for each slot."""

from torch import Tensor

from ..delayed.pool import DelayedPool
from . import portable
from .moves import checked_indices

__all__ = ["checked_indices", "read_rows", "write_rows"]


def read_rows(pool: Tensor | DelayedPool, indices: Tensor | None) -> Tensor:
    """A copy of each sequence's row, and zeros for padding. Backward may keep it while the pool moves on."""
    if isinstance(pool, DelayedPool):
        return pool.read(indices).ssm
    return pool.clone() if indices is None else portable.take([pool], indices, pool.shape[0])[0]


def write_rows(pool: Tensor | DelayedPool, indices: Tensor | None, rows: Tensor) -> None:
    """No gradient passes."""
    if isinstance(pool, DelayedPool):
        pool.write(rows.detach(), indices)
    else:
        portable.put([pool], indices, pool.shape[0], [rows.detach()])
