"""The checked record in which a step's arguments travel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..pools.checks import check_indices, check_writable
from ..scan import checks
from ..scan.state import State

_NAMES = tuple(name.replace("initial_state", "state") for name in checks.NAMES)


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
    backlog: Tensor | None  # see `cuda.empty_backlog`
    interleaved: bool
    norm_eps: float

    @property
    def pool(self) -> State:
        return State(self.state_angle, self.state_ssm, self.state_k, self.state_v)


def checked(
    tensors: tuple[Any, ...], state: Sequence[Tensor], state_indices: Tensor | None, rotary: str, norm_eps: float
) -> StepArgs:
    """Make the record of a call, or raise ValueError or TypeError. `tensors` are StepArgs' fields up to the state."""
    checks.check_options(rotary, norm_eps)
    fields = checks.state_fields("state", state)
    args = StepArgs(*tensors, *fields, state_indices, None, rotary == "interleaved", float(norm_eps))  # type: ignore[call-arg]
    for name, x, rank in (("q", args.q, 4), ("v", args.v, 3), ("angles", args.angles, 3), ("state.ssm", fields[1], 4)):
        checks.check_rank(name, x, rank, tokens=False)
    (B, R, G, N), (_, H, P), Na, device = args.q.shape, args.v.shape, args.angles.shape[2], args.v.device
    n = B if state_indices is None else args.state_ssm.shape[0]

    qk, vz, bias, mimo, scalar = (B, R, G, N), (B, H, P), (H, R, N), (H, R, P), (B, H)
    shapes: tuple[tuple[int, ...], ...]
    shapes = qk, qk, vz, bias, bias, mimo, mimo, (B, H, Na), scalar, scalar, scalar, vz, mimo, (H,), (H, P)
    shapes += (n, H, Na), (n, H, P, N), (n, R, H, N), (n, H, P)
    checks.check_each(args, shapes, _NAMES, device, tokens=False)
    checks.check_sizes(qk, vz, Na, args.z, args.mimo_z)

    check_writable("state", fields)
    if state_indices is not None:
        check_indices(state_indices, "B", B, device)
    return args
