"""The scan's k, q, dt and A·dt, from their columns of a layer's projection."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._runtime import compiled
from .._runtime.op import Gradients, empty_gradients, operator
from .rowwise import rms_norm, rows, use_kernel, widened

_WIDEST = 256  # N, which one warp keeps in registers
_LIMIT = f"the CUDA norm of q and k needs weights of one N, up to {_WIDEST}"


class InputArgs(NamedTuple):
    """The columns, and the parameters that go with them."""

    x: Tensor  # (..., 2·R·G·N + 2·H), in the order k, q, dt, a
    k_weight: Tensor  # (N,)
    q_weight: Tensor  # (N,)
    dt_bias: Tensor  # (H,)
    eps: float
    A_floor: float


Results = tuple[Tensor, Tensor, Tensor, Tensor]


def scan_inputs(args: InputArgs) -> Results:
    """k and q (..., R·G, N) after their RMS norms, and dt and A·dt (..., H) in float32 or more."""
    if uses_kernel(args):
        return forward(args)
    x, N, H = args.x, args.k_weight.shape[0], args.dt_bias.shape[0]
    width = x.shape[-1] // 2 - H
    k, q, dt, a = x.split([width, width, H, H], dim=-1)
    k = rms_norm(widened(k.unflatten(-1, (width // N, N))), args.k_weight, args.eps).to(x.dtype)
    q = rms_norm(widened(q.unflatten(-1, (width // N, N))), args.q_weight, args.eps).to(x.dtype)
    return k, q, *step_sizes(dt, a, args.dt_bias, args.A_floor)


def step_sizes(dt: Tensor, a: Tensor, dt_bias: Tensor, A_floor: float) -> tuple[Tensor, Tensor]:
    """dt and A·dt from their columns, in PyTorch."""
    dt, a = functional.softplus(widened(dt) + dt_bias), widened(a)
    rate = torch.where(a >= 0, 1 + a, 1 / (1 - a.clamp(max=0)))
    return dt, -rate.clamp(min=A_floor) * dt


def uses_kernel(args: InputArgs, warn: bool = True) -> bool:
    x, k_weight, q_weight, dt_bias, _, _ = args
    N, H = k_weight.shape[0], dt_bias.shape[0]
    fits = q_weight.shape == k_weight.shape == (N,) and dt_bias.dim() == 1 and 0 < N <= _WIDEST
    fits = fits and x.shape[-1] > 2 * H and (x.shape[-1] - 2 * H) % (2 * N) == 0
    return use_kernel(None if fits else _LIMIT, x, k_weight, q_weight, dt_bias, warn=warn)


def _matrices(args: InputArgs, k: Tensor, q: Tensor, dt: Tensor, adt: Tensor) -> tuple[Any, ...]:
    return *args._replace(x=rows(args.x)), rows(k.flatten(-2)), rows(q.flatten(-2)), rows(dt), rows(adt)


def _fill_forward(args: InputArgs, *results: Tensor) -> None:
    compiled.launch("cuda_scan_inputs", args.x, *_matrices(args, *results))


@operator("scan_inputs", fill=_fill_forward, results=("k", "q", "dt", "adt"), user="Mamba3", any_strides=True)
def forward(args: InputArgs) -> Results:
    x, N, H = args.x, args.k_weight.shape[0], args.dt_bias.shape[0]
    keys, steps = (*x.shape[:-1], (x.shape[-1] // 2 - H) // N, N), (*x.shape[:-1], H)
    dt, adt = x.new_empty(steps, dtype=torch.float32), x.new_empty(steps, dtype=torch.float32)
    return x.new_empty(keys), x.new_empty(keys), dt, adt


def _fill_backward(args: InputArgs, *gradients: Tensor) -> None:
    """dx may be columns of a wider tensor, and dk and dq its own."""
    dk, dq, ddt, dadt, dx, *parameters = gradients
    matrix = dx.view(-1, dx.shape[-1])
    compiled.launch("cuda_scan_inputs_backward", dx, *_matrices(args, dk, dq, ddt, dadt), matrix, *parameters)


@operator("scan_inputs_backward", fill=_fill_backward, backward_of=forward, any_strides=True)
def backward(args: InputArgs, dk: Tensor, dq: Tensor, ddt: Tensor, dadt: Tensor) -> Gradients:
    return empty_gradients(x=args.x, k_weight=args.k_weight, q_weight=args.q_weight, dt_bias=args.dt_bias)
