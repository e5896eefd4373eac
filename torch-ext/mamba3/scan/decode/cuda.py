"""A step on the compiled CUDA kernel."""

import torch
from torch import Tensor

from ... import compiled
from .args import StepArgs

_MAX_WIDTH = 512  # so that the token's vectors fit in 48 KB of shared memory
_ALIGNMENT = 16


def refusal(args: StepArgs) -> str | None:
    """Why the kernel cannot serve this call, or None."""
    v, ssm = args.v, args.state_ssm
    if reason := compiled.unavailable(v.device):
        return reason
    if torch.float64 in (v.dtype, args.state_angle.dtype, ssm.dtype, args.state_k.dtype, args.state_v.dtype):
        return "the CUDA step takes neither v nor the state in float64"
    _, R, _, N = args.q.shape
    P = v.shape[2]
    if R > 4:
        return f"the CUDA step needs R ≤ 4, got R = {R}"
    if P % 16 != 0 or N % 16 != 0 or max(P, N) > _MAX_WIDTH:
        return f"the CUDA step needs P and N to be multiples of 16 up to {_MAX_WIDTH}, got P = {P} and N = {N}"
    slot, head, row, column = ssm.stride()
    if column != 1 or (ssm.data_ptr() | (slot | head | row) * ssm.element_size()) % _ALIGNMENT != 0:
        return f"the CUDA step needs the rows of state.ssm to be contiguous and {_ALIGNMENT}-byte aligned"
    return None


def step(args: StepArgs) -> Tensor:
    y = torch.empty_like(args.v, memory_format=torch.contiguous_format)
    compiled.ops.cuda_step.default(*args, y)
    torch.autograd.graph.increment_version(args.pool)  # so that a backward which saved the old state raises
    return y
