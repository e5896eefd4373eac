"""The scan on the compiled CUDA kernels: which calls they serve, and the tensors that they fill."""

import functools
from typing import cast

import torch
from torch import Tensor

from ..._runtime import compiled
from .args import DIFFERENTIABLE, ScanArgs, output_shape, state_layout
from .state import State

_CALL = ScanArgs._fields.index("chunk_size")  # the kernels choose their own chunks
_DTYPES = (torch.bfloat16, torch.float16)
_NO_STATE = (None, None, None, None)
# So that tokens, and offsets within a chunk, fit in 32 bits.
_MAX_TOKENS = 2**29
_MAX_HEADS = 2**15
_NARROW = tuple(ScanArgs._fields.index(name) for name in ("q", "k", "z"))
_SSM = ScanArgs._fields.index("state_ssm")


def refusal(args: ScanArgs) -> str | None:
    """Why the kernels cannot serve this call, or None. It reads metadata only."""
    v = args.v
    if reason := compiled.unavailable(v.device):
        return reason
    if v.dtype not in _DTYPES:
        return f"the CUDA kernels need v in bfloat16 or float16, got {v.dtype}"
    B, S, R, _, N = args.q.shape
    _, _, H, P = v.shape
    if R > 4:
        return f"the CUDA kernels need R ≤ 4, got R = {R}"
    if P > 128 or P % 4 != 0:
        return f"the CUDA kernels need P ≤ 128 and a multiple of 4, got P = {P}"
    if N > 128 or N % 16 != 0:
        return f"the CUDA kernels need N ≤ 128 and a multiple of 16, got N = {N}"
    if B * S >= _MAX_TOKENS or H >= _MAX_HEADS:
        return "the CUDA kernels need B · S < 2²⁹ and H < 2¹⁵"
    return None


def saved_size(args: ScanArgs) -> int:
    """The bytes of the checkpoints, in the layout that the kernels name. B, S and H may be symbolic."""
    B, S, R, _, N = args.q.shape
    _, _, H, P = args.v.shape
    interval, size = _checkpoint_layout(int(R), int(P), int(N))
    return (B * S + interval - 1) // interval * H * size


@functools.cache
def _checkpoint_layout(R: int, P: int, N: int) -> tuple[int, int]:
    return cast("tuple[int, int]", compiled.ops.checkpoint_layout(R, P, N))


def attempt(args: ScanArgs) -> Tensor | None:
    """y of a call whose tensors are unchecked, or None if the kernels do not take it.

    The compiled operator checks its arguments in a tenth of Python's time, but does not say what is wrong.
    """
    v = args.v
    if v is None or v.dtype not in _DTYPES or args.by_rank or args.is_mamba2 or compiled.unavailable(v.device):
        return None
    try:
        y = torch.empty_like(v, memory_format=torch.contiguous_format)
        return y if compiled.launch("cuda_scan_forward", v, *args[:_CALL], y, *_NO_STATE, None) else None
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # a missing tensor or a foreign layout; the checked call raises the cause
        return None


def forward(args: ScanArgs, return_state: bool, save: bool) -> tuple[Tensor, State | None, Tensor | None]:
    """y, the final state if asked for, and with `save` the checkpoints for `backward`."""
    v = args.v
    y = v.new_empty(output_shape(args), dtype=torch.bfloat16 if args.by_rank else None)
    state = _empty_state(args) if return_state else None
    saved = v.new_empty(saved_size(args), dtype=torch.uint8) if save else None
    if not compiled.launch("cuda_scan_forward", v, *args[:_CALL], y, *(state or _NO_STATE), saved):
        raise RuntimeError("mamba3: the CUDA kernels refused a call that had passed its checks")
    return y.to(v.dtype) if args.by_rank else y, state, saved


def backward(args: ScanArgs, saved: Tensor, dy: Tensor, dstate: tuple[Tensor | None, ...]) -> list[Tensor | None]:
    """A contiguous gradient for each floating field of `args`, None for an absent one."""
    inputs = cast("tuple[Tensor | None, ...]", args[:DIFFERENTIABLE])
    grads = [None if x is None else _gradient_of(x, args.v.dtype, i) for i, x in enumerate(inputs)]
    compiled.launch("cuda_scan_backward", dy, *args[:_CALL], saved, dy, *dstate, *grads)
    return [
        grad if x is None or grad is None or grad.dtype is x.dtype else grad.to(x.dtype)
        for x, grad in zip(inputs, grads, strict=True)
    ]


def summary(args: ScanArgs, dy: Tensor | None) -> State:
    """The final state; or with dy, in `ssm` alone, the gradient of the initial one. Not for `cu_seqlens`."""
    state = _empty_state(args)
    compiled.launch("cuda_scan_summary", args.v, *args[:_CALL], dy, *state)
    return state


def _empty_state(args: ScanArgs) -> State:
    return State(*[args.v.new_empty(shape, dtype=dtype) for shape, dtype in state_layout(args)])


def _gradient_of(x: Tensor, narrow: torch.dtype, field: int) -> Tensor:
    """Room for a gradient, in a dtype that the kernels write."""
    dtype = narrow if field in _NARROW else torch.float32 if field == _SSM or x.dtype is torch.float64 else None
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
