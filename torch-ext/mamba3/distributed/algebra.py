"""Arithmetic on states with any leading axes. Products are elementwise, which neither autocast nor TF32 rounds."""

import torch
from torch import Tensor

from ..ops.scan.state import State


def rotate(x: Tensor, theta: Tensor, interleaved: bool) -> Tensor:
    """Rotate pair i of x's last axis by theta[..., i], which has x's other axes or ones."""
    first, second = _sides(x, theta.shape[-1], interleaved)
    cos, sin, out = theta.cos().to(x.dtype), theta.sin().to(x.dtype), x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., first] * sin + x[..., second] * cos
    return out


def rotated(state: State, theta: Tensor, interleaved: bool) -> State:
    """The state that the same tokens leave if their angle starts at theta (..., H, Na)."""
    ssm, k = rotate(state.ssm, theta[..., None, :], interleaved), rotate(state.k, theta[..., None, :, :], interleaved)
    return State(state.angle + theta, ssm, k, state.v)


def entering(state: State, owed: Tensor, mimo_v: Tensor | None) -> Tensor:
    """S + owed · XᵀK: what meets the decay of a next token that owes the last key the weight `owed` (..., H)."""
    total = state.ssm
    for r, key in enumerate(state.k.unbind(-3)):
        value = owed[..., None] * state.v
        total = torch.addcmul(total, (value if mimo_v is None else value * mimo_v[:, r])[..., None], key[..., None, :])
    return total


def entering_backward(state: State, owed: Tensor, mimo_v: Tensor | None, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `state.k` and `state.v`."""
    dk, dv = [], torch.zeros_like(state.v)
    for r, key in enumerate(state.k.unbind(-3)):
        weight = owed[..., None] if mimo_v is None else owed[..., None] * mimo_v[:, r]
        dk.append((grad * (weight * state.v)[..., None]).sum(-2))
        dv += weight * (grad * key[..., None, :]).sum(-1)
    return torch.stack(dk, dim=-3), dv


def angle_gradient(dstate: State, state: State, interleaved: bool) -> Tensor:
    """The gradient of the angle by which `rotated` rotates a state: ⟨dS, J S⟩ + ⟨dK, J K⟩ + dθ."""
    total = dstate.angle
    for grad, x, axis in ((dstate.ssm, state.ssm, -2), (dstate.k, state.k, -3)):
        first, second = _sides(x, total.shape[-1], interleaved)
        total = total + (grad[..., second] * x[..., first] - grad[..., first] * x[..., second]).sum(axis)
    return total


def masked(chosen: Tensor, x: Tensor, otherwise: Tensor | float = 0) -> Tensor:
    """`chosen` has x's leading axes. Selection, unlike a product with 0, keeps a NaN in its sequence."""
    return torch.where(chosen.view(*chosen.shape, *(1,) * (x.dim() - chosen.dim())), x, otherwise)


def _sides(x: Tensor, Na: int, interleaved: bool) -> tuple[slice, slice]:
    half = x.shape[-1] // 2
    return (slice(0, 2 * Na, 2), slice(1, 2 * Na, 2)) if interleaved else (slice(0, Na), slice(half, half + Na))
