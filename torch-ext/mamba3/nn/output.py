"""What a call of the language model returns."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from .._runtime.notices import warn
from .._runtime.precision import autocast_dtype
from .sharding import is_shard


@dataclass(frozen=True)
class Projection:
    """A call of the head that is put off, with the modes in which it would have run."""

    head: nn.Module
    input_dtype: torch.dtype
    dtype: torch.dtype | None  # autocast's
    grad: bool
    versions: tuple[int, ...] | None

    def __call__(self, hidden: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() and any(map(is_shard, self.head.parameters())):
            raise RuntimeError(  # gathering it here would hang if only some ranks read the logits
                "the head's weight is sharded again, so .logits cannot be computed: read it before backward, with "
                "reshard_after_forward=False on the root, or call the model without labels"
            )
        if self.versions is not None and _versions(self.head) not in (None, self.versions):
            message = "these logits come from the head's updated weights; read .logits before the optimizer's step"
            warn(message)
        if hidden.is_meta:  # which autocast does not know
            return self.head(hidden)
        autocast = torch.autocast(hidden.device.type, self.dtype, enabled=self.dtype is not None)
        with autocast, torch.set_grad_enabled(self.grad):
            if hidden.dtype == self.input_dtype:
                return self.head(hidden)
            return self.head(hidden.to(self.input_dtype)).to(hidden.dtype)  # a wrapper has cast the model's results


@dataclass(eq=False)  # DistributedDataParallel and FSDP look for tensors in a dataclass, and in no other object
class Output:
    """`loss` is None without labels. With them, `logits` is computed when it is first read."""

    loss: Tensor | None
    _values: Tensor  # the logits, or while there is a projection its input
    _projection: Projection | None = None

    @property
    def logits(self) -> Tensor:
        if self._projection is not None:
            self._values, self._projection = self._projection(self._values), None
        return self._values

    def __repr__(self) -> str:
        return f"Output(loss={self.loss!r}, logits={self._values if self._projection is None else '<on demand>'})"


def deferred(loss: Tensor, hidden: Tensor, head: nn.Module) -> Output:
    projection = Projection(head, hidden.dtype, autocast_dtype(hidden), torch.is_grad_enabled(), _versions(head))
    return Output(loss, hidden, projection)


def _versions(head: nn.Module) -> tuple[int, ...] | None:
    """How often each parameter was written in place. A trace cannot ask."""
    if torch.compiler.is_compiling():
        return None
    return tuple(p._version for p in head.parameters() if not p.is_inference())


def _unflatten(tensors: Any, projection: Projection | None) -> Output:
    return Output(tensors[0], tensors[1], projection)


# Wrappers of a model (sharding, CUDA graphs, export) find the tensors of its result through pytree.
_pytree.register_pytree_node(
    Output,
    lambda output: ([output.loss, output._values], output._projection),
    _unflatten,
)
