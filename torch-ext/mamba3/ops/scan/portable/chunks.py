"""The chunked form of the recurrence on one block, in differentiable PyTorch.

Inside a chunk the scan is causal linear attention over R·C rows; between chunks a short loop hands the state on.
Tensors are laid out (m, B, H, ...) for m chunks, with the N axis in the pair order of `rotation`. A State here has
that order too, and its `k` is (..., H, R, N).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from ..args import ScanArgs
from ..state import State
from .blocks import Block, Packing
from .rotation import phase_of, rotate, to_pairs


class Scanned(NamedTuple):
    y: Tensor | None  # (B, m·C, H, P), or by rank (B, m·C, R, H, P)
    carry: State  # after the last chunk
    ends: State | None  # after each chunk, for packed sequences


def scan(a: ScanArgs, block: Block, carry: State, restart: State | None, want_y: bool) -> Scanned:
    """Run one block from the state `carry`.

    `a` holds the block's tokens, with `adt`, `dt` and `trap` as (B, m·C, H). In a packed block, a chunk that opens
    a sequence starts from its row of `restart`. Selection, never a product with 0, keeps sequences apart.
    """
    C, packing = block.C, block.packing
    adt, dt, trap, v, angles = (_by_chunk(x, C) for x in (a.adt, a.dt, a.trap, a.v, a.angles))
    if packing is not None:
        padding = ~packing.real[:, None, None]
        adt, dt = adt.masked_fill(padding, 0), dt.masked_fill(padding, 0)
    again = (None,) * 4 if restart is None else restart
    first = None if packing is None else packing.first

    # θ is summed in the dtype of carry.angle, float64 where there is one, and is wrapped before it is rounded.
    wide = carry.angle.dtype
    turn = (torch.tanh(angles.to(wide)) * (math.pi * dt.to(wide))[..., None]).cumsum(-2)
    theta_in, theta_end = _hand_on(carry.angle, again[0], first, None, None, turn[..., -1, :])
    theta = theta_in[..., None, :] + turn
    theta = torch.sub(theta, (theta.detach() / math.tau).round(), alpha=math.tau).to(v.dtype)
    phase = phase_of(theta, a.k.shape[-1])

    k = _by_group(a.k, C, a.interleaved)
    k_bias = to_pairs(a.k_bias, a.interleaved)
    K = rotate(k, k_bias, theta, phase)  # (m, B, H, R, C, N)
    X = _by_rank(v, a.mimo_v).expand(*K.shape[:-1], -1)  # (m, B, H, R, C, P)
    K_end = rotate(_newest(k, packing), k_bias, theta[..., -1:, :], phase[..., -1:, :]).squeeze(-2)
    v_end = _newest(v, packing).squeeze(-2)

    # The trapezoid: token s counts with weight λ_s dt_s at once, and (1 − λ_{s+1}) dt_{s+1} more from s + 1 on.
    now, late = torch.sigmoid(trap) * dt, torch.sigmoid(-trap) * dt
    folded = now + pad(late[..., 1:], (0, 1))
    K_in, v_in = _shift(carry.k, again[2], first, K_end), _shift(carry.v, again[3], first, v_end)
    X_in = _by_rank((v_in * late[..., :1])[..., None, :], a.mimo_v).squeeze(-2).expand(*K_in.shape[:-1], -1)

    # Each decay is the exp of a sum over its own span: one huge adt would spoil a difference of prefix sums.
    from_start = adt.cumsum(-1).exp()
    to_end = pad(adt[..., 1:], (0, 1)).flip(-1).cumsum(-1).flip(-1).exp()
    added = (X * (folded * to_end)[..., None, :, None]).flatten(3, 4).mT @ K.flatten(3, 4)
    S_in, S_end = _hand_on(carry.ssm, again[1], first, X_in.mT @ K_in, from_start[..., -1:, None], added)

    carry = State(theta_end[-1] % math.tau, S_end[-1], K_end[-1], v_end[-1])
    ends = None if packing is None else State(torch.stack(theta_end) % math.tau, torch.stack(S_end), K_end, v_end)
    if not want_y:
        return Scanned(None, carry, ends)

    Q = rotate(_by_group(a.q, C, a.interleaved), to_pairs(a.q_bias, a.interleaved), theta, phase).flatten(3, 4)
    scores = (Q @ K.flatten(3, 4).mT).view(*K.shape[:-1], *K.shape[3:5])  # (m, B, H, R, C, R, C)
    scores = (scores * _weights(adt, now, folded)[..., None, :, None, :]).flatten(5, 6).flatten(3, 4)
    Y = torch.addcmul(
        (scores @ X.flatten(3, 4)).view(X.shape), (Q @ S_in.mT).view(X.shape), from_start[..., None, :, None]
    )
    if a.D is not None:
        Y = torch.addcmul(Y, X, a.D.view(len(a.D), 1, 1, -1))
    y = Y.permute(1, 0, 4, 3, 2, 5) if a.by_rank else _read_out(a, Y, C).permute(1, 0, 3, 2, 4)
    return Scanned(y.flatten(1, 2), carry, ends)


def _weights(adt: Tensor, now: Tensor, folded: Tensor) -> Tensor:
    """(..., C, C): the weight of key s in the output of token t, at [t, s]."""
    index = torch.arange(adt.shape[-1], device=adt.device)
    earlier = index[:, None] < index  # built as [s, t], so that the sum runs along the contiguous axis
    decay = adt[..., None, :].masked_fill(~earlier, 0).cumsum(-1).exp()
    return torch.where(earlier, decay * folded[..., None], torch.diag_embed(now)).mT.contiguous()


def _read_out(a: ScanArgs, Y: Tensor, C: int) -> Tensor:
    """The norm, the gate and the sum over ranks: (m, B, H, R, C, P) -> (m, B, H, C, P)."""
    if a.norm_weight is not None:
        Y = Y * torch.rsqrt((Y * Y).mean(-1, keepdim=True) + a.norm_eps) * a.norm_weight[:, None, None]
    if a.z is not None:
        Y = Y * silu(_by_rank(_by_chunk(a.z, C), a.mimo_z))
    if a.mimo_o is not None:
        Y = Y * a.mimo_o[:, :, None]
    return Y.squeeze(3) if Y.shape[3] == 1 else Y.sum(3)


def _hand_on(
    state: Tensor, restart: Tensor | None, first: Tensor | None, late: Tensor | None, decay: Tensor | None, add: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """state ← decay · (state + late) + add, chunk by chunk. Returns each chunk's state + late, and its new state."""
    entering, leaving = [], []
    # One unbind, since the backward of each index would allocate the whole tensor.
    restarts, firsts, lates, decays = (() if x is None else x.unbind() for x in (restart, first, late, decay))
    for c, added in enumerate(add.unbind()):
        if firsts:
            state = torch.where(firsts[c], restarts[c], state)
        if lates:
            state = state + lates[c]
        entering.append(state)
        state = torch.addcmul(added, decays[c], state) if decays else state + added
        leaving.append(state)
    return torch.stack(entering), leaving


