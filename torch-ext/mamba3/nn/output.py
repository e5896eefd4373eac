"""What a call of the language model returns."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._runtime import torch_compat
from .._runtime.precision import autocast_dtype
from .._runtime.warnings import warn
from ..distributed.pieces import Pieces
from .fsdp import is_shard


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
            warn("these logits come from the head's updated weights; read .logits before the optimizer's step")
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
        """(B, S, padded vocabulary), or (n, 1, padded vocabulary) for the last positions alone."""
        if self._projection is not None:
            self._values, self._projection = self._projection(self._values), None
        return self._values

    def __repr__(self) -> str:
        return f"Output(loss={self.loss!r}, logits={self._values if self._projection is None else '<on demand>'})"


def deferred(loss: Tensor, hidden: Tensor, head: nn.Module) -> Output:
    """An output whose logits are `head` of `hidden` (B, S, d), computed if they are read."""
    projection = Projection(head, hidden.dtype, autocast_dtype(hidden), torch.is_grad_enabled(), _versions(head))
    return Output(loss, hidden, projection)


def _versions(head: nn.Module) -> tuple[int, ...] | None:
    """How often each parameter was written in place. A trace cannot ask."""
    if torch.compiler.is_compiling():
        return None
    return tuple(p._version for p in head.parameters() if not p.is_inference())


def last_positions(hidden: Tensor, cu_seqlens: Tensor | None, pieces: Pieces | None) -> Tensor:
    """Each sequence's last position of `hidden` (B, S, d), as (n, 1, d) on every rank. An empty sequence gets zeros."""
    B, S, d = hidden.shape
    if pieces is not None:
        offsets = torch.tensor([0, pieces.total], device=hidden.device) if cu_seqlens is None else cu_seqlens.long()
        last = offsets[1:] - 1 - pieces.start
        last = torch.where((offsets[1:] > offsets[:-1]) & (last >= 0) & (last < S), last, S)  # S is the padding
        return pieces.add_up(pad(hidden, (0, 0, 0, 1))[:, last].flatten(0, 1)[:, None])
    if S == 0:
        return hidden.new_zeros(B if cu_seqlens is None else len(cu_seqlens) - 1, 1, d)
    if cu_seqlens is None:
        return hidden[:, -1:]
    rows = hidden[0].index_select(0, (cu_seqlens[1:] - 1).clamp(0, S - 1))
    return torch.where((cu_seqlens[1:] > cu_seqlens[:-1])[:, None], rows, 0)[:, None]


# Wrappers of a model (sharding, CUDA graphs, export) find the tensors of its result through pytree.
if reason := torch_compat.missing("register_pytree_node"):
    warn(reason)
else:
    torch_compat.register_pytree_node(
        Output,
        lambda output: ([output.loss, output._values], output._projection),
        lambda tensors, projection: Output(*[*tensors, projection]),
    )
