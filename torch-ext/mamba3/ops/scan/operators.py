"""The scan's two operators, and the shortest way past them."""

from torch import Tensor

from ..._runtime.op import Gradients, Operator, empty_gradients, is_direct, needs_gradient
from . import backends, cuda
from .args import ScanArgs, empty_state, output_shape
from .checks import check_tensors
from .state import State


def run(args: ScanArgs, backend: str, return_state: bool) -> tuple[Tensor, State | None]:
    """Check the tensors, and scan. Returns y, and the final state if asked for."""
    direct = not return_state and backend != "portable" and is_direct(args.tensors)
    if direct and (y := cuda.attempt(args)) is not None:
        return y, None
    check_tensors(args)
    return run_checked(args, backend, return_state)


def run_checked(args: ScanArgs, backend: str, return_state: bool) -> tuple[Tensor, State | None]:
    y, final, _ = _forward(args, backend, return_state, needs_gradient(args.tensors))
    return y, final


def _fake_forward(args: ScanArgs, backend: str, return_state: bool, save: bool) -> backends.Results:
    saved = cuda.empty_checkpoints(args) if backends.uses_cuda(args, backend) and save else None
    return args.v.new_empty(output_shape(args)), empty_state(args) if return_state else None, saved


def _fake_backward(args: ScanArgs, *others: object) -> Gradients:
    return empty_gradients(**args.floating)


_forward = Operator(
    "scan_forward",
    backends.forward,
    fake=_fake_forward,
    results=("y", "final", "saved"),
    user="mamba3.forward",
    hint="; mamba3.reference.forward has",
)
Operator("scan_backward", backends.backward, fake=_fake_backward, backward_of=_forward)
