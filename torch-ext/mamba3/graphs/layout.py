"""Where tensors lie in a set of buffers, so that copies of them keep their strides and their overlaps."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._runtime import torch_compat

# Tensors that overlap keep their addresses modulo this, which every element size divides.
_ALIGNMENT = 16


class Place(NamedTuple):
    buffer: int
    offset: int  # bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def view(self, storage: UntypedStorage, base: int = 0) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, (base + self.offset) // self.dtype.itemsize, self.shape, self.stride)


class Layout(NamedTuple):
    sizes: tuple[int, ...]  # bytes of each buffer
    places: tuple[Place, ...]  # of each tensor

    def views(self, buffers: Sequence[UntypedStorage]) -> list[Tensor]:
        return [place.view(buffers[place.buffer]) for place in self.places]


def start(x: Tensor) -> int:
    """The first byte of `x` in its storage."""
    return int(x.storage_offset()) * x.element_size()


def _extent(x: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.element_size() if x.numel() else 0


def place(x: Tensor, buffer: int, offset: int) -> Place:
    return Place(buffer, offset, x.dtype, tuple(x.shape), x.stride())


def arrange(tensors: Sequence[Tensor]) -> Layout:
    """One buffer for each run of tensors whose byte ranges overlap, numbered by first appearance."""
    runs: list[list[int]] = []
    run_storage = run_end = 0  # of the latest run
    for storage, first, i in sorted((torch_compat.storage_address(x), start(x), i) for i, x in enumerate(tensors)):
        end = first + _extent(tensors[i])
        if storage == run_storage and first < run_end:
            runs[-1].append(i)
            run_end = max(end, run_end)
        else:
            runs.append([i])
            run_storage, run_end = storage, end

    sizes = []
    places: dict[int, Place] = {}
    for buffer, run in enumerate(sorted(runs, key=min)):
        base = start(tensors[run[0]])
        if any(tensors[i].element_size() != tensors[run[0]].element_size() for i in run):
            base -= base % _ALIGNMENT
        places |= {i: place(tensors[i], buffer, start(tensors[i]) - base) for i in run}
        sizes.append(max(places[i].offset + _extent(tensors[i]) for i in run))
    return Layout(tuple(sizes), tuple(places[i] for i in range(len(tensors))))


def overlaps(tensors: Sequence[Tensor]) -> tuple[tuple[int, int], ...] | None:
    """Which tensors overlap, and how; None if none do."""
    if len(set(map(torch_compat.storage_address, tensors))) == len(tensors):
        return None
    sizes, places = arrange(tensors)
    return None if len(sizes) == len(places) else tuple((place.buffer, place.offset) for place in places)


def is_expanded(x: Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True))


def unexpanded(x: Tensor) -> Tensor:
    """`x` with each stride-0 axis cut to one element, so that it can be written to."""
    shape = [min(size, 1) if stride == 0 else size for size, stride in zip(x.shape, x.stride(), strict=True)]
    return x.as_strided(shape, x.stride())
