"""How a sequence is divided among the ranks of a group, and the collectives on them."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import agreement


class Pieces(NamedTuple):
    """Rank r of the group holds the next lengths[r] tokens of every batch row."""

    group: Any
    rank: int
    lengths: tuple[int, ...]

    @property
    def start(self) -> int:
        return sum(self.lengths[: self.rank])

    @property
    def total(self) -> int:
        return sum(self.lengths)

    @torch._disable_dynamo
    def gather(self, x: Tensor) -> Tensor:
        """Every rank's x, along a new first axis. It is not differentiable."""
        return agreement.gather(x, self.group)

    @torch._disable_dynamo  # traced by torch 2.11, its gradient is wrong
    def add_up(self, x: Tensor) -> Tensor:
        """The sum of every rank's x. Its gradient is the sum of every rank's."""
        return _AddUp.apply(x, self.group)


def agree(group: Any, device: torch.device, describe: agreement.Describe) -> Pieces:
    """Exchange the pieces' lengths, and raise on every rank if any has bad input or the ranks differ.

    `describe` checks this rank's input, and returns its length and what must be equal on all.
    A `group` that is already the result of this function is trusted, so a model's layers share one exchange.
    """
    if isinstance(group, Pieces):
        length, expected = describe()[0], group.lengths[group.rank]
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
