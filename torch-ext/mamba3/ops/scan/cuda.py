"""The scan on the compiled CUDA kernels: which calls they serve, and the tensors that they fill."""

import functools
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from ..._runtime import compiled
from ..._runtime.op import Gradients
from .args import NO_STATE, ScanArgs, empty_state, output_shape
from .state import State

_CALL = ScanArgs._fields.index("chunk_size")  # the kernels choose their own chunks
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# So that tokens, and offsets within a chunk, fit in 32 bits.
_MAX_TOKENS = 2**29
_MAX_HEADS = 2**15


def refusal(args: ScanArgs) -> str | None:
    """Why the kernels cannot serve this call, or None. It reads metadata only."""
    B, S, R, _, N = args.q.shape
    _, _, H, P = args.v.shape
    return size_refusal(args.v, B * S, H, P, R, N)


def size_refusal(v: Tensor, tokens: int, H: int, P: int, R: int, N: int) -> str | None:
    """The same for a call of these sizes, with the dtype and the device of `v`."""
    if reason := compiled.unavailable(v.device):
        return reason
    if v.dtype not in _DTYPES:
        return f"the CUDA kernels need v in bfloat16, float16 or float32, got {v.dtype}"
    if R > 8:
        return f"the CUDA kernels need R ≤ 8, got R = {R}"
    if P > 256 or P % 4 != 0:
        return f"the CUDA kernels need P ≤ 256 and a multiple of 4, got P = {P}"
    if N > 256 or N % 16 != 0:
        return f"the CUDA kernels need N ≤ 256 and a multiple of 16, got N = {N}"
    if tokens >= _MAX_TOKENS or H >= _MAX_HEADS:
        return "the CUDA kernels need B · S < 2²⁹ and H < 2¹⁵"
    return None


def empty_checkpoints(args: ScanArgs) -> Tensor:
    B, S, R, _, N = args.q.shape
    _, _, H, P = args.v.shape
    return args.v.new_empty(saved_size(args.v.dtype, B * S, H, P, R, N), dtype=torch.uint8)


def saved_size(dtype: torch.dtype, tokens: int, H: int, P: int, R: int, N: int) -> int:
    """The bytes of the checkpoints, in the layout that the kernels name. `tokens` and H may be symbolic."""
    interval, size = _checkpoint_layout(dtype is torch.float32, int(R), int(P), int(N))
    return (tokens + interval - 1) // interval * H * size


@functools.cache
def _checkpoint_layout(wide: bool, R: int, P: int, N: int) -> tuple[int, int]:
    return cast("tuple[int, int]", compiled.ops.checkpoint_layout(wide, R, P, N))


def attempt(args: ScanArgs) -> Tensor | None:
    """y of a call whose tensors are unchecked, or None if the kernels do not take it.

    The compiled operator checks its arguments in a tenth of Python's time, but does not say what is wrong.
    """
    v = args.v
    if v is None or args.k is None or args.adt is None or args.dt is None:  # the dispatcher would raise for these
        return None
    if args.q_bias is None or args.by_rank or v.dtype not in _DTYPES or compiled.unavailable(v.device):
        return None
    y = torch.empty_like(v) if v.is_contiguous() else v.new_empty(v.shape)  # the first costs the host least
    return y if compiled.launch("cuda_scan_forward", v, *args[:_CALL], y) else None


def forward(args: ScanArgs, return_state: bool, save: bool) -> tuple[Tensor, State | None, Tensor | None]:
    """y, the final state if asked for, and with `save` the checkpoints for `backward`."""
    y = args.v.new_empty(output_shape(args))
    state = empty_state(args) if return_state else None
    saved = empty_checkpoints(args) if save else None
    fill(args, y, state, saved)
    return y, state, saved


def fill(args: ScanArgs, y: Tensor, state: State | None, saved: Tensor | None) -> None:
    if not compiled.launch("cuda_scan_forward", args.v, *args[:_CALL], y, *(state or NO_STATE), saved):
        raise RuntimeError("mamba3: the CUDA kernels refused a call that had passed its checks")


def backward(args: ScanArgs, saved: Tensor | None, dy: Tensor, dstate: Sequence[Tensor | None]) -> Gradients:
    inputs = args.floating
    grads = {name: None if x is None else _empty_gradient(name, x, args.v.dtype) for name, x in inputs.items()}
    fill_gradients(args, saved, dy, dstate, grads)
    return {
        name: grad if grad is None or grad.dtype is inputs[name].dtype else grad.to(inputs[name].dtype)
        for name, grad in grads.items()
    }


def fill_gradients(
    args: ScanArgs, saved: Tensor | None, dy: Tensor, dstate: Sequence[Tensor | None], grads: Gradients
) -> None:
    """`grads` has the names of `args.floating`, none in float64.

    Those that have an axis of tokens may be strided, with rows of q and k at multiples of 16 bytes, and of v and z at
    multiples of 4 elements. Angles that are expanded along the heads get the sum over them.
    """
    compiled.launch("cuda_scan_backward", dy, *args[:_CALL], saved, dy, *dstate, *grads.values())


def summary(args: ScanArgs, dy: Tensor | None) -> State:
    """The final state; or with dy, in `ssm` alone, the gradient of the initial one. Not for `cu_seqlens`."""
    state = empty_state(args)
    compiled.launch("cuda_scan_summary", args.v, *args[:_CALL], dy, *state)
    return state


def _empty_gradient(name: str, x: Tensor, narrow: torch.dtype) -> Tensor:
    """Room for a gradient, in a dtype that the kernels write."""
    wide = name == "state_ssm" or x.dtype is torch.float64
    dtype = narrow if name in ("q", "k", "z") else torch.float32 if wide else None
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
