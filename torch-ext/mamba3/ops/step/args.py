"""The checked record in which a step's arguments travel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._runtime.checks import INTEGERS, Shapes, check_number, optional
from ..pools.checks import check_writable
from ..scan import checks
from ..scan.state import State

_SPECS = {**checks.operand_specs(S=""), **checks.state_specs("state"), "state_indices": optional("B", INTEGERS)}
_IN_POOL = Shapes(_SPECS, beside="v")
_IN_ROWS = Shapes(_SPECS, beside="v", where={"n": lambda sizes: sizes["B"]})
_TOKEN = Shapes(checks.operand_specs(S=""), beside="v")


class StepArgs(NamedTuple):
    """One call of `step`. The tensors are those of ScanArgs without their S axis; the pool has n slots."""

    q: Tensor  # (B, R, G, N)
    k: Tensor
    v: Tensor  # (B, H, P)
    q_bias: Tensor
    k_bias: Tensor
    mimo_v: Tensor | None
    mimo_o: Tensor | None
    angles: Tensor  # (B, H, Na)
    adt: Tensor  # (B, H)
    dt: Tensor
    trap: Tensor
    z: Tensor | None
    mimo_z: Tensor | None
    D: Tensor | None
    norm_weight: Tensor | None
    state_angle: Tensor
    state_ssm: Tensor
    state_k: Tensor
    state_v: Tensor
    state_indices: Tensor | None  # (B,), int32 or int64
    null_index: int
    interleaved: bool
    norm_eps: float

    @property
    def pool(self) -> State:
        return State(self.state_angle, self.state_ssm, self.state_k, self.state_v)


def checked(
    tensors: tuple[Any, ...],
    state: Sequence[Tensor],
    state_indices: Tensor | None,
    rotary: str,
    norm_eps: float,
    null_index: int = -1,
) -> StepArgs:
    """Make the record of a call, or raise ValueError or TypeError. `tensors` are StepArgs' fields up to the state."""
    interleaved, eps = checks.is_interleaved(rotary), check_number("norm_eps", norm_eps, 0)
    tensors = (*tensors, *checks.state_fields("state", state), state_indices)
    args = StepArgs._make((*tensors, null_index, interleaved, eps))
    checks.check_sizes((_IN_ROWS if state_indices is None else _IN_POOL).check(*tensors), args.z, args.mimo_z)
    check_writable("state", state)
    return args


def with_token_axis(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """StepArgs' checked fields up to the state, as those of a scan with S = 1."""
    _TOKEN.check(*tensors)
    axes = dict.fromkeys(("q", "k", "v", "angles", "z"), 1) | dict.fromkeys(("adt", "dt", "trap"), 2)
    named = zip(StepArgs._fields, tensors, strict=False)
    return tuple(x.unsqueeze(axes[name]) if name in axes and x is not None else x for name, x in named)
