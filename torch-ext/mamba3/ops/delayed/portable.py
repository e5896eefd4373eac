"""A pool with delayed writes in PyTorch. It keeps the kernels' pages and marks, and reads nothing on the host."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from ..pools import portable as pools
from ..scan.state import State
from ..step.portable import rotate
from .args import Place, Tokens
from .pages import MARK_WORDS, Layout, Page, load_ssm, store_ssm


def take(place: Place, layout: Layout, n: int) -> State:
    slots = _slots(place, n)
    pages, marks = pools.take(place.pool, slots, len(place.pages))
    page, (start, count, _, _) = Page.of(pages, layout), _fields(marks, layout)
    with torch.autocast(pages.device.type, enabled=False):
        ring = _Ring(page, start, count)
        ssm = ring.folded(load_ssm(page, layout), count - 1, page.mimo_v, closed=False)
    k, v = ring.last(ring.keys).transpose(1, 2), ring.last(ring.values)
    return State(*(x.contiguous() for x in (ring.last(ring.angles), ssm, k.to(layout.dtype), v.to(layout.dtype))))


def put(place: Place, layout: Layout, ssm: Tensor, angle: Tensor | None, k: Tensor | None, v: Tensor | None) -> None:
    """The state's last token becomes the ring's one entry, which decays nothing and has added its own share already."""
    n, H = ssm.shape[:2]
    pages, marks = place.pages.new_zeros(n, H, layout.words), place.marks.new_zeros(n, H, MARK_WORDS)
    page, marks[..., 1] = Page.of(pages, layout), 1
    store_ssm(page, layout, ssm)
    if angle is not None and k is not None and v is not None:
        page.angles[:, :, 0], page.keys[:, :, 0, : layout.R], page.values[:, :, 0] = angle, k.transpose(1, 2), v
    pools.put(place.pool, _slots(place, n), len(place.pages), (pages, marks))


def accept(place: Place, layout: Layout) -> None:
    assert place.num_accepted is not None
    slots = _slots(place, len(place.num_accepted))
    start, count, writes = _accepted(place, layout, slots)
    marks = torch.stack((start, count, torch.zeros_like(count), writes), dim=2)
    pools.put([place.marks], slots, len(place.marks), [marks])


def step(tokens: Tokens, place: Place, layout: Layout) -> Tensor:
    """y (B, S, H, P). Packed sequences become rows of equal length, with zeros past their ends."""
    (B, S), device = tokens.v.shape[:2], tokens.v.device
    if place.cu_seqlens is None:
        return _step_rows(tokens, place, layout, torch.full((B,), S, device=device)).to(tokens.v.dtype).contiguous()
    offsets, longest = place.cu_seqlens.long().clamp(0, S), min(S, place.most_tokens(layout))
    sources, lengths = offsets[:-1, None] + torch.arange(longest, device=device), offsets.diff().clamp(0, longest)
    sources = torch.where(sources < (offsets[:-1] + lengths)[:, None], sources, S)

    def unpacked(x: Tensor) -> Tensor:
        return torch.cat((x[0], torch.zeros_like(x[0, :1])))[sources]

    given: dict[str, Any] = {name: x for name, x in tokens._asdict().items() if x is not None}
    rows: dict[str, Any] = {name: unpacked(given[name]) for name in ("q", "k", "v", "z", "angles") if name in given}
    rows |= {name: unpacked(given[name].mT).mT for name in ("adt", "dt", "trap") if name in given}
    y = _step_rows(tokens._replace(**rows), place, layout, lengths).flatten(0, 1).to(tokens.v.dtype)
    return y.new_zeros(S + 1, *y.shape[1:]).index_copy_(0, sources.flatten(), y)[None, :S]


def _step_rows(tokens: Tokens, place: Place, layout: Layout, lengths: Tensor) -> Tensor:
    size, slots = len(place.pages), _slots(place, len(lengths))
    (pages,), (start, count, writes) = pools.take([place.pages], slots, size), _accepted(place, layout, slots)
    page, lengths = Page.of(pages, layout), lengths[:, None]
    page.mimo_v[:] = torch.where(lengths[..., None, None] > 0, _or_ones(tokens.mimo_v, page.mimo_v), page.mimo_v)
    with torch.autocast(pages.device.type, enabled=False):
        # All entries but the last go into the state, if the ring has no room. Otherwise no bit of it changes.
        full, ssm = count + lengths > layout.window + 1, load_ssm(page, layout)
        folded = _Ring(page, start, count).folded(ssm, count - 2, page.mimo_v, closed=True)
        store_ssm(page, layout, torch.where(full[..., None, None], folded, ssm), writes)
        start = torch.where(full, (start + count - 1) % (layout.window + 1), start)
        count, writes = torch.where(full, 1, count), writes + full
        Q = _append(tokens, page, layout, start, count, lengths)
        y = _outputs(tokens, Q, load_ssm(page, layout), _Ring(page, start, count + lengths), count, page.mimo_v)

    pools.put([place.pages], slots, size, [pages])
    if place.indices is None or place.indices.dim() == 1:
        marks = torch.stack((start, count + lengths, lengths.expand_as(count), writes), dim=2)
        pools.put([place.marks], slots, size, [marks])
    else:
        for j in range(Q.shape[2]):
            targets = torch.where((j < lengths[:, 0]) & (slots >= 0), _live(place, place.indices[:, j]), -1)
            marks = torch.stack((start, count + j + 1, torch.zeros_like(count), writes), dim=2)
            pools.put([place.marks], targets, size, [marks])
    return pools.without_padding(y, slots, size, None)


def _append(tokens: Tokens, page: Page, layout: Layout, start: Tensor, count: Tensor, lengths: Tensor) -> Tensor:
    """Writes the tokens' entries into the page. Returns their queries, (n, H, T, R, N)."""
    t, H = tokens, tokens.v.shape[2]
    dt = t.dt.float() if t.dt_bias is None else t.dt.float() + t.dt_bias.float()[:, None]
    dt = (softplus(dt) if t.dt_softplus else dt).clamp(t.dt_lowest, t.dt_highest)
    adt = t.adt.float() if t.adt is not None else _or_ones(t.A, dt[0, :, 0])[:, None] * dt
    trap = torch.full_like(dt, math.inf) if t.trap is None else t.trap.float()
    rates = dt.new_zeros(*dt.shape, 0) if t.angles is None else t.angles.float().transpose(1, 2).tanh()
    before = _Ring(page, start, count)
    theta = (before.last(before.angles)[:, :, None] + (math.pi * rates * dt[..., None]).cumsum(2)) % math.tau

    def turned(x: Tensor, bias: Tensor | None) -> Tensor:
        x = x.to(layout.dtype).float().permute(0, 3, 1, 2, 4).repeat_interleave(H // x.shape[3], dim=1)
        x = x if bias is None else x + bias.float()[:, None]
        return rotate(x.flatten(1, 2), theta.flatten(1, 2), t.interleaved).view(x.shape) if layout.Na else x

    C = layout.window + 1
    token = (torch.arange(C, device=dt.device) - (start + count)[..., None]) % C  # that each position would take
    scalars = torch.stack((adt, dt * trap.sigmoid(), dt * (-trap).sigmoid()), dim=3)
    keys = pad(turned(t.k, t.k_bias), (0, 0, 0, layout.ranks - layout.R))
    for stored, new in zip(page.ring, (keys, t.v.transpose(1, 2), theta, scalars), strict=True):
        chosen = _entries(new.to(stored.dtype), token.clamp(max=new.shape[2] - 1))
        stored.copy_(torch.where(_like(token < lengths[..., None], stored), chosen, stored))
    return turned(t.q, t.q_bias)


def _outputs(t: Tokens, Q: Tensor, ssm: Tensor, ring: "_Ring", count: Tensor, mimo_v: Tensor) -> Tensor:
    """(n, T, H, P) in float32. `ring` has the tokens, after `count` entries."""
    by_token = [ring.weights(count + i, closed=False) for i in range(Q.shape[2])]
    weights, decay = (torch.stack(x, dim=2) for x in zip(*by_token, strict=True))
    scores = torch.einsum("bhtqn,bhjrn->bhtqjr", Q, ring.keys) * weights[:, :, :, None, :, None]
    Y = torch.einsum("bhtqjr,bhjrp->bhtqp", scores, ring.values[:, :, :, None] * mimo_v[:, :, None])
    Y = Y + decay[..., None, None] * torch.einsum("bhtqn,bhpn->bhtqp", Q, ssm)

    def by_rank(x: Tensor, mimo: Tensor | None) -> Tensor:
        x = x.to(t.v.dtype).float().transpose(1, 2)[:, :, :, None]
        return x if mimo is None else x * mimo.float()[:, None]

    if t.D is not None:
        Y = Y + t.D.float().reshape(len(t.D), 1, 1, -1) * by_rank(t.v, t.mimo_v)
    if t.norm_weight is not None:
        Y = Y * (Y.square().mean(4, keepdim=True) + t.norm_eps).rsqrt() * t.norm_weight.float()[:, None, None]
    if t.z is not None:
        Y = Y * silu(by_rank(t.z, t.mimo_z))
    return (Y if t.mimo_o is None else Y * t.mimo_o.float()[:, None]).sum(3).transpose(1, 2)


class _Ring:
    """The entries in float32 and in order, with zeros past `count` (n, H), whatever the page holds there."""

    def __init__(self, page: Page, start: Tensor, count: Tensor) -> None:
        self.count, self.order = count, torch.arange(page.keys.shape[2], device=count.device)
        positions, live = (start[..., None] + self.order) % len(self.order), self.order < count[..., None]
        self.keys, self.values, self.angles, self.scalars = (
            torch.where(_like(live, x), _entries(x, positions).float(), 0) for x in page.ring
        )
        self.keys = self.keys[:, :, :, : page.mimo_v.shape[2]]

    def last(self, x: Tensor) -> Tensor:
        return _entries(x, (self.count - 1).clamp(min=0)[..., None])[:, :, 0]

    def weights(self, last: Tensor, closed: bool) -> tuple[Tensor, Tensor]:
        """What each entry (n, H, C) and the state (n, H) count for after entry `last`.

        With `closed`, that entry also gets what its successor adds for it.
        """
        (adt, now, late), last = self.scalars.unbind(3), last[..., None]
        decay = pad(torch.where(self.order <= last, adt, 0), (0, 1)).flip(2).cumsum(2).flip(2).exp()
        weight = now + torch.where(self.order < last + closed, pad(late[..., 1:], (0, 1)), 0)
        return torch.where(self.order <= last, decay[..., 1:] * weight, 0), decay[..., 0]

    def folded(self, ssm: Tensor, last: Tensor, mimo_v: Tensor, closed: bool) -> Tensor:
        weights, decay = self.weights(last, closed)
        X = (weights[..., None] * self.values)[:, :, :, None] * mimo_v[:, :, None]
        return decay[..., None, None] * ssm + torch.einsum("bhjrp,bhjrn->bhpn", X, self.keys)


def _accepted(place: Place, layout: Layout, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """start, count and writes, (n, H) each, once the last draft is settled."""
    accepted, indices = place.num_accepted, place.indices
    if accepted is not None and indices is not None and indices.dim() == 2:
        chosen = _live(place, indices.gather(1, accepted.long().clamp(1, indices.shape[1])[:, None] - 1)[:, 0])
        slots, accepted = torch.where(chosen >= 0, chosen, slots), None
    start, count, drafted, writes = _fields(pools.take([place.marks], slots, len(place.marks))[0], layout)
    return start, count if accepted is None else count - (drafted - accepted.clamp(min=0)[:, None]).clamp(min=0), writes


def _fields(marks: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Whatever the marks hold, the results name entries inside the ring."""
    start, count, drafted, writes = marks.long().unbind(2)
    count = count.clamp(0, layout.window + 1)
    return start.clamp(0, layout.window), count, drafted.clamp(min=0).minimum(count), writes


def _slots(place: Place, n: int) -> Tensor:
    """Those of the pages, with −1 for padding."""
    if place.indices is None:
        return _live(place, torch.arange(n, device=place.pages.device))
    return _live(place, place.indices if place.indices.dim() == 1 else place.indices[:, 0])


def _live(place: Place, indices: Tensor) -> Tensor:
    return torch.where((indices >= 0) & (indices < len(place.pages)) & (indices != place.null_index), indices, -1)


def _entries(x: Tensor, positions: Tensor) -> Tensor:
    """x (n, H, C, ...) at `positions` (n, H, any) of its third axis."""
    return x.gather(2, _like(positions, x).expand(*positions.shape, *x.shape[3:]))


def _like(x: Tensor, other: Tensor) -> Tensor:
    return x.view(*x.shape, *(1,) * (other.dim() - x.dim()))


def _or_ones(x: Tensor | None, like: Tensor) -> Tensor:
    return torch.ones_like(like) if x is None else x.float()
