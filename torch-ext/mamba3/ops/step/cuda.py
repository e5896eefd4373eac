"""A step on the compiled CUDA kernel."""

import math

import torch
from torch import Tensor

from ..._runtime import compiled
from .args import StepArgs

_MAX_STRIDE = 2**28  # so that offsets over the ranks fit in 32 bits


def refusal(args: StepArgs) -> str | None:
    """Why the kernel cannot serve this call, or None."""
    v, ssm = args.v, args.state_ssm
    if torch.float64 in (v.dtype, args.state_angle.dtype, ssm.dtype, args.state_k.dtype, args.state_v.dtype):
        return "the CUDA step takes neither v nor the state in float64"
    _, R, _, N = args.q.shape
    P = v.shape[2]
    if R > 8:
        return f"the CUDA step needs R ≤ 8, got R = {R}"
    widest = 512 if R <= 4 else 256  # so that the token's vectors fit in shared memory
    if P % 16 != 0 or N % 16 != 0 or max(P, N) > widest:
        return f"the CUDA step needs P and N to be multiples of 16 up to {widest}, got P = {P} and N = {N}"
    for name, x, alignment in (("ssm", ssm, 16), ("k", args.state_k, 4), ("v", args.state_v, 4)):
        *outer, last = x.stride()
        if last != 1 or math.gcd(x.data_ptr(), math.gcd(*outer) * x.element_size()) % alignment != 0:
            return f"the CUDA step needs the rows of state.{name} to be contiguous and {alignment}-byte aligned"
    if args.state_k.stride(1) >= _MAX_STRIDE:
        return "the CUDA step needs the ranks of state.k to be under 2²⁸ elements apart"
    return None


def step(args: StepArgs) -> Tensor:
    y = torch.empty_like(args.v, memory_format=torch.contiguous_format)
    compiled.launch("cuda_step", y, *args, y)
    return y
