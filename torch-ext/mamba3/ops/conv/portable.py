"""The convolution in PyTorch, in float32 or more. It reads nothing on the host."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from ..pools import portable as pools
from ..step.invariant import sigmoid
from .args import Conv, Update


def forward(c: Conv, out: Tensor) -> None:
    total = _convolved(c, _history(c), _same_sequence(c))
    out.copy_(_masked(_real(c), silu(total) if c.silu else total))


def backward(c: Conv, dout: Tensor, grads: Sequence[Tensor | None]) -> None:
    history, masks = _history(c), _same_sequence(c)
    S, W = c.x.shape[2], c.weight.shape[1]
    dtotal = dout.to(history.dtype).contiguous()  # so that the bits do not depend on the strides
    if c.silu:
        dtotal = torch.ops.aten.silu_backward(dtotal, _convolved(c, history, masks))
    dtotal = _masked(_real(c), dtotal)
    dhistory, dweight = torch.zeros_like(history), []
    for j, mask in enumerate(masks):
        dhistory[..., j : j + S] += _masked(mask, c.weight[:, j, None].to(history.dtype) * dtotal)
        dweight.append(_masked(mask, history[..., j : j + S] * dtotal).sum((0, 2)))
    values = dhistory[..., W - 1 :], torch.stack(dweight, dim=1), dtotal.sum((0, 2)), dhistory[..., : W - 1]
    for grad, value in zip(grads, values, strict=True):
        if grad is not None:
            grad.copy_(value)


def update(u: Update, out: Tensor) -> None:
    """A sequence's bits do not depend on its batch."""
    (slots, _, L), S, W = u.state.shape, u.x.shape[2], u.weight.shape[1]
    u = u._replace(indices=pools.without_null(u.indices, u.null_index, u.state))
    (state,) = [u.state] if u.indices is None else pools.take([u.state], u.indices, slots)
    if u.lengths is not None:
        state = _rotated(state, u.lengths)
    c = Conv(u.x, u.weight, u.bias, state[..., L - (W - 1) :], None, u.silu, True)
    total = _convolved(c, _history(c), _same_sequence(c))
    y = total * sigmoid(total) if u.silu else total
    out.copy_(y if u.indices is None else pools.without_padding(y, u.indices, slots, None))
    state = torch.cat((state, u.x.to(state.dtype)), dim=2)[..., S:]
    pools.put([u.state], u.indices, slots, [state if u.lengths is None else _rotated(state, -(u.lengths.long() + S))])


def draft(u: Update, cu_seqlens: Tensor | None, num_accepted: Tensor | None, out: Tensor) -> None:
    """Packed sequences become rows of equal length."""
    slots = pools.without_null(u.indices, u.null_index, u.state)
    assert slots is not None
    (size, _, L), (n, J), S, W = u.state.shape, slots.shape, u.x.shape[2], u.weight.shape[1]
    first = slots[:, 0] if num_accepted is None else slots.gather(1, num_accepted.long().clamp(1, J)[:, None] - 1)[:, 0]
    order = torch.arange(min(J, S), device=slots.device)
    x, live = u.x, ((first >= 0) & (first < size))[:, None].expand(n, len(order))
    if cu_seqlens is not None:
        offsets = cu_seqlens.long().clamp(0, S)
        tokens = offsets[:-1, None] + order
        live = live & (tokens < offsets[1:, None])
        x = u.x[0].mT[tokens.clamp(max=S - 1)].mT
    (state,) = pools.take([u.state], first, size)
    c = Conv(x, u.weight, u.bias, state[..., L - (W - 1) :], None, u.silu, True)
    total = _convolved(c, _history(c), _same_sequence(c))
    y = torch.where(live[:, None], total * sigmoid(total) if u.silu else total, 0)
    if cu_seqlens is not None:
        targets = torch.where(live, tokens, S).flatten()
        y = y.new_zeros(S + 1, y.shape[1]).index_copy_(0, targets, y.mT.flatten(0, 1))[None, :S].mT
    out.copy_(y)
    history = torch.cat((state, x.to(state.dtype)), dim=2)
    for j in range(len(order)):
        pools.put([u.state], torch.where(live[:, j], slots[:, j], -1), size, [history[..., j + 1 : j + 1 + L]])


def final_states(c: Conv) -> Tensor:
    """The last W - 1 inputs of each row's last sequence, with zeros before its start and for padding.

    Autograd differentiates it.
    """
    (batch, C, _), kept = c.x.shape, c.weight.shape[1] - 1
    if kept == 0:
        return c.x.new_empty(batch, C, 0)
    earlier = c.x.new_zeros(batch, C, kept) if c.initial is None else c.initial.to(c.x.dtype)
    states = torch.cat((earlier.mT, c.x[..., -kept:].mT), dim=1)[:, -kept:]
    if c.seq_idx is not None:
        ids = c.seq_idx[:, -kept:]
        closes = torch.cat((ids[:, :-1] != ids[:, 1:], ids[:, -1:] < 0), dim=1)
        closes = pad(closes, (kept - closes.shape[1], 0))
        states = torch.where(closes.flip(1).cumsum(1).flip(1)[..., None] == 0, states, 0)
    return states.contiguous().mT


def _history(c: Conv) -> Tensor:
    """x behind the W - 1 tokens before it: column j of the weight meets history[..., j : j + S]."""
    x = c.x.to(torch.promote_types(c.x.dtype, torch.float32)).contiguous()
    return pad(x, (c.weight.shape[1] - 1, 0)) if c.initial is None else torch.cat((c.initial.to(x.dtype), x), dim=2)


def _real(c: Conv) -> Tensor | None:
    """(batch, 1, S): whether the token is no padding. None is all."""
    return None if c.seq_idx is None else c.seq_idx[:, None] >= 0


def _same_sequence(c: Conv) -> list[Tensor | None]:
    """For each column of the weight, (batch, 1, S): whether its token is in the present one's sequence.

    None is all. Padding is in no sequence.
    """
    S, W = c.x.shape[2], c.weight.shape[1]
    if c.seq_idx is None or S == 0:
        return [None] * W
    sequence = pad((c.seq_idx[:, 1:] != c.seq_idx[:, :-1]).cumsum(1), (W, 0))[:, None]
    present = sequence[..., W - 1 :].masked_fill(c.seq_idx[:, None] < 0, -1)
    return [sequence[..., j : j + S] == present for j in range(W)]


def _convolved(c: Conv, history: Tensor, masks: Sequence[Tensor | None]) -> Tensor:
    S, weight = c.x.shape[2], c.weight.to(history.dtype)
    total = history.new_zeros(()) if c.bias is None else c.bias.to(history.dtype)[:, None]
    for j, mask in enumerate(masks):
        total = total + _masked(mask, weight[:, j, None] * history[..., j : j + S])
    return total


def _masked(mask: Tensor | None, x: Tensor) -> Tensor:
    """A selection and not a product, so that a NaN stays in its sequence."""
    return x if mask is None else torch.where(mask, x, 0)


def _rotated(ring: Tensor, start: Tensor) -> Tensor:
    """Each row's columns, rotated so that `start` comes first."""
    L = ring.shape[2]
    columns = (start[:, None].long() + torch.arange(L, device=ring.device)) % max(L, 1)
    return ring.gather(2, columns[:, None].expand(ring.shape))
