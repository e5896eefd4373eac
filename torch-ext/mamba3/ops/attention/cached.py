"""Attention that continues from a pool of keys and values, and appends to it.

The pool is (slots, room + 1, 2, G, D). Its last position stays zero: padding writes its zeros there, so that no index
has to be read on the host.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._runtime.op import needs_gradient
from ..._runtime.torch_compat import disable_dynamo
from ..packing import can_read, sequence_of
from . import varlen


class Placement(NamedTuple):
    """Where the n sequences and the (B, S) tokens of a call go. Padding has the slot after the pool's last."""

    slots: Tensor  # (n,)
    counts: Tensor  # (n,), the tokens of this call
    totals: Tensor  # (n,), the tokens after it; 0 for padding
    token_slots: Tensor  # (B, S)
    token_totals: Tensor  # (B, S)
    positions: Tensor  # (B, S), in the token's sequence
    ordered: bool  # the slots are known to increase


def place(lengths: Tensor, indices: Tensor | None, cu_seqlens: Tensor | None, B: int, S: int) -> Placement:
    """`lengths` (slots,) counts the tokens that each slot holds."""
    size, device = lengths.shape[0], lengths.device
    counts = lengths.new_full((B,), S) if cu_seqlens is None else cu_seqlens.diff().long()
    if indices is None:
        slots, totals = torch.arange(size, device=device), lengths + counts
    else:
        slots = torch.where(indices >= 0, indices, size).long().clamp(max=size)
        totals = torch.where(slots < size, pad(lengths, (0, 1))[slots] + counts, 0)
    if cu_seqlens is None:
        token_slots, token_totals = slots[:, None].expand(B, S), totals[:, None].expand(B, S)
        from_end = torch.arange(-S, 0, device=device)
    else:
        sequence = sequence_of(cu_seqlens, S)[None]
        token_slots, token_totals = pad(slots, (0, 1), value=size)[sequence], pad(totals, (0, 1))[sequence]
        from_end = torch.arange(S, device=device) - pad(cu_seqlens[1:], (0, 1))[sequence]
    return Placement(slots, counts, totals, token_slots, token_totals, token_totals + from_end, indices is None)


def check_room(pool: Tensor, at: Placement) -> None:
    """Lengths on a GPU are not read back."""
    if pool.is_cpu and can_read(pool) and (needed := _longest(at)) >= pool.shape[1]:
        raise ValueError(f"the cache has room for max_seqlen = {pool.shape[1] - 1} tokens a slot, but needs {needed}")


@disable_dynamo  # it reads the lengths on the host
def grow(pool: Tensor, at: Placement) -> None:
    """Makes room for the call, in the same tensor object, so that whoever holds the state still has it."""
    if pool.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph cannot hold an attention cache that grows: allocate it with max_seqlen")
    room, needed = pool.shape[1] - 1, _longest(at)
    if needed > room:  # doubling keeps the copies linear in the length
        pool.set_(pad(pool, (0, 0, 0, 0, 0, 0, 0, max(needed - room, room))))  # type: ignore[call-overload]


def _longest(at: Placement) -> int:
    return int(at.totals.max()) if at.totals.numel() else 0


def attend_cached(
    q: Tensor, k: Tensor, v: Tensor, pool: Tensor, lengths: Tensor, at: Placement, causal: bool, scale: float | None
) -> Tensor:
    """q is (B, S, H, D), and k and v (B, S, G, D). Returns q's shape: zeros for padding, and NaN past the room."""
    size, room = pool.shape[0], pool.shape[1] - 1
    if size == 0:
        return q * 0
    fits = at.token_totals <= room
    written = fits & (at.token_slots < size)
    where = torch.where(written, at.token_slots, 0), torch.where(written, at.positions, room)
    new = torch.where(written[..., None, None, None], torch.stack((k, v), dim=2).to(pool.dtype), 0)
    pool.index_put_(where, new.detach())
    if at.ordered:
        lengths.copy_(at.totals)
    else:
        lengths.copy_(pad(lengths, (0, 1)).scatter(0, at.slots, at.totals)[:size])
    if needs_gradient((q, k, v)):  # a copy, which backward may keep while the pool moves on
        pool = pool.index_put(where, new)

    queries, slots, counts, totals = q.flatten(0, 1).to(pool.dtype), at.slots, at.counts, at.totals
    if not at.ordered:  # offsets must not decrease
        (slots, order), tokens = slots.sort(stable=True), at.token_slots.flatten().argsort(stable=True)
        queries, counts, totals = queries.index_select(0, tokens), counts[order], totals[order]
    cu_q, cu_k = _offsets(counts, slots * (room + 1), totals.clamp(max=room), queries.shape[0], size * (room + 1))
    keys, values = pool.flatten(0, 1).unbind(1)
    y = varlen.attend(varlen.Varlen(queries, keys, values, cu_q, cu_k, q.shape[1], causal, scale))
    if not at.ordered:
        y = torch.empty_like(y).index_copy_(0, tokens, y)
    return torch.where(fits[..., None, None], y.reshape(q.shape).to(q.dtype), math.nan)


def _offsets(counts: Tensor, starts: Tensor, totals: Tensor, T: int, K: int) -> tuple[Tensor, Tensor]:
    """The kernel reads the keys where they lie, since each gap between them is a sequence without queries.

    The last sequence has the queries past the last offset, and no keys.
    """
    edges = pad(counts.cumsum(0), (1, 0))
    cu_q = pad(torch.stack((edges, edges), dim=1).flatten(), (0, 1))
    cu_k = pad(torch.stack((starts, starts + totals), dim=1).flatten(), (1, 2))
    cu_q[-1:].fill_(T)
    cu_k[-2:].fill_(K)
    return cu_q, cu_k
