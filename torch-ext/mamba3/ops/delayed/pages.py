"""The layout of a head's page and of its mark, which kernel-src/delayed/page.cuh describes, as PyTorch sees them."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

WORD = torch.int32  # of pages and of marks
MARK_WORDS = 4  # start, count, drafted and writes
LONGEST_DRAFT, WIDEST_WINDOW = 8, 16
_LINE = 128  # bytes, to which a page is rounded up


def round_up(x: int, multiple: int) -> int:
    return x + -x % multiple


class Layout(NamedTuple):
    """The arguments of `DelayedPool.zeros` that the shape of its tensors does not tell."""

    P: int
    N: int
    R: int
    Na: int
    window: int
    dtype: torch.dtype
    ssm_dtype: torch.dtype
    seed: int

    @property
    def ranks(self) -> int:
        """R, rounded up to a power of two."""
        return 1 << (self.R - 1).bit_length()

    @property
    def lossless(self) -> bool:
        return self.ssm_dtype is torch.float32

    @property
    def key_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.dtype is torch.bfloat16 else torch.float32

    @property
    def parts(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each field of `Page`, with its padding."""
        P, N, C = round_up(self.P, 16), round_up(self.N, 16), self.window + 1
        return [
            ((P * N,), torch.int16),
            ((P * N * self.lossless,), torch.int16),
            ((C, self.ranks, N), self.key_dtype),
            ((C, P), self.dtype),
            ((C, round_up(self.Na, 4)), torch.float32),
            ((C, 4), torch.float32),
            ((self.ranks, P), torch.float32),
        ]

    @property
    def words(self) -> int:
        return round_up(sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.parts), _LINE) // WORD.itemsize


class Page(NamedTuple):
    """The parts of the pages of n sequences, without their padding. The ring has C = window + 1 entries."""

    upper: Tensor  # (n, H, P·N), the bits of bfloat16 numbers in the order of `_to_plane`
    lower: Tensor  # the same, or empty
    keys: Tensor  # (n, H, C, ranks, N), with zeros in the ranks past R
    values: Tensor  # (n, H, C, P)
    angles: Tensor  # (n, H, C, Na)
    scalars: Tensor  # (n, H, C, 3): adt, and the weights of the token and of the one before it
    mimo_v: Tensor  # (n, H, R, P)

    @property
    def ring(self) -> tuple[Tensor, ...]:
        return self.keys, self.values, self.angles, self.scalars

    @classmethod
    def of(cls, pages: Tensor, layout: Layout) -> "Page":
        """Views of `pages` (n, H, words)."""
        (P, N, R, Na, *_), parts = layout, layout.parts
        ends = [*itertools.accumulate(math.prod(shape) * dtype.itemsize // WORD.itemsize for shape, dtype in parts)]
        upper, lower, keys, values, angles, scalars, mimo_v = (
            words.view(dtype).unflatten(2, shape)
            for words, (shape, dtype) in zip(pages.tensor_split(ends, dim=2), parts, strict=False)
        )
        ring = keys[..., :N], values[..., :P], angles[..., :Na], scalars[..., :3]
        return cls(upper, lower, *ring, mimo_v[..., :R, :P])


def load_ssm(page: Page, layout: Layout) -> Tensor:
    """(n, H, P, N) in float32."""
    bits = page.upper.int() << 16
    plane = (bits + page.lower if layout.lossless else bits).view(torch.float32)
    tiles = plane.unflatten(2, (-1, round_up(layout.N, 16) // 16, 8, 4, 2, 2, 2)).permute(0, 1, 2, 7, 4, 3, 6, 5, 8)
    return tiles.flatten(5).flatten(2, 4)[:, :, : layout.P, : layout.N]


def store_ssm(page: Page, layout: Layout, ssm: Tensor, writes: Tensor | None = None) -> None:
    """With `writes` (n, H), the count of the earlier ones, a bfloat16 state is rounded stochastically."""
    plane = _to_plane(ssm.float())
    bits = torch.where(plane.isnan(), 0x7FC00000, plane.view(torch.int32))  # a carry would turn some NaNs into zeros
    carry = 0x8000 if writes is None or layout.lossless else _random_carries(layout.seed, writes, bits.shape[2])
    page.upper.copy_((bits + carry) >> 16)
    if layout.lossless:
        page.lower.copy_(bits << 16 >> 16)


def _to_plane(ssm: Tensor) -> Tensor:
    """In the order of a tensor core's fragments: tiles of 16 × 16, and in each the eight elements of a lane."""
    padded = pad(ssm, (0, -ssm.shape[3] % 16, 0, -ssm.shape[2] % 16))
    tiles = padded.unflatten(3, (-1, 2, 4, 2)).unflatten(2, (-1, 2, 8))
    return tiles.permute(0, 1, 2, 5, 4, 7, 6, 3, 8).flatten(2)


def _random_carries(seed: int, writes: Tensor, size: int) -> Tensor:
    """(n, H, size) numbers below 2¹⁶, the ones that the kernel draws."""
    heads, words = (torch.arange(x, device=writes.device) for x in (writes.shape[1], size // 2))
    key = _scramble(_scramble(_scramble(heads.new_full((), seed)) + writes) + heads)
    both = _scramble(key[..., None] + words)
    return torch.stack((both & 0xFFFF, both >> 16), dim=3).flatten(2).int()


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser on the low 32 bits."""
    x = x & 0xFFFFFFFF
    x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ x >> 16
