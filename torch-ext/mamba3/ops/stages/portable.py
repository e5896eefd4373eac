"""The stages in PyTorch, for float64 and for devices without Triton. Each writes into its last arguments.

Inside, a tensor's axes are (batch, G, heads of a group or 1, chunks, ...), so that B and C broadcast over the heads.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.precision import wide_dtype
from ..scan.checks import check_offsets

MAX_ELEMENTS = 2**22  # elements in the largest temporary of one round, which bounds the memory whatever S is


def chunk_cumsum(
    dt: Tensor,
    A: Tensor,
    dt_bias: Tensor | None,
    L: int,
    softplus: bool,
    low: float,
    high: float,
    dA_cumsum: Tensor,
    steps: Tensor,
) -> None:
    S, dt = dt.shape[1], dt.to(steps.dtype)
    if dt_bias is not None:
        dt = dt + dt_bias
    if softplus:
        dt = F.softplus(dt, threshold=40)  # from 40 on it is the identity in float64 too
    steps.flatten(2)[..., :S] = dt.clamp(low, high).mT
    steps.flatten(2)[..., S:] = 0
    torch.cumsum(steps.nan_to_num(0, 0, 0) * A[:, None, None], dim=-1, out=dA_cumsum)


def chunk_state(
    B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor, seq_idx: Tensor | None, dtype: object, states: Tensor
) -> None:
    for part in _Chunks.cover(B, x, dt, wide_dtype(B, x, dt, dA_cumsum)):
        keys, sums = part.tokens(B), part.scalars(dA_cumsum)
        values = part.tokens(x) * (_decay(sums[..., -1:] - sums) * part.scalars(dt))[..., None]
        if seq_idx is not None:
            own = part.last_sequence(seq_idx)
            keys, values = keys.where(own, 0), values.where(own, 0)
        part.store_states(states, values.mT @ keys)


def chunk_state_backward(B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor, dstates: Tensor, *grads: Tensor) -> None:
    dB, dx, ddt, ddA_cumsum = grads
    for part in _Chunks.cover(B, x, dt, wide_dtype(B, x, dt, dA_cumsum)):
        values, dstate, sums, steps = part.tokens(x), part.states(dstates), part.scalars(dA_cumsum), part.scalars(dt)
        decays = _decay(sums[..., -1:] - sums)
        weights = (decays * steps)[..., None]
        read = part.tokens(B) @ dstate.mT
        part.store_tokens(dx, weights * read)
        part.store_tokens(dB, (weights * values @ dstate).sum(2, keepdim=True))
        dsteps = decays * (read * values).sum(-1)
        part.store_scalars(ddt, dsteps)
        part.store_scalars(ddA_cumsum, sums_gradient(dsteps * steps))


def sums_gradient(dspans: Tensor) -> Tensor:
    """From the gradient of sums[..., -1:] − sums to that of sums. The last span is 0 whatever the sums are."""
    dspans = dspans[..., :-1]
    return torch.cat((-dspans, dspans.sum(-1, keepdim=True)), dim=-1)


def state_passing(
    states: Tensor,
    sums: Tensor,
    initial: Tensor | None,
    seq_idx: Tensor | None,
    L: int,
    dtype: object,
    entering: Tensor,
    final: Tensor,
) -> None:
    state = torch.zeros_like(final) if initial is None else initial.to(final.dtype)
    decays = sums.to(final.dtype).exp()
    for c in range(states.shape[1]):
        entering[:, c] = state
        state = decays[:, :, c, None] * state
        if seq_idx is not None:
            before, last = (seq_idx[:, max(min(end, seq_idx.shape[1]) - 1, 0)] for end in (c * L, c * L + L))
            state = state.where((before == last)[:, None, None], 0)
        state += states[:, c]
    final.copy_(state)


def state_passing_backward(entering: Tensor, sums: Tensor, dentering: Tensor, dfinal: Tensor, *grads: Tensor) -> None:
    dstates, dsums, dinitial = grads
    decays, dstate = sums.to(dfinal.dtype).exp(), dfinal
    for c in reversed(range(entering.shape[1])):
        dstates[:, c] = dstate
        dstate = decays[:, :, c, None] * dstate
        dsums[:, :, c] = (dstate * entering[:, c]).sum(-1)
        dstate += dentering[:, c]
    dinitial.copy_(dstate)


def chunk_state_varlen(
    B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor, cu_seqlens: Tensor, entering: Tensor, finals: Tensor
) -> None:
    (S, H, P), (_, G, N), L = x.shape, B.shape, dt.shape[2]
    if cu_seqlens.is_cpu:
        check_offsets(cu_seqlens, S)
    if S == 0:
        finals.zero_()
        return
    wide, offsets = wide_dtype(B, x, dt, dA_cumsum, entering), cu_seqlens.long().clamp(0, S)
    for rows in _slices(len(finals), H * max(L * P, L * N, P * N)):
        begin, end = offsets[:-1][rows], offsets[1:][rows]
        last = (end - 1).clamp(min=0)
        c = last // L
        t = c[:, None] * L + torch.arange(L, device=x.device)
        own = ((t >= begin[:, None]) & (t < end[:, None]))[..., None, None]  # (n, L, 1, 1)
        t = t.clamp(max=S - 1)

        total = dA_cumsum[:, c, last % L].to(wide)  # (H, n)
        weights = _decay(total[..., None] - dA_cumsum[:, c]) * dt[:, c]
        values = (x[t] * weights.permute(1, 2, 0)[..., None]).where(own, 0).unflatten(2, (G, H // G))
        added = torch.einsum("slgrp,slgn->sgrpn", values, B[t].to(wide).where(own, 0)).flatten(1, 2)
        continues = (begin < end) & ((begin < c * L) | (begin == 0))
        finals[rows] = added + (total.T.exp()[..., None, None] * entering[c]).where(continues[:, None, None, None], 0)


def chunk_scan(
    B: Tensor,
    C: Tensor,
    x: Tensor,
    dt: Tensor,
    dA_cumsum: Tensor,
    entering: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    y: Tensor,
) -> None:
    for part in _Chunks.cover(B, x, dt, wide_dtype(B, C, x, dt, dA_cumsum, entering, D, z)):
        queries, values, sums = part.tokens(C), part.tokens(x), part.scalars(dA_cumsum)
        scores = (queries @ part.tokens(B).mT * _decays(sums)).tril_()
        out = scores @ (part.scalars(dt)[..., None] * values)
        out += sums.exp()[..., None] * (queries @ part.states(entering).mT)
        if D is not None:
            out += part.skip(D) * values
        part.store_tokens(y, out if z is None else out * F.silu(part.tokens(z)))


def chunk_scan_backward(
    B: Tensor,
    C: Tensor,
    x: Tensor,
    dt: Tensor,
    dA_cumsum: Tensor,
    entering: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dy: Tensor,
    *grads: Tensor,
) -> None:
    dB, dC, dx, ddt, ddA_cumsum, dentering, dD, dz = grads
    wide = wide_dtype(B, C, x, dt, dA_cumsum, entering, D, z)
    dskip = x.new_zeros(x.shape[2:], dtype=wide)
    for part in _Chunks.cover(B, x, dt, wide):
        keys, queries, values, dout = (part.tokens(tokens) for tokens in (B, C, x, dy))
        sums, steps = part.scalars(dA_cumsum), part.scalars(dt)
        state, skip = part.states(entering), 0.0 if D is None else part.skip(D)
        decays, from_start = _decays(sums).tril_(), sums.exp()[..., None]
        scores, columns = queries @ keys.mT * decays, steps[..., None, :]
        carried = from_start * (queries @ state.mT)
        if z is not None:
            gate = part.tokens(z)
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
    if D is not None:
        dD.copy_(dskip if D.dim() == 2 else dskip.sum(-1))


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
    def cover(cls, B: Tensor, x: Tensor, dt: Tensor, dtype: torch.dtype) -> Iterator["_Chunks"]:
        (batch, H, c, L), (G, N), P = dt.shape, B.shape[2:], x.shape[3]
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
