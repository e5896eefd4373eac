"""Which packed sequence each token is in, and whether the host may read the offsets."""

import torch
from torch import Tensor

from .._runtime.torch_compat import is_intercepted
from .scan import checks


def count_sequences(x: Tensor, cu_seqlens: Tensor | None, name: str) -> int:
    """The sequences in x (B, S, ...). It checks the offsets, and on the CPU their values too."""
    if cu_seqlens is None:
        return x.shape[0]
    n = checks.count_packed(cu_seqlens, x.shape[0], x.shape[1], x.device, name)
    if cu_seqlens.is_cpu and can_read(cu_seqlens):
        checks.check_offsets(cu_seqlens, x.shape[1])
    return n


def sequence_of(cu_seqlens: Tensor, S: int) -> Tensor:
    """(S,): each token's sequence, and n for the tokens past the last offset."""
    return torch.searchsorted(cu_seqlens[1:].long().contiguous(), torch.arange(S, device=cu_seqlens.device), right=True)


def as_seq_idx(cu_seqlens: Tensor, S: int) -> Tensor:
    """(1, S): the same boundaries, with -1 for the tokens past the last offset."""
    sequence = sequence_of(cu_seqlens, S)
    return torch.where(sequence < cu_seqlens.shape[0] - 1, sequence, -1)[None]


def can_read(x: Tensor) -> bool:
    """Whether x has values, and no tracer or graph would keep them as constants."""
    if torch.compiler.is_compiling() or x.is_meta or is_intercepted(function_modes=False):
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())
