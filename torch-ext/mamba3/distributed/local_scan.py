"""One rank's part in a split scan: its summary, the ordinary scan from the state that reaches it, and the way back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.op import needs_gradient
from .._runtime.precision import wide_dtype
from ..ops.scan import backends, operators
from ..ops.scan.args import ScanArgs, starting_from, state_layout
from ..ops.scan.state import State
from . import algebra, chain
from .algebra import masked
from .pieces import Pieces

_TENSORS = ScanArgs._fields.index("interleaved")


def scan(args: ScanArgs, backend: str, return_state: bool, pieces: Pieces) -> tuple[Tensor, State | None]:
    """`args` is checked, and has this rank's tokens, the whole sequence's `cu_seqlens` and its initial state."""
    rows = _Rows(args, pieces, return_state)
    local = starting_from(args, (None,) * 4)._replace(cu_seqlens=None, seq_idx=rows.seq_idx)
    with torch.no_grad():
        summary = _summarise(local, backend, args.initial, rows, pieces)
        links, handed = chain.pass_forward(pieces, summary, _widened(args.mimo_v, summary.level), args.interleaved)

    main = local if rows.cu_seqlens is None else local._replace(cu_seqlens=rows.cu_seqlens, seq_idx=None)
    initial = rows.start(args.initial, handed, links)
    trains = needs_gradient(args)
    y, state = operators.run_checked(starting_from(main, initial or (None,) * 4), backend, trains or return_state)
    if state is None:
        return y, None
    if handed is not None:
        local = starting_from(local, handed)
    y, *final = _Boundary.apply((local, backend, return_state, rows, links), y, *state, *local[:_TENSORS])
    return y, State(*final) if return_state else None


class _Rows:
    """Which rows of a state are this piece's first and last sequence, and which end here.

    Sequences get rows of their own only where the caller gives or wants them. Otherwise a batch row has one, as with
    `seq_idx`, whose first sequence takes it and whose last leaves it.
    """

    def __init__(self, args: ScanArgs, pieces: Pieces, return_state: bool) -> None:
        B, S = args.v.shape[:2]
        device, start, link = args.v.device, pieces.start, pieces.link
        self.seq_idx, self.cu_seqlens = args.seq_idx, None
        self.first = self.last = torch.arange(B, device=device)
        # Rows without a token are handed on by rank 0.
        opens, closes = link == 0, link == pieces.link_count - 1
        self.opens, self.closes = (
            torch.full((B,), here if pieces.total else pieces.rank == 0, device=device) for here in (opens, closes)
        )
        if args.cu_seqlens is None:
            return
        offsets = args.cu_seqlens.long() - start
        tokens = torch.arange(max(S, 1), device=device)
        sequences = torch.searchsorted(offsets[1:-1].contiguous(), tokens, right=True)
        self.seq_idx = sequences[None, :S]
        if return_state or args.state_ssm is not None:
            self.cu_seqlens, self.first, self.last = offsets.clamp(0, S), sequences[:1], sequences[-1:]
            begin, end = offsets[:-1], offsets[1:]
            self.opens = torch.where(begin < end, (begin >= 0) & (begin < S), pieces.rank == 0)
            self.closes = torch.where(begin < end, (end > 0) & (end <= S), pieces.rank == 0)

    def start(self, initial: State | None, handed: State | None, links: chain.Chain) -> Sequence[Tensor] | None:
        """The state that the scan starts from. A row's gradient reaches `initial` on the one rank where it opens."""
        if initial is not None:
            initial = State(*(masked(self.opens, x) for x in initial))
        if handed is None:
            return initial
        assert links.pieces.link is not None
        rows = torch.arange(len(self.opens), device=self.opens.device)
        continues = (rows == self.first) & links.joins[links.pieces.link]
        if initial is None:
            return [masked(continues, x) for x in handed]
        return [masked(continues, x, otherwise) for x, otherwise in zip(handed, initial, strict=True)]


def _summarise(local: ScanArgs, backend: str, initial: State | None, rows: _Rows, pieces: Pieces) -> chain.Summary:
    (B, _, H, _), seq_idx, link = local.v.shape, local.seq_idx, pieces.link
    wide = wide_dtype(local.v)
    state = State(*(local.v.new_zeros(shape, dtype=wide) for shape, _ in state_layout(local)))
    if link is None:
        zeros = local.v.new_zeros(B, H, dtype=wide)
        return chain.Summary(state, zeros, zeros, None if seq_idx is None else zeros.new_zeros(B, 3, dtype=torch.long))

    ids, in_last = None, None
    if seq_idx is not None:
        runs = _runs(seq_idx)
        ids, in_last = torch.stack((seq_idx[:, 0], seq_idx[:, -1], runs[:, -1]), dim=1), runs == runs[:, -1:]
    if link + 1 < pieces.link_count:
        state = State(*(x.to(wide) for x in backends.final_state(local, backend)))
        if initial is not None:
            state = _from_initial(local, state, initial, rows, in_last)
    owed = torch.sigmoid(-local.trap[..., 0].to(wide)) * local.dt[..., 0].to(wide)
    return chain.Summary(state, local.adt.sum(-1, dtype=wide), owed, ids)


