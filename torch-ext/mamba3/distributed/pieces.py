"""How a sequence is divided among the ranks of a group, and the collectives on them."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._runtime import agreement
from .._runtime.torch_compat import disable_dynamo
from ..ops.scan.checks import check_offsets


class Pieces(NamedTuple):
    """Rank r of the group holds the next lengths[r] tokens of every batch row."""

    group: Any
    rank: int
    lengths: tuple[int, ...]
    end: int | None = None  # the last offset of cu_seqlens, once it has been read and checked

    @property
    def start(self) -> int:
        return sum(self.lengths[: self.rank])

    @property
    def total(self) -> int:
        return sum(self.lengths)

    @property
    def link(self) -> int | None:
        """This rank's place among those that have tokens."""
        return sum(map(bool, self.lengths[: self.rank])) if self.lengths[self.rank] else None

    @property
    def link_count(self) -> int:
        return sum(map(bool, self.lengths))

    def packed(self, cu_seqlens: Tensor) -> "Pieces":
        """With `end`. The first time, it reads the offsets on the host."""
        if self.end is not None:
            return self
        offsets = cu_seqlens.cpu()
        check_offsets(offsets, self.total)
        return self._replace(end=int(offsets[-1]))

    def without_tail(self) -> "Pieces":
        """The pieces of the tokens before `end`. The others are padding."""
        if self.end is None:
            return self
        edges = [min(edge, self.end) for edge in accumulate(self.lengths, initial=0)]
        return self._replace(lengths=tuple(stop - start for start, stop in pairwise(edges)))

    @disable_dynamo
    def gather(self, x: Tensor) -> Tensor:
        """Every rank's x, along a new first axis. It is not differentiable."""
        return agreement.gather(x, self.group)

    @disable_dynamo  # traced by torch 2.11, its gradient is wrong
    def add_up(self, x: Tensor) -> Tensor:
        """The sum of every rank's x. Its gradient is the sum of every rank's."""
        return _AddUp.apply(x, self.group)


def agree(group: Any, device: torch.device, describe: agreement.Describe) -> Pieces:
    """Exchange the pieces' lengths, and raise on every rank if any has bad input or the ranks differ.

    `describe` checks this rank's input, and returns its length and what must be equal on all.
    A `group` that is already the result of this function is trusted, so a model's layers share one exchange.
    """
    if isinstance(group, Pieces):
        (length, _), expected = describe(), group.lengths[group.rank]
        if length != expected:
            raise ValueError(f"this rank's piece must keep its {expected} tokens through the model, got {length}")
        return group
    group = agreement.process_group(group)
    return Pieces(group, dist.get_rank(group), agreement.exchange(group, device, describe))


class _AddUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor, None]:
        return _AddUp.apply(grad, ctx.group), None
