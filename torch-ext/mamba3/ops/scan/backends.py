"""The choice of backend, and all else that must stay out of a traced graph: warnings and checks of values."""

from torch import Tensor

from ..._runtime.backends import use_cuda
from ..._runtime.op import Gradients
from . import cuda, portable
from .args import NO_STATE, ScanArgs
from .checks import check_offsets
from .state import State

Results = tuple[Tensor, State | None, Tensor | None]


def uses_cuda(args: ScanArgs, backend: str, warn: bool = False) -> bool:
    """Whether the compiled kernels take this call. It reads metadata only, so it works on fake tensors."""
    return use_cuda(backend, args.v, cuda.refusal, args, warn=warn)


def forward(args: ScanArgs, backend: str, return_state: bool, save: bool) -> Results:
    """y, the state if asked for, and with `save` whatever the backend keeps for backward."""
    if args.cu_seqlens is not None and args.cu_seqlens.is_cpu:
        check_offsets(args.cu_seqlens, args.v.shape[1])
    if uses_cuda(args, backend, warn=True):
        return cuda.forward(args, return_state, save)
    return *portable.forward(args, return_state), None


def backward(args: ScanArgs, backend: str, saved: Tensor | None, dy: Tensor, dfinal: State | None) -> Gradients:
    """The gradient of each floating tensor: contiguous, and in its dtype. Any field of `dfinal` may be None."""
    dstate = NO_STATE if dfinal is None else (None, dfinal.ssm, None, None) if args.is_mamba2 else dfinal
    if not uses_cuda(args, backend):
        return portable.backward(args, dy, dstate)
    if saved is None:  # a graph that was traced without gradients, and is now trained
        _, _, saved = cuda.forward(args, False, True)
    return cuda.backward(args, saved, dy, dstate)


def final_state(args: ScanArgs, backend: str) -> State:
    """Without y, where the backend can leave it out. This and the next take no `cu_seqlens`, and record no gradient."""
    state = cuda.summary(args, None) if uses_cuda(args, backend) else portable.forward(args, True)[1]
    assert state is not None
    return state


def initial_gradient(args: ScanArgs, backend: str, dy: Tensor) -> Tensor:
    """The gradient of the initial state's `ssm` through y."""
    if uses_cuda(args, backend):
        return cuda.summary(args, dy).ssm
    grad = portable.backward(args, dy, NO_STATE)["state_ssm"]
    assert grad is not None
    return grad
