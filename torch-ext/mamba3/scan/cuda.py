"""The scan on the compiled CUDA kernels: which calls they serve, and the tensors that they fill."""

import functools
from typing import cast

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .args import DIFFERENTIABLE, ScanArgs, state_layout
from .state import State

COMPILED_OPS: tuple[str, ...] = tuple(
    name for name in ("cuda_scan_forward", "cuda_scan_backward", "cuda_step") if hasattr(ops, name)
)

_CALL = ScanArgs._fields.index("chunk_size")  # the kernels choose their own chunks
_NO_STATE = (None, None, None, None)
# So that tokens, and offsets within a chunk, fit in 32 bits.
_MAX_TOKENS = 2**29
_MAX_HEADS = 2**15
_NARROW = tuple(ScanArgs._fields.index(name) for name in ("q", "k", "z"))
_SSM = ScanArgs._fields.index("state_ssm")


def refusal(args: ScanArgs) -> str | None:
    """Why the kernels cannot serve this call, or None. It reads metadata only."""
    v = args.v
    if reason := unavailable(v.device):
        return reason
    if v.dtype is not torch.bfloat16 and v.dtype is not torch.float16:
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


def unavailable(device: torch.device) -> str | None:
    """Why no compiled kernel runs on this device, or None."""
    return _device_refusal(device) if COMPILED_OPS else "this build has no CUDA kernels"


@functools.cache
def _device_refusal(device: torch.device) -> str | None:
    if device.type != "cuda" or not torch.cuda.is_available():
        return f"the CUDA kernels need tensors on a CUDA GPU, got {device}"
    major, minor = torch.cuda.get_device_capability(device)
    return f"the CUDA kernels need compute capability 8.0 or later, got {major}.{minor}" if major < 8 else None


def saved_size(args: ScanArgs) -> int:
    """The bytes of the checkpoints: a padded bfloat16 state for each head and stretch. The operators check it."""
    B, S, R, _, N = args.q.shape
    _, _, H, P = args.v.shape
    stretch = 256 if R == 1 else 128
    return (B * S + stretch - 1) // stretch * H * ((P + 63) // 64) * ((N + 63) // 64) * 64 * 64 * 2


def forward(args: ScanArgs, return_state: bool, save: bool) -> tuple[Tensor, State | None, Tensor | None]:
    """y, the final state if asked for, and with `save` the checkpoints for `backward`."""
    v = args.v
    y = torch.empty_like(v, memory_format=torch.contiguous_format)
    state = State(*[v.new_empty(shape, dtype=dtype) for shape, dtype in state_layout(args)]) if return_state else None
    saved = v.new_empty(saved_size(args), dtype=torch.uint8) if save else None
    ops.cuda_scan_forward.default(*args[:_CALL], y, *(state or _NO_STATE), saved)
    return y, state, saved


def backward(args: ScanArgs, saved: Tensor, dy: Tensor, dstate: tuple[Tensor | None, ...]) -> list[Tensor | None]:
    """A contiguous gradient for each floating field of `args`, None for an absent one."""
    inputs = cast("tuple[Tensor | None, ...]", args[:DIFFERENTIABLE])
    grads = [None if x is None else _gradient_of(x, args.v.dtype, i) for i, x in enumerate(inputs)]
    ops.cuda_scan_backward.default(*args[:_CALL], saved, dy, *dstate, *grads)
    return [
        grad if x is None or grad is None or grad.dtype is x.dtype else grad.to(x.dtype)
        for x, grad in zip(inputs, grads, strict=True)
    ]


def _gradient_of(x: Tensor, narrow: torch.dtype, field: int) -> Tensor:
    """Room for a gradient, in a dtype that the kernels write."""
    dtype = narrow if field in _NARROW else torch.float32 if field == _SSM or x.dtype is torch.float64 else None
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def _fake(*arguments: object) -> None:
    """The compiled operators only write into tensors that they are given."""


for _name in COMPILED_OPS:
    torch.library.register_fake(add_op_namespace_prefix(_name), _fake)
    # They are called below autograd only, whose generic fallback would cost the host microseconds.
    torch.library.impl(add_op_namespace_prefix(_name), "Autograd", torch.library.fallthrough_kernel)
