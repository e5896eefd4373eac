"""Whether a call may go straight to a kernel, past the operators that tracers and autograd need."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))


def is_plain(tensors: Sequence[Any]) -> bool:
    """Whether these are ordinary tensors with values, or None after the first, and nothing watches or derives them."""
    return not (
        torch.compiler.is_compiling()
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
        or tensors[0] is None
        or tensors[0].is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def needs_gradient(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in tensors)
