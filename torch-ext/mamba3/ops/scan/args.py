"""The checked record in which the scan's arguments travel."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .state import State

if TYPE_CHECKING:  # what reads these serves Mamba-3 only
    Mamba3Only = Tensor
else:
    Mamba3Only = Tensor | None

NO_STATE = (None, None, None, None)


class ScanArgs(NamedTuple):
    """One call of the scan. Tensors are as the user gave them, in any strides and floating dtypes.

    A state has n rows: B of them, or as many as `cu_seqlens` packs. Its fields are all given or all None. With
    `seq_idx` a batch row's first sequence starts from that row's state, and its last one leaves it.

    A Mamba-2 call has R = 1, None for the biases, `angles` and `trap`, a state of `ssm` alone, and a `D` of (H, P).
    """

    q: Tensor  # (B, S, R, G, N)
    k: Tensor  # (B, S, R, G, N)
    v: Tensor  # (B, S, H, P)
    q_bias: Mamba3Only  # (H, R, N)
    k_bias: Mamba3Only  # (H, R, N)
    mimo_v: Tensor | None  # (H, R, P)
    mimo_o: Tensor | None  # (H, R, P)
    angles: Mamba3Only  # (B, S, H, Na)
    adt: Tensor  # (B, H, S)
    dt: Tensor  # (B, H, S)
    trap: Mamba3Only  # (B, H, S)
    z: Tensor | None  # (B, S, H, P)
    mimo_z: Tensor | None  # (H, R, P)
    D: Tensor | None  # (H,)
    norm_weight: Tensor | None  # (H, P)
    state_angle: Tensor | None  # (n, H, Na)
    state_ssm: Tensor | None  # (n, H, P, N)
    state_k: Tensor | None  # (n, R, H, N)
    state_v: Tensor | None  # (n, H, P)
    cu_seqlens: Tensor | None  # (n + 1,), int32 or int64, on v's device
    seq_idx: Tensor | None  # (B, S), likewise; a sequence starts wherever it changes. Not with cu_seqlens
    interleaved: bool  # a rotary pair is (2i, 2i + 1), not (i, i + N/2)
    norm_eps: float
    by_rank: bool  # y is each rank's Y, (B, S, R, H, P). Not with z, mimo_o or norm_weight
    batch_invariant: bool
    chunk_size: int  # a hint; 0 is none

    @property
    def is_mamba2(self) -> bool:
        return self.q_bias is None

    @property
    def initial(self) -> State | None:
        return None if self.state_ssm is None else State._make(self[_STATE.start : _STATE.stop])

    @property
    def operands(self) -> tuple[Any, ...]:
        """The tensors before the state."""
        return self[: _STATE.start]

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[:_TENSORS]

    @property
    def floating(self) -> dict[str, Any]:
        """The tensors that have a gradient, by name: the operands and the state."""
        return dict(zip(self._fields[: _STATE.stop], self, strict=False))


_STATE = slice(ScanArgs._fields.index("state_angle"), ScanArgs._fields.index("cu_seqlens"))
_TENSORS = ScanArgs._fields.index("interleaved")
STATE_FIELDS = ScanArgs._fields[_STATE]


def starting_from(args: ScanArgs, state: Sequence[Tensor | None]) -> ScanArgs:
    return ScanArgs._make((*args.operands, *state, *args[_STATE.stop :]))


def output_shape(args: ScanArgs) -> tuple[int, ...]:
    B, S, H, P = args.v.shape
    return (B, S, args.q.shape[2], H, P) if args.by_rank else (B, S, H, P)


def state_layout(args: ScanArgs) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each field of the state that this call returns."""
    B, _, R, _, N = args.q.shape
    _, _, H, P = args.v.shape
    n = B if args.cu_seqlens is None else args.cu_seqlens.shape[0] - 1
    narrow = args.v.dtype
    wide = torch.float64 if narrow == torch.float64 else torch.float32
    if args.is_mamba2:
        return [((0,), wide), ((n, H, P, N), wide), ((0,), narrow), ((0,), narrow)]
    return [((n, H, args.angles.shape[3]), wide), ((n, H, P, N), wide), ((n, R, H, N), narrow), ((n, H, P), narrow)]


def empty_state(args: ScanArgs) -> State:
    return State(*[args.v.new_empty(shape, dtype=dtype) for shape, dtype in state_layout(args)])
