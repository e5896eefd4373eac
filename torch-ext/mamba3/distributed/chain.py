"""What passes between the pieces of a sequence: states forward, and their gradients back.

Every rank gets every piece's summary in one collective, and adds up those that concern it. Only the pieces that have
tokens are links of the chain; an axis `m` counts them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.scan.state import State
from .algebra import entering, masked, rotated
from .pieces import Pieces


class Summary(NamedTuple):
    """One piece of every batch row."""

    state: State  # that its last sequence leaves. If that one began earlier, its tokens here start from zeros
    level: Tensor  # (B, H), the sum of adt
    owed: Tensor  # (B, H), (1 − λ) dt of its first token
    ids: Tensor | None  # (B, 3) int64: seq_idx at its two ends, and whether it changes in between


class Chain(NamedTuple):
    """What backward needs of the summaries."""

    pieces: Pieces
    level: Tensor  # (m, B, H)
    owed: Tensor  # (m, B, H)
    joins: Tensor  # (m, B) bool: the piece's first sequence is the last of the one before
    unbroken: Tensor  # (m, B) bool: the piece has one sequence


def pass_forward(pieces: Pieces, own: Summary, mimo_v: Tensor | None, interleaved: bool) -> tuple[Chain, State | None]:
    """The chain, and the state that reaches this piece: None for the first, zeros where a sequence starts."""
    *fields, level, owed = _gather(pieces, (*own.state, own.level, own.owed))
    joins, unbroken = level.new_ones(2, *level.shape[:2], dtype=torch.bool)
    if own.ids is not None:
        (ids,) = _gather(pieces, (own.ids,))
        first, last, broken = ids.unbind(-1)
        joins, unbroken = first == last.roll(1, dims=0), broken == 0
    joins[:1] = False
    chain = Chain(pieces, level.clone(), owed.clone(), joins, unbroken)  # a view would hold all the states
    link = pieces.link
    if not link:
        return chain, None

    reaches, weights = _paths(joins[1 : link + 1].flip(0), unbroken[1:link].flip(0), level[1:link].flip(0))
    reaches, weights, states = reaches.flip(0), weights.flip(0), State(*(x[:link] for x in fields))
    angles = masked(reaches, states.angle)
    states = rotated(states, (angles.cumsum(0) - angles) % math.tau, interleaved)
    # This piece's scan adds what its own first token owes.
    owed = torch.cat((owed[1:link], torch.zeros_like(owed[:1])))
    ssm = masked(reaches, weights[..., None, None] * entering(states, owed, mimo_v)).sum(0)
    k, v = masked(reaches[-1], states.k[-1]), masked(reaches[-1], states.v[-1])
    return chain, State(angles.sum(0) % math.tau, ssm, k, v)


def pass_back(chain: Chain, dssm: Tensor, dangle: Tensor) -> tuple[Tensor, Tensor] | None:
    """From what each piece's own results give to the state that enters it, the total for the piece after this one.

    `dssm` is the gradient of `algebra.entering`, and `dangle` that of a rotation of the whole state.
    """
    dssms, dangles = _gather(chain.pieces, (dssm, dangle))
    link = chain.pieces.link
    if link is None or link + 1 == len(dssms):
        return None
    after = link + 1
    reaches, weights = _paths(chain.joins[after:], chain.unbroken[after:-1], chain.level[after:-1])
    return masked(reaches, weights[..., None, None] * dssms[after:]).sum(0), masked(reaches, dangles[after:]).sum(0)


def _paths(joins: Tensor, unbroken: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
    """Going from piece to piece: whether one sequence still runs, and the decay of the pieces passed through."""
    passed = torch.cat((joins[:1], joins[1:] & unbroken))
    return passed.cummin(0).values, torch.cat((level.new_zeros(1, *level.shape[1:]), level)).cumsum(0).exp()


def _gather(pieces: Pieces, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors of one dtype, in one collective, from the ranks that have tokens."""
    everyone = pieces.gather(torch.cat([x.flatten() for x in tensors]))
    if not all(pieces.lengths):
        rows = [row for row, length in zip(everyone.split(1), pieces.lengths, strict=True) if length]
        everyone = torch.cat([everyone[:0], *rows])
    parts = everyone.split([x.numel() for x in tensors], dim=1)
    return [part.view(len(everyone), *x.shape) for part, x in zip(parts, tensors, strict=True)]
