"""What the kernels share: the precision of a product, the sizes of tiles, and their loads."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv

_LOG2_E = tl.constexpr(1.4426950408889634)


class Tiling(NamedTuple):
    """Sized so that the loads in flight fit sm_86's 99 KiB of shared memory, and with two stages gfx942's 64 KiB."""

    precision: str
    tokens: int
    depth: int  # the most channels that one product sums over
    stages: int  # of the loads in a long loop
    width: int = 64  # channels of a result
    split_heads: int = 16  # the most heads of a group that one program sums over

    def depth_for(self, channels: int) -> int:
        return self.depth if channels > 64 else min(self.depth, 64)

    def side(self, L: int) -> int:
        """Of a chunk's scores."""
        return cdiv(L, self.tokens) * self.tokens

    def splits(self, group_size: int) -> int:
        """How many programs share a group's heads. It does not depend on the batch, so neither do a row's bits."""
        return cdiv(group_size, self.split_heads)


_TILINGS = {
    torch.bfloat16: Tiling("bfloat16", 64, 128, 3),
    torch.float16: Tiling("tf32", 64, 64, 2),  # float16's precision with float32's range, which states need
    torch.float32: Tiling("bf16x6", 64, 64, 2),  # three bfloat16 terms for each operand, which hold all of its bits
}


def tiling(*tokens: Tensor) -> Tiling:
    """Products are as precise as the inputs. Those of mixed dtypes count as float32."""
    dtypes = {x.dtype for x in tokens}
    tiles = _TILINGS[dtypes.pop() if len(dtypes) == 1 else torch.float32]
    return tiles._replace(stages=2) if torch.version.hip else tiles


@triton.jit
def unravel(index: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Take the fastest coordinate off a program's index. It is 64 bits wide, and so is each offset made from it."""
    return index // count, (index % count).to(tl.int64)


@triton.jit
def tokens_in(c: tl.tensor, S: tl.tensor, L: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(S - c * L, L), 0).to(tl.int32)


@triton.jit
def heads_of(g: tl.tensor, split: tl.tensor, splits: tl.tensor, group_size: tl.tensor) -> tl.tuple:
    """A split's first head, and how many it has."""
    size = tl.cdiv(group_size, splits)
    return g * group_size + split * size, tl.minimum(size, group_size - split.to(tl.int32) * size)


@triton.jit
def origin(tensor: tl.tensor, strides: tl.tuple, i: tl.tensor, j: tl.tensor, k: tl.tensor) -> tl.tensor:
    """The address of tensor[i, j, k, 0, ...]."""
    return tensor + i * strides[0] + j * strides[1] + k * strides[2]


@triton.jit
def load_tile(
    base: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    row_stride: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    column_stride: tl.tensor,
) -> tl.tensor:
    """Zeros stand for the rows that are not present and the columns past `width`, whose memory is not read."""
    offsets = rows.to(tl.int64)[:, None] * row_stride + columns.to(tl.int64)[None, :] * column_stride
    return tl.load(base + offsets, mask=present[:, None] & (columns < width)[None, :], other=0.0)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "bf16x6":
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="bf16x6")
    elif PRECISION == "bfloat16":
        total = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    elif a.dtype == tl.float16 and b.dtype == tl.float16:
        total = tl.dot(a, b, total)
    else:  # the default is TF32 where the GPU has it
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total)
    return total


@triton.jit
def inner_products(
    a: tl.tensor,
    a_rows: tl.tensor,
    a_present: tl.tensor,
    a_pitch: tl.tuple,
    b: tl.tensor,
    b_rows: tl.tensor,
    b_present: tl.tensor,
    b_pitch: tl.tuple,
    K: tl.tensor,
    k_tiles: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """[i, j] = a[a_rows[i]] · b[b_rows[j]] over K channels. A pitch is the pair of strides (row, channel).

    Triton specialises an argument that is 1, so with one tile of channels the loop goes and an outer one is pipelined.
    """
    total = tl.zeros((a_rows.shape[0], b_rows.shape[0]), tl.float32)
    for tile in range(k_tiles):
        channels = tile * BLOCK_K + tl.arange(0, BLOCK_K)
        left = load_tile(a, a_rows, a_present, a_pitch[0], channels, K, a_pitch[1])
        right = load_tile(b, b_rows, b_present, b_pitch[0], channels, K, b_pitch[1])
        total = dot(left, tl.trans(right), total, PRECISION)
    return total


@triton.jit
def decay(span: tl.tensor) -> tl.tensor:
    """Rounding can lift a difference of running sums above 0. `tl.exp` would spend three instructions on denormals."""
    return tl.exp2(tl.minimum(span, 0.0, propagate_nan=tl.PropagateNan.ALL) * _LOG2_E)


@triton.jit
def load_scalars(base: tl.tensor, t: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.load(base + t, mask=present, other=0.0).to(tl.float32)
