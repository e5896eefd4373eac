"""Every read and write of a state in vLLM's cache: a prefill, one token, and a draft.

Nothing here reads a tensor on the host, so a CUDA graph can capture it. Slots are numbered as vLLM numbers them: slot 0
is padding, and belongs to no sequence.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.scan.api import Pools, ScanArgs, run_in_pools
from ..ops.step.api import step_scan

WORD = torch.int64  # a page is opaque to vLLM, and moves fastest in wide elements
_ALIGNMENT = 16  # bytes: the step's kernel needs that of each field


class Pool(NamedTuple):
    """A layer's states. One page holds the fields of one state, one after another."""

    pages: Tensor  # (slots, words), with any stride between the pages
    like: Sequence[Tensor]  # the fields of one state, on the meta device

    def fields(self) -> list[Tensor]:
        """Views of the pages from slot 1 on. So a slot less 1 is an index of the package's, with −1 for padding."""
        parts = self.pages[1:].split([_words(x) for x in self.like], dim=1)
        views = (part.view(x.dtype)[:, : x.numel()] for part, x in zip(parts, self.like, strict=True))
        return [view.view(len(view), *x.shape[1:]) for view, x in zip(views, self.like, strict=True)]


def page_words(like: Sequence[Tensor]) -> int:
    return sum(map(_words, like))


def prefill(args: ScanArgs, backend: str, pool: Pool, slots: Tensor, has_state: Tensor) -> Tensor:
    """n packed sequences, each in its one of `slots` (n,). Returns y (tokens, H, P).

    A sequence starts from zeros where `has_state` (n,) is false, whatever its slot holds.
    """
    _clear_new(pool, slots, has_state)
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
    plan, fields = _Steps(args.cu_seqlens, args.v.shape[1], slots, accepted), pool.fields()
    batch = _on_tokens(args._replace(cu_seqlens=None), lambda x: x[0, plan.tokens])

    def token(j: int, indices: Tensor) -> Tensor:
        return step_scan(_on_tokens(batch, partial(torch.narrow, dim=1, start=j, length=1)), backend, fields, indices)

    return plan.run(pool, token)


class ConvArgs(NamedTuple):
    """A call of the convolution before a hybrid's attention. Its state is one field, (W, C)."""

    convolve: Callable[..., Tensor]  # `CausalConv1d.forward`
    x: Tensor  # (B, S, C)
    cu_seqlens: Tensor | None


def conv_prefill(args: ConvArgs, backend: str, pool: Pool, slots: Tensor, has_state: Tensor) -> Tensor:
    _clear_new(pool, slots, has_state)
    state = pool.fields()[0].mT
    return args.convolve(args.x, cu_seqlens=args.cu_seqlens, state=state, indices=slots - 1, backend=backend)[0]


def conv_step(args: ConvArgs, backend: str, pool: Pool, slots: Tensor) -> Tensor:
    return args.convolve(args.x, state=pool.fields()[0].mT, indices=slots - 1, backend=backend)[:, 0]


def conv_draft(args: ConvArgs, backend: str, pool: Pool, slots: Tensor, accepted: Tensor) -> Tensor:
    plan = _Steps(args.cu_seqlens, args.x.shape[1], slots, accepted)
    batch, convolve = args.x[0, plan.tokens], partial(args.convolve, state=pool.fields()[0].mT, backend=backend)
    return plan.run(pool, lambda j, indices: convolve(batch[:, j, None], indices=indices)[:, 0])


class _Steps:
    """A draft of S packed tokens as J steps of n sequences. A sequence is padding in the steps after its end."""

    def __init__(self, cu_seqlens: Tensor | None, S: int, slots: Tensor, accepted: Tensor) -> None:
        assert cu_seqlens is not None
        offsets, slots = cu_seqlens.long(), slots.long()
        tokens = offsets[:-1, None] + torch.arange(slots.shape[1], device=slots.device)  # (n, J)
        live = tokens < offsets[1:, None]
        first = slots.gather(1, (accepted.long()[:, None] - 1).clamp(min=0))
        self.sources, self.targets = torch.cat((first, slots[:, :-1]), dim=1) * live, slots * live
        self.S, self.tokens, self.rows = S, tokens * live, torch.where(live, tokens, S)

    def run(self, pool: Pool, token: Callable[[int, Tensor], Tensor]) -> Tensor:
        """`token(j, indices)` takes step j in those rows of the pool's fields. Returns its results, packed."""
        indices, results = self.targets - 1, []
        for j in range(indices.shape[1]):
            # A step updates a slot in place, so the state moves first. Padding copies slot 0 onto itself.
            pool.pages.index_copy_(0, self.targets[:, j], pool.pages.index_select(0, self.sources[:, j]))
            results.append(token(j, indices[:, j]))
        y = torch.stack(results, dim=1).flatten(0, 1)
        return y.new_zeros(self.S + 1, *y.shape[1:]).index_copy_(0, self.rows.flatten(), y)[:-1]  # less the padding's


def _clear_new(pool: Pool, slots: Tensor, has_state: Tensor) -> None:
    pool.pages.index_fill_(0, torch.where(has_state, 0, slots).long(), 0)


def _on_tokens(a: ScanArgs, f: Callable[[Tensor], Tensor]) -> ScanArgs:
    """Applies f to each operand that varies by token, seen as (B, S, ...)."""
    assert a.z is not None
    vectors = a._replace(q=f(a.q), k=f(a.k), v=f(a.v), z=f(a.z), angles=f(a.angles))
    return vectors._replace(adt=f(a.adt.mT).mT, dt=f(a.dt.mT).mT, trap=f(a.trap.mT).mT)


def _words(field: Tensor) -> int:
    return (field.nbytes + -field.nbytes % _ALIGNMENT) // WORD.itemsize
