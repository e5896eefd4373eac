"""The choice of backend, and all else that must stay out of a traced graph: warnings and checks of values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime.backends import choose as accepts
from . import cuda, portable
from .args import ScanArgs
from .checks import check_offsets
from .state import State


def uses_cuda(args: ScanArgs, backend: str, warn: bool = False) -> bool:
    """Whether the compiled kernels take this call. It reads metadata only, so it works on fake tensors."""
    v = args.v
    if backend == "portable" or v.numel() == 0:
        return False
    reason = cuda.refusal(args)
    if reason is None:
        return True
    # Those who come from mamba_ssm have had kernels for Mamba-2 in float32.
    expected = v.dtype in (torch.bfloat16, torch.float16) or (args.is_mamba2 and v.dtype is torch.float32)
    return accepts(reason, backend, warn and v.is_cuda and expected)


def forward(args: ScanArgs, backend: str, return_state: bool, save: bool) -> tuple[Tensor, State | None, Tensor | None]:
    """y, the state if asked for, and with `save` whatever the backend keeps for backward."""
    if args.cu_seqlens is not None and args.cu_seqlens.is_cpu:
        check_offsets(args.cu_seqlens, args.v.shape[1])
    if uses_cuda(args, backend, warn=True):
        return cuda.forward(args, return_state, save)
    return *portable.forward(args, return_state), None


def backward(
    args: ScanArgs, backend: str, saved: Tensor | None, dy: Tensor, dstate: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """A gradient for each floating field of `args`, None for an absent one."""
    if not uses_cuda(args, backend):
        return portable.backward(args, dy, dstate)
    if saved is None:  # a graph that was traced without gradients, and is now trained
        saved = cuda.forward(args, False, True)[2]
        assert saved is not None
    return cuda.backward(args, saved, dy, tuple(dstate))


def final_state(args: ScanArgs, backend: str) -> State:
    """Without y, where the backend can leave it out. This and the next take no `cu_seqlens`, and record no gradient."""
    state = cuda.summary(args, None) if uses_cuda(args, backend) else portable.forward(args, True)[1]
    assert state is not None
    return state


def initial_gradient(args: ScanArgs, backend: str, dy: Tensor) -> Tensor:
    """The gradient of the initial state's `ssm` through y."""
    if uses_cuda(args, backend):
        return cuda.summary(args, dy).ssm
    grad = portable.backward(args, dy, (None,) * 4)[ScanArgs._fields.index("state_ssm")]
    assert grad is not None
    return grad
