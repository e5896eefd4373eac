"""One gradient for a weight that the embedding and the head share.

Autograd would give the embedding a table of zeros, write the batch's rows into it, and add that to the head's gradient.
Here the rows go straight into the head's.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.op import needs_gradient, suits_operator
from .._runtime.torch_compat import is_exporting
from ..ops.add_rows import add_rows
from ..ops.rowwise import use_kernel
from .backbone import Embedding, Stack
from .hooks import is_bare_linear, is_hooked

_FEWEST_ROWS = 4096  # in a smaller table there is little to save, and each id's long sum would cost more


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, embedding: Embedding) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        return embedding(ids), weight.detach()

    @staticmethod
    def backward(ctx: Any, dx: Tensor, dweight: Tensor) -> tuple[Tensor, None, None]:
        ids, rows = ctx.saved_tensors[0].flatten().long(), dx.flatten(0, -2)
        return add_rows(dweight, ids, rows), None, None  # nothing else holds dweight


def tied_lookup(backbone: nn.Module, head: nn.Module, ids: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """The embeddings of `ids`, and the weight that the loss must take for the head's. Nones if that gains nothing.

    The backbone then gets the embeddings in place of the ids, so it must have no hook that could tell.
    """
    if is_exporting() or not suits_operator((ids,)):
        return None, None
    if not isinstance(backbone, Stack) or not is_bare_linear(head):
        return None, None
    embedding, weight = backbone.embedding, head.weight
    if type(embedding) is not Embedding or embedding.weight is not weight:
        return None, None
    if not needs_gradient((weight,)) or is_hooked(backbone) or is_hooked(embedding):
        return None, None
    usual = embedding.padding_idx is None and embedding.max_norm is None
    usual = usual and not embedding.sparse and not embedding.scale_grad_by_freq
    if usual and len(weight) >= _FEWEST_ROWS and ids.numel() > 0 and use_kernel(None, weight, warn=False):
        x, shared = _Lookup.apply(weight, ids, embedding)
        return x, shared
    return None, None