def _shift(carry: Tensor, restart: Tensor | None, first: Tensor | None, ends: Tensor) -> Tensor:
    """What each chunk starts from, given what each ends with."""
    before = torch.cat((carry[None], ends[:-1]))
    if first is None or restart is None:
        return before
    return torch.where(first.view(-1, *(1,) * carry.dim()), restart, before)


def _newest(x: Tensor, packing: Packing | None) -> Tensor:
    """Each chunk's last real token: (m, ..., C, width) -> (m, ..., 1, width)."""
    if packing is None:
        return x[..., -1:, :]
    m, C = packing.newest.shape
    return x.masked_fill(~packing.newest.view(m, *(1,) * (x.dim() - 3), C, 1), 0).sum(-2, keepdim=True)


def _by_chunk(x: Tensor, C: int) -> Tensor:
    """(B, m·C, H, ...) -> (m, B, H, C, ...)"""
    return x.unflatten(1, (x.shape[1] // C, C)).transpose(0, 1).transpose(2, 3).contiguous()


def _by_group(x: Tensor, C: int, interleaved: bool) -> Tensor:
    """(B, m·C, R, G, N) -> (m, B, G, R, C, N), in pair order"""
    return to_pairs(x.unflatten(1, (-1, C)).permute(1, 0, 4, 3, 2, 5), interleaved).contiguous()


def _by_rank(x: Tensor, mimo: Tensor | None) -> Tensor:
    """(m, B, H, C, P) times (H, R, P) -> (m, B, H, R, C, P), with an R of 1 if `mimo` is None"""
    return x[:, :, :, None] if mimo is None else x[:, :, :, None] * mimo[:, :, None]
