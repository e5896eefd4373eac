"""The stages in PyTorch, for float64 and for devices without Triton. Each writes into its last arguments.

Inside, a tensor's axes are (batch, G, heads of a group or 1, chunks, ...), so that B and C broadcast over the heads.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.precision import wide_dtype
from ..scan.checks import check_offsets
from .args import ChunkScan, Cumsum, Passing, Tokens

MAX_ELEMENTS = 2**22  # elements in the largest temporary of one round, which bounds the memory whatever S is


def chunk_cumsum(a: Cumsum, dA_cumsum: Tensor, steps: Tensor) -> None:
    S, dt = a.dt.shape[1], a.dt.to(steps.dtype)
    if a.dt_bias is not None:
        dt = dt + a.dt_bias
    if a.softplus:
        dt = F.softplus(dt, threshold=40)  # from 40 on it is the identity in float64 too
    steps.flatten(2)[..., :S] = dt.clamp(a.dt_min, a.dt_max).mT
    steps.flatten(2)[..., S:] = 0
    torch.cumsum(steps.nan_to_num(0, 0, 0) * a.A[:, None, None], dim=-1, out=dA_cumsum)


def chunk_state(a: Tokens, seq_idx: Tensor | None, dtype: object, states: Tensor) -> None:
    for part in _Chunks.cover(a):
        keys, sums = part.tokens(a.B), part.scalars(a.dA_cumsum)
        values = part.tokens(a.x) * (_decay(sums[..., -1:] - sums) * part.scalars(a.dt))[..., None]
        if seq_idx is not None:
            own = part.last_sequence(seq_idx)
            keys, values = keys.where(own, 0), values.where(own, 0)
        part.store_states(states, values.mT @ keys)


def chunk_state_backward(a: Tokens, dstates: Tensor, *grads: Tensor) -> None:
    dB, dx, ddt, ddA_cumsum = grads
    for part in _Chunks.cover(a):
        values, dstate = part.tokens(a.x), part.states(dstates)
        sums, steps = part.scalars(a.dA_cumsum), part.scalars(a.dt)
        decays = _decay(sums[..., -1:] - sums)
        weights = (decays * steps)[..., None]
        read = part.tokens(a.B) @ dstate.mT
        part.store_tokens(dx, weights * read)
        part.store_tokens(dB, (weights * values @ dstate).sum(2, keepdim=True))
        dsteps = decays * (read * values).sum(-1)
        part.store_scalars(ddt, dsteps)
        part.store_scalars(ddA_cumsum, sums_gradient(dsteps * steps))


def sums_gradient(dspans: Tensor) -> Tensor:
    """From the gradient of sums[..., -1:] − sums to that of sums. The last span is 0 whatever the sums are."""
    dspans = dspans[..., :-1]
    return torch.cat((-dspans, dspans.sum(-1, keepdim=True)), dim=-1)


def state_passing(a: Passing, entering: Tensor, final: Tensor) -> None:
    seq_idx, L = a.seq_idx, a.chunk_size
    state = torch.zeros_like(final) if a.initial_states is None else a.initial_states.to(final.dtype)
    decays = a.dA_chunk_cumsum.to(final.dtype).exp()
    for c in range(a.states.shape[1]):
        entering[:, c] = state
        state = decays[:, :, c, None] * state
        if seq_idx is not None:
            before, last = (seq_idx[:, max(min(end, seq_idx.shape[1]) - 1, 0)] for end in (c * L, c * L + L))
            state = state.where((before == last)[:, None, None], 0)
        state += a.states[:, c]
    final.copy_(state)


def state_passing_backward(
    entering: Tensor, sums: Tensor, dentering: Tensor, dfinal: Tensor, initial: Tensor | None, *grads: Tensor
) -> None:
    dstates, dsums, dinitial = grads
    decays, dstate = sums.to(dfinal.dtype).exp(), dfinal
    for c in reversed(range(entering.shape[1])):
        dstates[:, c] = dstate
        dstate = decays[:, :, c, None] * dstate
        dsums[:, :, c] = (dstate * entering[:, c]).sum(-1)
        dstate += dentering[:, c]
    if initial is not None:
        dinitial.copy_(dstate)


def chunk_state_varlen(a: Tokens, cu_seqlens: Tensor, entering: Tensor, finals: Tensor) -> None:
    (S, H, P), (_, G, N), L = a.x.shape, a.B.shape, a.dt.shape[2]
    if cu_seqlens.is_cpu:
        check_offsets(cu_seqlens, S)
    if S == 0:
        finals.zero_()
        return
    wide, offsets = wide_dtype(*a, entering), cu_seqlens.long().clamp(0, S)
    for rows in _slices(len(finals), H * max(L * P, L * N, P * N)):
        begin, end = offsets[:-1][rows], offsets[1:][rows]
        last = (end - 1).clamp(min=0)
        c = last // L
        t = c[:, None] * L + torch.arange(L, device=a.x.device)
        own = ((t >= begin[:, None]) & (t < end[:, None]))[..., None, None]  # (n, L, 1, 1)
        t = t.clamp(max=S - 1)

        total = a.dA_cumsum[:, c, last % L].to(wide)  # (H, n)
        weights = _decay(total[..., None] - a.dA_cumsum[:, c]) * a.dt[:, c]
        values = (a.x[t] * weights.permute(1, 2, 0)[..., None]).where(own, 0).unflatten(2, (G, H // G))
        added = torch.einsum("slgrp,slgn->sgrpn", values, a.B[t].to(wide).where(own, 0)).flatten(1, 2)
        continues = (begin < end) & ((begin < c * L) | (begin == 0))
        finals[rows] = added + (total.T.exp()[..., None, None] * entering[c]).where(continues[:, None, None, None], 0)


def chunk_scan(a: ChunkScan, y: Tensor) -> None:
    for part in _Chunks.cover(a):
        queries, values, sums = part.tokens(a.C), part.tokens(a.x), part.scalars(a.dA_cumsum)
        scores = (queries @ part.tokens(a.B).mT * _decays(sums)).tril_()
        out = scores @ (part.scalars(a.dt)[..., None] * values)
        out += sums.exp()[..., None] * (queries @ part.states(a.prev_states).mT)
        if a.D is not None:
            out += part.skip(a.D) * values
        part.store_tokens(y, out if a.z is None else out * F.silu(part.tokens(a.z)))


def chunk_scan_backward(a: ChunkScan, dy: Tensor, *grads: Tensor) -> None:
    dB, dC, dx, ddt, ddA_cumsum, dentering, dD, dz = grads
    dskip = a.x.new_zeros(a.x.shape[2:], dtype=wide_dtype(*a))
    for part in _Chunks.cover(a):
        keys, queries, values, dout = (part.tokens(tokens) for tokens in (a.B, a.C, a.x, dy))
        sums, steps = part.scalars(a.dA_cumsum), part.scalars(a.dt)
        state, skip = part.states(a.prev_states), 0.0 if a.D is None else part.skip(a.D)
        decays, from_start = _decays(sums).tril_(), sums.exp()[..., None]
        scores, columns = queries @ keys.mT * decays, steps[..., None, :]
        carried = from_start * (queries @ state.mT)
        if a.z is not None:
            gate = part.tokens(a.z)
            sigmoid, out = gate.sigmoid(), (scores * columns) @ values + carried + skip * values
            part.store_tokens(dz, dout * out * sigmoid * (1 + gate * (1 - sigmoid)))
            dout = dout * gate * sigmoid

        pairs = dout @ values.mT
        dproducts, dcarried = pairs * decays * columns, from_start * dout
        part.store_tokens(dx, steps[..., None] * (scores.mT @ dout) + skip * dout)
        part.store_tokens(dB, dproducts.sum(2, keepdim=True).mT @ queries)
        part.store_tokens(dC, (dproducts @ keys + dcarried @ state).sum(2, keepdim=True))
        part.store_states(dentering, dcarried.mT @ queries)
        dskip += (dout * values).sum((0, 3, 4)).flatten(0, 1)

        pairs *= scores
        part.store_scalars(ddt, pairs.sum(-2))
        dspans = (pairs * columns).tril_(-1)  # the diagonal would only cancel, and leave its rounding behind
        part.store_scalars(ddA_cumsum, dspans.sum(-1) - dspans.sum(-2) + (dout * carried).sum(-1))
    if a.D is not None:
        dD.copy_(dskip if a.D.dim() == 2 else dskip.sum(-1))


def _decay(span: Tensor) -> Tensor:
    """Rounding can lift a difference of running sums above 0. Gradients pass as if there were no clamp."""
    return span.clamp(max=0).exp_()


def _decays(sums: Tensor) -> Tensor:
    """[t, s] is the decay from token s to token t, for s ≤ t."""
    return _decay(sums[..., :, None] - sums[..., None, :])


def _slices(count: int, elements_each: int) -> Iterator[slice]:
    size = max(1, MAX_ELEMENTS // max(1, elements_each))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


class _Chunks:
    """Some consecutive chunks: reads them into the inner layout and the wide dtype, and writes them back."""

    def __init__(self, chunks: slice, L: int, G: int, dtype: torch.dtype) -> None:
        self.chunks, self.L, self.G, self.dtype = chunks, L, G, dtype
        self.count, self.span = chunks.stop - chunks.start, slice(chunks.start * L, chunks.stop * L)

    @classmethod
    def cover(cls, a: Tokens | ChunkScan) -> Iterator["_Chunks"]:
        (batch, H, c, L), (G, N), P, dtype = a.dt.shape, a.B.shape[2:], a.x.shape[3], wide_dtype(*a)
        return (cls(chunks, L, G, dtype) for chunks in _slices(c, batch * H * max(L, P) * max(L, N)))

    def tokens(self, x: Tensor) -> Tensor:
        """From (batch, S, heads or groups, width), with zeros past S."""
        x = x[:, self.span].transpose(1, 2)
        padded = x.new_empty(*x.shape[:2], self.count * self.L, x.shape[3], dtype=self.dtype)
        padded[:, :, : x.shape[2]] = x
        padded[:, :, x.shape[2] :] = 0
        return self._grouped(padded.unflatten(2, (self.count, self.L)))

    def scalars(self, x: Tensor) -> Tensor:
        return self._grouped(x[:, :, self.chunks])

    def states(self, x: Tensor) -> Tensor:
        return self._grouped(x[:, self.chunks].transpose(1, 2))

    def skip(self, D: Tensor) -> Tensor:
        return self._grouped(D.reshape(1, len(D), 1, 1, -1))

    def last_sequence(self, seq_idx: Tensor) -> Tensor:
        """Which tokens are of the same sequence as their chunk's last one. Those past S repeat the last."""
        t = torch.arange(self.span.start, self.span.stop, device=seq_idx.device)
        if seq_idx.shape[1] == 0:
            seq_idx = seq_idx.new_zeros(len(seq_idx), 1)
        indices = seq_idx[:, t.clamp(max=seq_idx.shape[1] - 1)].unflatten(1, (self.count, self.L))
        return ((indices == indices[..., -1:]) & (indices >= 0))[:, None, None, :, :, None]

    def store_tokens(self, target: Tensor, x: Tensor) -> None:
        target = target[:, self.span]
        target.copy_(x.flatten(3, 4).flatten(1, 2).transpose(1, 2)[:, : target.shape[1]])

    def store_scalars(self, target: Tensor, x: Tensor) -> None:
        target[:, :, self.chunks] = x.flatten(1, 2)

    def store_states(self, target: Tensor, x: Tensor) -> None:
        target[:, self.chunks] = x.flatten(1, 2).transpose(1, 2)

    def _grouped(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).contiguous().unflatten(1, (self.G, x.shape[1] // self.G))
