"""The recurrence over chunks. A program walks one block of one head's state through all of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.jit import cdiv, launch
from ..args import Passing
from .tiles import origin, unravel

BLOCK = 512  # 16 bytes a thread; larger blocks would leave too few programs at a batch of 1


def state_passing(a: Passing, entering: Tensor, final: Tensor) -> None:
    batch, chunks, H, dim = a.states.shape
    initial, seq_idx = (None if x is None else x.contiguous() for x in (a.initial_states, a.seq_idx))
    S = 0 if seq_idx is None else seq_idx.shape[1]
    inputs = (a.states, a.states.stride(), a.dA_chunk_cumsum, *a.dA_chunk_cumsum.stride(), initial, seq_idx)
    launch(_forward, batch * H * cdiv(dim, BLOCK), *inputs, entering, final, S, a.chunk_size, chunks, H, dim, BLOCK)


def state_passing_backward(
    entering: Tensor, sums: Tensor, dentering: Tensor, dfinal: Tensor, initial: Tensor | None, *grads: Tensor
) -> None:
    dstates, dsums, dinitial = grads
    batch, chunks, H, dim = entering.shape
    blocks = cdiv(dim, BLOCK)
    parts = sums.new_empty(batch, H, blocks, chunks, dtype=torch.float32)
    inputs = (x.contiguous() for x in (entering, sums, dentering, dfinal))
    launch(_backward, batch * H * blocks, *inputs, dstates, parts, dinitial, chunks, H, dim, BLOCK)
    if dsums.dtype == parts.dtype:
        torch.sum(parts, 2, out=dsums)
    else:
        dsums.copy_(parts.sum(2))


@triton.jit(do_not_specialize=["sums", "batch_stride", "head_stride", "chunk_stride", "S", "L", "chunks", "H"])
def _forward(
    states: tl.tensor,
    strides: tl.tuple,
    sums: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    chunk_stride: tl.tensor,
    initial: tl.tensor,
    seq_idx: tl.tensor,
    entering: tl.tensor,
    final: tl.tensor,
    S: tl.tensor,
    L: tl.tensor,
    chunks: tl.tensor,
    H: tl.tensor,
    dim: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, block = unravel(tl.program_id(0), tl.cdiv(dim, BLOCK))
    index, h = unravel(index, H)
    b = index.to(tl.int64)
    i = block * BLOCK + tl.arange(0, BLOCK)
    sums += b * batch_stride + h * head_stride

    state = tl.zeros((BLOCK,), tl.float32)
    if initial is not None:
        state = tl.load(initial + (b * H + h) * dim + i, mask=i < dim, other=0.0).to(tl.float32)
    if seq_idx is not None:
        sequence = tl.load(seq_idx + b * S)
    for chunk in tl.range(chunks, num_stages=4):  # the loads do not wait for the state
        c = tl.cast(chunk, tl.int64)
        added = tl.load(origin(states, strides, b, c, h) + i * strides[3], mask=i < dim, other=0.0)
        tl.store(entering + ((b * chunks + c) * H + h) * dim + i, state, mask=i < dim)
        state *= tl.exp(tl.load(sums + c * chunk_stride).to(tl.float32))
        if seq_idx is not None:
            last = tl.load(seq_idx + b * S + tl.minimum(c * L + L, S) - 1)
            state = tl.where(last == sequence, state, 0.0)
            sequence = last
        state += added.to(tl.float32)
    tl.store(final + (b * H + h) * dim + i, state, mask=i < dim)


@triton.jit(do_not_specialize=["sums", "chunks", "H"])
def _backward(
    entering: tl.tensor,
    sums: tl.tensor,
    dentering: tl.tensor,
    dfinal: tl.tensor,
    dstates: tl.tensor,
    parts: tl.tensor,
    dinitial: tl.tensor,
    chunks: tl.tensor,
    H: tl.tensor,
    dim: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, block = unravel(tl.program_id(0), tl.cdiv(dim, BLOCK))
    index, h = unravel(index, H)
    b = index.to(tl.int64)
    i = block * BLOCK + tl.arange(0, BLOCK)
    parts += tl.program_id(0).to(tl.int64) * chunks

    dstate = tl.load(dfinal + (b * H + h) * dim + i, mask=i < dim, other=0.0)
    for done in tl.range(chunks, num_stages=3):
        c = chunks - 1 - done
        offsets = ((b * chunks + c) * H + h) * dim + i
        read = i < dim
        if dinitial is None:  # the first state is then 0, and its gradient unwanted
            read = i < tl.where(c > 0, dim, 0)
        state = tl.load(entering + offsets, mask=read, other=0.0)
        direct = tl.load(dentering + offsets, mask=read, other=0.0)
        tl.store(dstates + offsets, dstate, mask=i < dim)
        dstate *= tl.exp(tl.load(sums + (b * H + h) * chunks + c).to(tl.float32))
        tl.store(parts + c, tl.sum(dstate * state))
        dstate += direct.to(tl.float32)
    if dinitial is not None:
        tl.store(dinitial + (b * H + h) * dim + i, dstate, mask=i < dim)
