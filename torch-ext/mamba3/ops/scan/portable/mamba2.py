"""The portable backend's entry, where a Mamba-2 call becomes the Mamba-3 call that it is a case of."""

import math
from collections.abc import Sequence

from torch import Tensor

from ...._runtime.op import Gradients
from ..args import ScanArgs, starting_from, state_layout
from ..state import State
from . import sequences


def forward(args: ScanArgs, return_state: bool) -> tuple[Tensor, State | None]:
    """Contiguous y and state. The caller needs no gradient recorded."""
    if not args.is_mamba2:
        return sequences.forward(args, return_state)
    y, state = sequences.forward(_as_mamba3(args), return_state)
    if state is None:
        return y, None
    return y, State(state.angle.new_empty(0), state.ssm, y.new_empty(0), y.new_empty(0))


def backward(args: ScanArgs, dy: Tensor, dstate: Sequence[Tensor | None]) -> Gradients:
    """The gradient of each floating tensor of `args`: contiguous, and in its dtype."""
    grads = sequences.backward(_as_mamba3(args) if args.is_mamba2 else args, dy, dstate)
    return {name: grad for name, grad in grads.items() if getattr(args, name) is not None}


def _as_mamba3(args: ScanArgs) -> ScanArgs:
    (B, S, H, _), N, zero = args.v.shape, args.q.shape[4], args.dt.new_zeros(())
    bias, trap = zero.expand(H, 1, N), zero.new_full((), math.inf).expand(B, H, S)
    args = args._replace(q_bias=bias, k_bias=bias, angles=zero.new_empty(B, S, H, 0), trap=trap)
    if args.state_ssm is None:
        return args
    angle, _, k, v = (zero.expand(shape) for shape, _ in state_layout(args))
    return starting_from(args, (angle, args.state_ssm, k, v))
