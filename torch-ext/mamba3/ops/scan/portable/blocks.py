"""Cutting the tokens into chunks, and the chunks into blocks that are computed one at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..args import ScanArgs

# C·R, the side of a chunk's attention matrix. Work inside a chunk grows with it, work on states with its inverse.
_CHUNK_ROWS = 64
# Below this many tokens a chunk's state outweighs everything else in it.
_MIN_CHUNK = 4
# Elements in a block's largest temporary. A CPU wants it in cache; an accelerator wants few launches.
_CPU_BLOCK_ELEMENTS = 2**19
_DEVICE_BLOCK_ELEMENTS = 2**24
# Backward holds one state for each block, so a block is never shorter than this, however wide the batch.
_MIN_BLOCK_TOKENS = 64


class Packing(NamedTuple):
    """Where m chunks lie in packed sequences. A chunk holds tokens of one sequence only, then padding."""

    sequence: Tensor  # (m,), the chunk's sequence
    first: Tensor  # (m,) bool, the chunk opens its sequence
    last: Tensor  # (m,) bool, the chunk closes its sequence
    real: Tensor  # (m, C) bool, the token is no padding
    newest: Tensor  # (m, C) bool, the token is the chunk's last real one


class Block(NamedTuple):
    """Consecutive chunks of C tokens, in every batch row."""

    C: int
    read: slice | Tensor  # where its tokens come from; padding repeats the sequence's last token
    write: slice | Tensor  # where their results go; padding goes to a spare position, S
    packing: Packing | None


def plan(args: ScanArgs) -> list[Block]:
    """The blocks of a call, in order. It reads no value back from an accelerator."""
    B, S, R, _, N = args.q.shape
    _, _, H, P = args.v.shape
    if B == 0 or S == 0:
        return []
    C = max(_MIN_CHUNK, min(_CHUNK_ROWS // R, args.chunk_size or _CHUNK_ROWS))
    if args.cu_seqlens is not None:
        mean_length = S // (args.cu_seqlens.shape[0] - 1)
        C = min(C, max(_MIN_CHUNK, mean_length))  # keeps the padding proportional to S
    budget = _CPU_BLOCK_ELEMENTS if args.v.is_cpu else _DEVICE_BLOCK_ELEMENTS
    chunk_elements = B * H * max(C * R * max(C * R, N, P), P * N)
    m = max(budget // chunk_elements, -(-_MIN_BLOCK_TOKENS // C))
    return _dense(S, C, m) if args.cu_seqlens is None else _packed(args.cu_seqlens, S, C, m)


def _dense(S: int, C: int, m: int) -> list[Block]:
    """Whole chunks, then the rest as one shorter chunk, so that nothing is padded."""
    whole = S - S % C
    spans = [(C, slice(start, min(start + m * C, whole))) for start in range(0, whole, m * C)]
    if whole < S:
        spans.append((S - whole, slice(whole, S)))
    return [Block(size, span, span, None) for size, span in spans]


def _packed(cu_seqlens: Tensor, S: int, C: int, m: int) -> list[Block]:
    n = cu_seqlens.shape[0] - 1
    offsets = cu_seqlens.long().clamp(0, S)
    offsets = offsets.cummax(0).values  # in order and in range, whatever was given
    counts = (offsets.diff() + C - 1) // C
    ends = counts.cumsum(0)
    total = _count_chunks(ends, S, C)

    chunk = torch.arange(total, device=ends.device)
    sequence = torch.searchsorted(ends, chunk, right=True).clamp(max=n - 1)
    position = chunk - (ends - counts)[sequence]
    start = offsets[sequence] + position * C
    stop = offsets[sequence + 1]
    used = start < stop
    tokens = start[:, None] + torch.arange(C, device=ends.device)
    newest = (torch.minimum(start + C, stop) - 1)[:, None]
    real = tokens <= newest
    read = torch.minimum(tokens, newest).clamp(min=0)
    write = tokens.masked_fill(~real, S)
    packing = Packing(sequence, used & (position == 0), used & (start + C >= stop), real, tokens == newest)
    return [
        Block(C, read[c : c + m].flatten(), write[c : c + m].flatten(), Packing(*(x[c : c + m] for x in packing)))
        for c in range(0, total, m)
    ]


def _count_chunks(ends: Tensor, S: int, C: int) -> int:
    """Off the CPU this is only a bound. The chunks past the true count are all padding, which changes nothing."""
    return int(ends[-1]) if ends.is_cpu else min(S, (S + ends.shape[0] * (C - 1)) // C)
