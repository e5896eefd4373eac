"""vLLM's parallel layers, for checkpoints whose projections hold several results side by side."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.model_executor.utils import set_weight_attrs

from ..nn.conv import CausalConv1d


class Segment(NamedTuple):
    """Adjacent features of a projection: `units` heads or groups, each `width` wide.

    The ranks divide the units among them. Where there are more ranks than units, neighbours get copies of one.
    """

    units: int
    width: int = 1


def share(units: int, ranks: int) -> int:
    """How many of the units each rank has."""
    return max(units // ranks, 1)


def by_rank(segments: Sequence[Segment], ranks: int) -> Tensor:
    """The indices of rank 0's features, then of rank 1's, and so on. vLLM's loaders cut this order evenly."""
    features = torch.arange(sum(units * width for units, width in segments), device="cpu")
    pieces = features.split([units * width for units, width in segments])
    return torch.cat(
        [
            piece.narrow(0, rank * units // ranks * width, share(units, ranks) * width)
            for rank in range(ranks)
            for piece, (units, width) in zip(pieces, segments, strict=True)
        ]
    )


def divide_rows(module: nn.Module) -> None:
    """Each of the module's own parameters loads this rank's share of the first axis."""
    for parameter in module.parameters(recurse=False):
        set_weight_attrs(parameter, {"weight_loader": sharded_weight_loader(0)})


class InProjection(ColumnParallelLinear):
    """From `d_model` features to this rank's share of each of the `segments`."""

    def __init__(self, d_model: int, segments: Sequence[Segment], bias: bool, prefix: str) -> None:
        order = by_rank(segments, get_tensor_model_parallel_world_size())
        super().__init__(d_model, len(order), bias, prefix=prefix, return_bias=False)
        self.order = order

    def arrange(self, x: Tensor) -> Tensor:
        """The checkpoint's weight or bias, for vLLM's loader."""
        return x[self.order]


class OutProjection(RowParallelLinear):
    """From this rank's share of each of the `segments` to `d_model` features, summed over the ranks."""

    def __init__(self, segments: Sequence[Segment], d_model: int, bias: bool, prefix: str) -> None:
        order = by_rank(segments, get_tensor_model_parallel_world_size())
        super().__init__(len(order), d_model, bias, prefix=prefix, return_bias=False)
        self.order = order

    def arrange(self, x: Tensor) -> Tensor:
        """The checkpoint's weight or bias, for vLLM's loader."""
        return x[:, self.order] if x.dim() == 2 else x


class ShardedConv1d(CausalConv1d):
    """The convolution of this rank's share of each of the `segments`."""

    def __init__(self, segments: Sequence[Segment], width: int, bias: bool, activation: str | None) -> None:
        ranks = get_tensor_model_parallel_world_size()
        order = by_rank(segments, ranks)
        super().__init__(len(order) // ranks, width, bias, activation, None, None, None)
        divide_rows(self)
        self.order = order

    def arrange(self, x: Tensor) -> Tensor:
        """The checkpoint's weight or bias, for vLLM's loader."""
        return x[self.order]
