"""Every read and write of a Mamba-3 state in vLLM's cache: a prefill, one token, and a draft.

Nothing here reads a tensor on the host, so a CUDA graph can capture it. Slots are numbered as vLLM numbers them: slot 0
is padding, and belongs to no sequence.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.scan.api import Pools, ScanArgs, State, run_in_pools
from ..ops.step.api import step_scan

WORD = torch.int64  # a page is opaque to vLLM, and moves fastest in wide elements
_ALIGNMENT = 16  # bytes: the step's kernel needs that of each field


class Pool(NamedTuple):
    """A layer's states. One page holds the fields of one state, one after another."""

    pages: Tensor  # (slots, words), with any stride between the pages
    like: State  # one state, on the meta device

    def fields(self) -> State:
        """Views of the pages from slot 1 on. So a slot less 1 is an index of the package's, with −1 for padding."""
        parts = self.pages[1:].split([_words(x) for x in self.like], dim=1)
        views = (part.view(x.dtype)[:, : x.numel()] for part, x in zip(parts, self.like, strict=True))
        return State(*(view.view(len(view), *x.shape[1:]) for view, x in zip(views, self.like, strict=True)))


def page_words(like: State) -> int:
    return sum(map(_words, like))


def prefill(args: ScanArgs, backend: str, pool: Pool, slots: Tensor, has_state: Tensor) -> Tensor:
    """n packed sequences, each in its one of `slots` (n,). Returns y (tokens, H, P).

    A sequence starts from zeros where `has_state` (n,) is false, whatever its slot holds.
    """
    pool.pages.index_fill_(0, torch.where(has_state, 0, slots).long(), 0)
    fields = pool.fields()
    return run_in_pools(args, backend, False, Pools(fields, fields, slots - 1))[0][0]


def step(args: ScanArgs, backend: str, pool: Pool, slots: Tensor) -> Tensor:
    """A batch of n sequences of one token, each in its one of `slots` (n,). Returns y (n, H, P)."""
    return step_scan(args, backend, pool.fields(), slots - 1)


def draft(args: ScanArgs, backend: str, pool: Pool, slots: Tensor, accepted: Tensor) -> Tensor:
    """n packed sequences of up to J tokens, any prefix of which may turn out right. Returns y (tokens, H, P).

    Sequence i starts from the state in slots[i, accepted[i] − 1], with `slots` (n, J) and `accepted` (n,). The state
    after its token j goes to slots[i, j]. The tokens past the last offset are padding, and their y is zero.
    """
    assert args.cu_seqlens is not None
    (_, S, H, P), offsets, slots = args.v.shape, args.cu_seqlens.long(), slots.long()
    tokens = offsets[:-1, None] + torch.arange(slots.shape[1], device=slots.device)  # (n, J)
    live = tokens < offsets[1:, None]
    first = slots.gather(1, (accepted.long()[:, None] - 1).clamp(min=0))
    sources, targets = torch.cat((first, slots[:, :-1]), dim=1) * live, slots * live

    fields, indices, rows, ys = pool.fields(), targets - 1, tokens * live, []
    batch = _on_tokens(args._replace(cu_seqlens=None), lambda x: x[0, rows])
    for j in range(slots.shape[1]):
        # A step updates a slot in place, so the state moves first. Padding copies slot 0 onto itself.
        pool.pages.index_copy_(0, targets[:, j], pool.pages.index_select(0, sources[:, j]))
        token = _on_tokens(batch, partial(torch.narrow, dim=1, start=j, length=1))
        ys.append(step_scan(token, backend, fields, indices[:, j]))
    y = args.v.new_zeros(S + 1, H, P)  # the last row takes what belongs to no token
    return y.index_copy_(0, torch.where(live, tokens, S).flatten(), torch.stack(ys, dim=1).flatten(0, 1))[:S]


def _on_tokens(a: ScanArgs, f: Callable[[Tensor], Tensor]) -> ScanArgs:
    """Applies f to each operand that varies by token, seen as (B, S, ...)."""
    assert a.z is not None
    vectors = a._replace(q=f(a.q), k=f(a.k), v=f(a.v), z=f(a.z), angles=f(a.angles))
    return vectors._replace(adt=f(a.adt.mT).mT, dt=f(a.dt.mT).mT, trap=f(a.trap.mT).mT)


def _words(field: Tensor) -> int:
    return (field.nbytes + -field.nbytes % _ALIGNMENT) // WORD.itemsize
