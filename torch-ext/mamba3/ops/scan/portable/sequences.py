"""The two kinds of call that the sweeps do not take as they are. Both read their boundaries on the host."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...._runtime.op import Gradients
from ..args import STATE_FIELDS, ScanArgs, empty_state, output_shape, starting_from
from ..state import State
from . import sweeps
from .sweeps import PER_TOKEN, SCALARS


def forward(args: ScanArgs, return_state: bool) -> tuple[Tensor, State | None]:
    """Contiguous y and state. The caller needs no gradient recorded."""
    if args.v.numel() == 0:
        return sweeps.forward(args._replace(seq_idx=None), return_state)
    if args.seq_idx is not None:
        packed = _Packed(args, args.seq_idx)
        y, state = forward(packed.args, return_state)
        return y.view(output_shape(args)), None if state is None else State(*(x[packed.last] for x in state))
    return (_each_alone if args.batch_invariant else sweeps.forward)(args, return_state)


def backward(args: ScanArgs, dy: Tensor, dstate: Sequence[Tensor | None]) -> Gradients:
    """The gradient of each floating tensor of `args`: contiguous, and in its dtype."""
    if args.seq_idx is None or args.v.numel() == 0:
        return sweeps.backward(args._replace(seq_idx=None), dy, dstate)
    packed = _Packed(args, args.seq_idx)
    dends = [None if x is None else packed.spread(x, packed.last) for x in dstate]
    grads = sweeps.backward(packed.args, dy.flatten(0, 1)[None], dends)
    return {name: packed.restore(name, grad) for name, grad in grads.items() if grad is not None}


class _Packed:
    """A call with `seq_idx`, as one row with `cu_seqlens`. `first` and `last` are each batch row's sequences."""

    def __init__(self, args: ScanArgs, seq_idx: Tensor) -> None:
        self.rows = B, S = seq_idx.shape
        opens = torch.cat((seq_idx.new_ones(B, 1, dtype=torch.bool), seq_idx[:, 1:] != seq_idx[:, :-1]), dim=1)
        starts, counts = opens.flatten().nonzero()[:, 0], opens.sum(1)
        self.count, self.last = len(starts), counts.cumsum(0) - 1
        self.first = self.last + 1 - counts
        joined: dict[str, Any] = {
            name: x.transpose(0, 1).flatten(1)[None] if name in SCALARS else x.flatten(0, 1)[None]
            for name, x in _tokens(args).items()
        }
        if (initial := args.initial) is not None:
            args = starting_from(args, [self.spread(x, self.first) for x in initial])
        cu_seqlens = torch.cat((starts, starts.new_full((1,), B * S)))
        self.args = args._replace(**joined, cu_seqlens=cu_seqlens, seq_idx=None)

    def spread(self, field: Tensor, sequences: Tensor) -> Tensor:
        """From a row for each batch row to one for each sequence."""
        return field.new_zeros(self.count, *field.shape[1:]).index_copy_(0, sequences, field)

    def restore(self, name: str, grad: Tensor) -> Tensor:
        if name in SCALARS:
            return grad[0].unflatten(1, self.rows).transpose(0, 1).contiguous()
        if name in PER_TOKEN:
            return grad[0].unflatten(0, self.rows)
        return grad[self.first] if name in STATE_FIELDS else grad


def _each_alone(args: ScanArgs, return_state: bool) -> tuple[Tensor, State | None]:
    """torch chooses kernels, and with them the order of sums, by shape and strides. Equal calls give equal bits."""
    B, S = args.v.shape[:2]
    if args.cu_seqlens is None:
        spans = [(slice(row, row + 1), slice(0, S)) for row in range(B)]
    else:
        offsets = args.cu_seqlens.clamp(0, S).cummax(0).values.tolist()
        spans = [(slice(0, 1), slice(start, stop)) for start, stop in pairwise(offsets)]
    y, initial = args.v.new_zeros(output_shape(args)), args.initial
    final = empty_state(args) if return_state else None
    for i, (row, span) in enumerate(spans):
        own: dict[str, Any] = {
            name: (x[row, :, span] if name in SCALARS else x[row, span]).clone(memory_format=torch.contiguous_format)
            for name, x in _tokens(args).items()
        }
        alone = args._replace(**own, cu_seqlens=None)
        if initial is not None:
            alone = starting_from(alone, [x[i : i + 1].clone() for x in initial])
        y[row, span], state = sweeps.forward(alone, return_state)
        for field, x in zip(final or (), state or (), strict=True):
            field[i] = x[0]
    return y, final


def _tokens(args: ScanArgs) -> dict[str, Tensor]:
    return {name: x for name in PER_TOKEN if (x := getattr(args, name)) is not None}
