"""What a call of the language model returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._runtime import torch_compat
from .._runtime.precision import autocast_dtype
from .._runtime.warnings import warn
from ..distributed.pieces import Pieces
from .fsdp import is_shard, is_unit
from .loss import next_token_loss
from .offloading import execution_device, is_hooked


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


class _Indexed:
    """Reads `loss` and `logits` as transformers' outputs do: by name or position, leaving out a loss of None."""

    loss: Any
    logits: Any

    def keys(self) -> Any:
        return ["logits"] if self.loss is None else ["loss", "logits"]

    def values(self) -> Any:
        return [self[name] for name in self]

    def items(self) -> Any:
        return [(name, self[name]) for name in self]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def to_tuple(self) -> tuple[Tensor, ...]:
        return self[:]

    def __getitem__(self, key: str | int | slice) -> Any:
        if not isinstance(key, str):
            names = self.keys()[key]
            return tuple(self[name] for name in names) if isinstance(key, slice) else self[names]
        if key not in self:
            raise KeyError(key)
        return getattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())


@dataclass(eq=False)  # DistributedDataParallel and FSDP look for tensors in a dataclass, and in no other object
class Output(_Indexed):
    """`loss` is None without labels. With them, `logits` is computed when it is first read.

    It is no Mapping, since accelerate would then read the logits at every step, to cast or move them.
    """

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


class ReplicaOutput(_Indexed, dict[str, Tensor]):
    """That of a replica in DataParallel, which gathers a dictionary and makes another of its type from the pairs."""

    loss = property(lambda self: dict.get(self, "loss"))
    logits = property(lambda self: dict.get(self, "logits"))


def score(
    head: nn.Module,
    hidden: Tensor,
    show: Callable[[Tensor], Tensor],
    labels: Tensor | None,
    cu_seqlens: Tensor | None,
    pieces: Pieces | None = None,
    weight: Tensor | None = None,
) -> Output:
    """The loss of `hidden` (B, S, d), and the logits of the positions that `show` picks from (B, S, ...).

    `weight`, from `tied_lookup`, stands in for the head's weight in the loss.
    """
    if labels is None:
        return Output(None, head(show(hidden)))
    if is_hooked(head):  # the model may be on several devices
        device = execution_device(head)
        hidden, labels = hidden.to(device), labels.to(device)
        cu_seqlens = None if cu_seqlens is None else cu_seqlens.to(device)
    if is_unit(head):  # its calls are collectives, so their number cannot follow a rank's length or its mask
        logits = head(hidden)
        return Output(next_token_loss(logits, None, labels, cu_seqlens, pieces), show(logits))
    loss = next_token_loss(hidden, head, labels, cu_seqlens, pieces, weight)
    if torch_compat.is_exporting():  # a saved program cannot hold the head
        return Output(loss, head(show(hidden)))
    projection = Projection(head, hidden.dtype, autocast_dtype(hidden), torch.is_grad_enabled(), _versions(head))
    return Output(loss, show(hidden), projection)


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
    cu_seqlens = cu_seqlens.to(hidden.device)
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
        serialized_type_name="mamba3.Output",
    )
