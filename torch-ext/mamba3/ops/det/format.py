"""The number format that docs/det.md defines. Users store states, so a change here breaks the API."""

import torch
from torch import Tensor

State = tuple[Tensor, Tensor]  # bins (M, N, BINS) int64, and tags (M, N) int32

BLOCK = 1024  # elements of K that share a scale 2^e
DIAGONALS = 5  # digit i of x meets digit j of w if i + j < DIAGONALS
NO_SCALE = -8192  # the e of a block with no finite value but zero; it puts every product under level 0

# A block's term V is an integer below 2^57, whose unit lies at bit ex + ew + TERM_POSITION of a fixed-point number.
# Bit ORIGIN of that number is worth 1, which leaves level 0 to the empty sum.
ORIGIN = 2240
TERM_POSITION = ORIGIN - 14 - 8 * (DIAGONALS - 1)
BINS, BIN_BITS = 3, 32
BIN_MASK = 2**BIN_BITS - 1
MAX_TERMS = 2**30  # each adds under 2^32 to a bin, which leaves a bit for the carries of the final rounding

# A tag is 4 · level + flags. NaN is both infinities at once.
PLUS, MINUS = 1, 2
FLAGS, FLAG_BITS = PLUS | MINUS, 2

# `det_sum`'s level is the largest exponent field. Its bins start BIN_BITS under the last bit of such a float64.
SUM_ORIGIN = 1075 + BIN_BITS


def digit_count(dtype: torch.dtype) -> int:
    """Four bytes hold nearly all of a block of float32. Every element of float64 is rounded, so it takes a fifth."""
    return 5 if dtype == torch.float64 else 4


def new_state(like: Tensor, *shape: int) -> State:
    """Not initialised. Zeros are the empty sum."""
    return like.new_empty((*shape, BINS), dtype=torch.int64), like.new_empty(shape, dtype=torch.int32)