def _from_initial(local: ScanArgs, state: State, initial: State, rows: _Rows, in_last: Tensor | None) -> State:
    """Adds its initial state to what the piece's last sequence leaves, if it opens here."""
    wide, opens = state.ssm.dtype, rows.opens[rows.last]
    adt, first = local.adt.to(wide), local.adt.new_zeros(*local.adt.shape[:2], 1, dtype=torch.long)
    if in_last is not None:
        adt, first = torch.where(in_last[:, None], adt, 0), first + (~in_last).sum(1)[:, None, None]
        opens = opens if rows.cu_seqlens is not None else opens & in_last[:, 0]
    before = State(*(masked(opens, x[rows.last].to(wide)) for x in initial))
    owed = torch.sigmoid(-local.trap.gather(2, first).to(wide)) * local.dt.gather(2, first).to(wide)
    ssm = algebra.entering(before, owed[..., 0], _widened(local.mimo_v, owed))
    state = algebra.rotated(state, before.angle, local.interleaved)
    return state._replace(ssm=state.ssm + adt.sum(-1).exp()[..., None, None] * ssm)


class _Boundary(torch.autograd.Function):
    """Stands behind the scan. Its backward finds what the later pieces owe to this one's final state.

    It holds every collective of the backward pass, so all ranks meet there whichever results they used.
    """

    @staticmethod
    def forward(ctx: Any, call: Any, y: Tensor, angle: Tensor, ssm: Tensor, k: Tensor, v: Tensor, *inputs: Any) -> Any:
        local, ctx.backend, ctx.return_state, ctx.rows, ctx.links = call
        ctx.options, state = local[_TENSORS:], State(angle, ssm, k, v)
        ctx.save_for_backward(*state, *inputs)
        final = [ctx.links.pieces.add_up(masked(ctx.rows.closes, x)) for x in state] if ctx.return_state else []
        return y.detach(), *final

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor, *dfinal: Tensor) -> tuple[Tensor | None, ...]:
        (angle, ssm, k, v, *inputs), rows, links = ctx.saved_tensors, ctx.rows, ctx.links
        local, wide = ScanArgs(*inputs, *ctx.options), ssm.dtype
        state = State(*(x.to(wide) for x in (angle, ssm, k, v)))
        dstate = State(*map(torch.zeros_like, state))
        if ctx.return_state:
            dstate = State(*(masked(rows.closes, links.pieces.add_up(x.to(wide))) for x in dfinal))

        own = _entering_gradient(local, ctx.backend, dy, state, dstate, rows, ctx.return_state)
        if later := chain.pass_back(links, *own):
            (dssm, dangle), after = later, links.pieces.link + 1
            last, owed = State(*(x[rows.last] for x in state)), links.owed[after]
            dk, dv = algebra.entering_backward(last, owed, _widened(local.mimo_v, owed), dssm)
            dlast = State(torch.zeros_like(dangle), dssm, dk, dv)
            dlast = dlast._replace(angle=dangle - algebra.angle_gradient(dlast, last, local.interleaved))
            for total, x in zip(dstate, dlast, strict=True):
                total[rows.last] += masked(links.joins[after], x)
        return None, dy, *dstate, *(None,) * _TENSORS


def _entering_gradient(
    local: ScanArgs, backend: str, dy: Tensor, state: State, dstate: State, rows: _Rows, state_is_used: bool
) -> tuple[Tensor, Tensor]:
    """What this piece's y, and a returned state that ends in it, give to the state that the pieces before hand it."""
    B, wide = len(dy), state.ssm.dtype
    dangle = state.angle.new_zeros(B, *state.angle.shape[1:])
    if local.state_ssm is None:
        return state.ssm.new_zeros(B, *state.ssm.shape[1:]), dangle
    dssm = backends.initial_gradient(local, backend, dy).to(wide)
    if not state_is_used:
        return dssm, dangle
    adt, leaves = local.adt.to(wide), torch.ones_like(rows.first, dtype=torch.bool)
    if local.seq_idx is not None:
        in_first = _runs(local.seq_idx) == 0
        adt, leaves = torch.where(in_first[:, None], adt, 0), leaves if rows.cu_seqlens is not None else in_first[:, -1]
    first, dfirst = (State(*(masked(leaves, x[rows.first]) for x in fields)) for fields in (state, dstate))
    return dssm + adt.sum(-1).exp()[..., None, None] * dfirst.ssm, algebra.angle_gradient(
        dfirst, first, local.interleaved
    )


def _runs(seq_idx: Tensor) -> Tensor:
    """Each token's sequence, counted from 0 in its row."""
    return seq_idx.diff(prepend=seq_idx[:, :1]).ne(0).cumsum(1)


def _widened(x: Tensor | None, like: Tensor) -> Tensor | None:
    return None if x is None else x.to(like.dtype)
