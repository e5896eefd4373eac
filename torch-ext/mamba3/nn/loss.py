"""The next-token loss: which label each token predicts, and the way through the head."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from .._runtime.precision import autocast_dtype, wide_dtype
from ..distributed.pieces import Pieces
from ..ops.loss import IGNORE, check_labels, summed_loss
from .hooks import is_bare_linear

ROWS = 256  # tokens at a time through a head that must be called: 125 MiB of float32 at 128,256 columns


def next_token_loss(
    hidden: Tensor,
    head: nn.Module | None,
    labels: Tensor,
    cu_seqlens: Tensor | None,
    pieces: Pieces | None = None,
    weight: Tensor | None = None,
) -> Tensor:
    """The mean over the tokens that have a target, on all ranks of `pieces`, or 0 if none has.

    `hidden` is (B, S, d), or the logits if there is no head. `labels` is (B, S). `weight` stands in for the head's.
    """
    if cu_seqlens is not None:  # the tokens past the last offset are padding
        positions = torch.arange(labels.shape[1], device=labels.device) + (0 if pieces is None else pieces.start)
        labels = torch.where(positions < cu_seqlens[-1], labels, IGNORE)
    targets, count = _targets(labels, cu_seqlens) if pieces is None else _split_targets(labels, cu_seqlens, pieces)
    hidden, targets = hidden.flatten(0, 1), targets.flatten()
    if head is None:
        total = _summed(hidden, targets)
    elif is_bare_linear(head):
        weight = head.weight if weight is None else weight
        dtype = autocast_dtype(weight) or weight.dtype
        total = summed_loss(hidden.to(dtype), weight.to(dtype), targets)
    else:  # an adapter, a quantised head or a hook, which reading `weight` would skip
        parts = zip(hidden.split(ROWS), targets.split(ROWS), strict=True)
        total = torch.stack([checkpoint(_called, head, *part, use_reentrant=False) for part in parts]).sum()
    if pieces is not None:  # backward multiplies this rank's share by the group's size, which an average divides out
        total = pieces.add_up(total)
    return total / count.clamp(min=1)


def _targets(labels: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """The label after each token, (B, S), and how many of them count."""
    padded = functional.pad(labels.long(), (0, 1), value=IGNORE)
    if cu_seqlens is not None:  # nothing predicts a sequence's first token
        padded = padded.index_fill(1, cu_seqlens.long().clamp(0, labels.shape[1]), IGNORE)
    return padded[:, 1:], (padded[:, 1:] != IGNORE).sum()


def _split_targets(labels: Tensor, cu_seqlens: Tensor | None, pieces: Pieces) -> tuple[Tensor, Tensor]:
    """The same for one piece, whose last target is on the next rank that has tokens. The count is of all ranks."""
    B, S = labels.shape
    starts = (labels.new_zeros(1) if cu_seqlens is None else cu_seqlens).long() - pieces.start
    starts = torch.where((starts >= 0) & (starts < S), starts, S)  # the padding takes those of other pieces
    padded = functional.pad(labels.long(), (0, 1), value=IGNORE).index_fill(1, starts, IGNORE)
    everyone = pieces.gather(torch.cat([padded[:, 0], (padded != IGNORE).sum()[None]]))  # (ranks, B + 1)
    following = next((r for r in range(pieces.rank + 1, len(pieces.lengths)) if pieces.lengths[r]), None)
    if following is not None:
        padded[:, S] = everyone[following, :B]
    return padded[:, 1:], everyone[:, B].sum()


def _called(head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
    return _summed(head(hidden), targets)


def _summed(logits: Tensor, targets: Tensor) -> Tensor:
    try:
        return functional.cross_entropy(logits.to(wide_dtype(logits)), targets, ignore_index=IGNORE, reduction="sum")
    except IndexError:  # torch's names neither the argument nor the limit
        check_labels(targets, logits.shape[-1])
        raise
