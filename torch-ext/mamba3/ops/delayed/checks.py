"""What a pool with delayed writes, and a call's indices into it, must be."""

import functools

import torch
from torch import Tensor

from ..._runtime.checks import INTEGERS, Shapes, Sizes, Spec, check_unexpanded, optional
from ..pools.checks import check_slots
from ..scan.checks import check_offsets
from .args import Place
from .pages import MARK_WORDS, WORD, Layout

_POOL = {
    "the pool's pages": Spec("slots, H, words", (WORD,)),
    "the pool's marks": Spec(f"slots, H, {MARK_WORDS}", (WORD,)),
}
_COUNTS = {"num_accepted": optional("n", INTEGERS)}
_SLOTS, _DRAFT_SLOTS = (
    Shapes({**_POOL, "state_indices": optional(axes, INTEGERS), **_COUNTS}, positive=["J"])
    for axes in ("n", "n | n, J")
)
_words = functools.cache(lambda layout: layout.words)


def check_place(
    place: Place, layout: Layout, sizes: Sizes, beside: tuple[str, torch.device] | None = None, drafts: bool = False
) -> Sizes:
    """`sizes` has what the call has set of n, H, P, N, R and Na. Only `drafts` may have J slots each."""
    for axis, size in zip(("P", "N", "R", "Na"), layout, strict=False):
        if sizes.get(axis, size) != size:
            raise ValueError(f"the pool was made with {axis} = {size}, but the call has {axis} = {sizes[axis]}")
    known: Sizes = {axis: sizes[axis] for axis in ("n", "H") if axis in sizes}
    known["words"] = layout.words if torch.compiler.is_compiling() else _words(layout)
    shapes = _DRAFT_SLOTS if drafts else _SLOTS
    found = shapes.check(*place.pool, place.indices, place.num_accepted, sizes=known, beside=beside)
    if place.indices is None and found.setdefault("n", found["slots"]) != found["slots"]:
        needs = f"a slot for each of the {found['n']} sequences, got {found['slots']}"
        raise ValueError(f"without state_indices the pool needs {needs}")
    check_unexpanded("the pool", place.pages)
    check_unexpanded("the pool", place.marks)
    return found


def check_dtype(name: str, x: Tensor, layout: Layout) -> None:
    """No number is rounded on its way into the pool."""
    if x.dtype is not layout.dtype and (layout.dtype is not torch.float32 or x.dtype is torch.float64):
        raise TypeError(f"the pool was made for {name} in {layout.dtype}, got {x.dtype}")


def check_values(place: Place, layout: Layout, S: int = 0, distinct: bool = True) -> None:
    """On a GPU they are not read back."""
    if not place.pages.is_cpu:
        return
    if place.indices is not None:
        check_slots(place.indices.flatten(), len(place.pages), distinct=distinct, null_index=place.null_index)
    if place.num_accepted is not None and (fewest := min(place.num_accepted.tolist(), default=0)) < 0:
        raise ValueError(f"num_accepted must not be negative, got {fewest}")
    if place.cu_seqlens is not None:
        check_offsets(place.cu_seqlens, S)
        check_length(max(place.cu_seqlens.diff().tolist(), default=0), place, layout)


def check_length(tokens: int, place: Place, layout: Layout) -> None:
    if tokens > (most := place.most_tokens(layout)):
        limits = "8, the pool's window and any second axis of state_indices"
        raise ValueError(f"a draft may have {most} tokens, the least of {limits}; got {tokens}")
