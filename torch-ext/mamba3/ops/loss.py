"""Next-token cross-entropy from the hidden states, a slice of the vocabulary at a time.

The loop is inside two opaque operators: a compiler that saw it would keep forward's logits for backward.
"""

import math
from collections.abc import Iterator
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from .._runtime.op import Gradients, empty_gradients, operator
from .._runtime.precision import autocast_dtype, wide_dtype
from ..distributed.pieces import Pieces

IGNORE = -100
COLUMNS = 4096  # a slice's float32 logits take 16 KiB a token, about what one layer's input projection does
ROWS = 256  # tokens at a time through a head that must be called: 125 MiB of float32 at 128,256 columns


def next_token_loss(
    hidden: Tensor, head: nn.Module | None, labels: Tensor, cu_seqlens: Tensor | None, pieces: Pieces | None = None
) -> Tensor:
    """The mean over the tokens that have a target, on all ranks of `pieces`, or 0 if none has.

    `hidden` is (B, S, d), or the logits if there is no head. `labels` is (B, S).
    """
    if cu_seqlens is not None:  # the tokens past the last offset are padding
        positions = torch.arange(labels.shape[1], device=labels.device) + (0 if pieces is None else pieces.start)
        labels = torch.where(positions < cu_seqlens[-1], labels, IGNORE)
    targets, count = _targets(labels, cu_seqlens) if pieces is None else _split_targets(labels, cu_seqlens, pieces)
    hidden, targets = hidden.flatten(0, 1), targets.flatten()
    if head is None:
        total = _summed(hidden, targets)
    elif _is_bare(head):
        dtype = autocast_dtype(head.weight) or head.weight.dtype
        losses, _ = token_losses(hidden.to(dtype), head.weight.to(dtype), targets)
        total = losses.sum()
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


def _is_bare(head: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether calling it only multiplies by its weight. Offloading libraries replace an instance's `forward`."""
    if type(head) is not nn.Linear or head.bias is not None or "forward" in head.__dict__:
        return False
    return not (head._forward_hooks or head._forward_pre_hooks or head._backward_hooks or head._backward_pre_hooks)


def check_labels(labels: Tensor, size: int) -> None:
    """Values on a GPU are not read back."""
    if labels.is_cpu and len(bad := labels[(labels != IGNORE) & ((labels < 0) | (labels >= size))]):
        raise ValueError(f"labels must be {IGNORE} or from 0 to {size - 1}, got {int(bad[0])}") from None


def _called(head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
    return _summed(head(hidden), targets)


def _summed(logits: Tensor, targets: Tensor) -> Tensor:
    try:
        return functional.cross_entropy(logits.to(wide_dtype(logits)), targets, ignore_index=IGNORE, reduction="sum")
    except IndexError:  # torch's names neither the argument nor the limit
        check_labels(targets, logits.shape[-1])
        raise


def _slices(weight: Tensor, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each slice of the vocabulary, the targets' columns in it (T, 1), and which targets it holds (T, 1)."""
    for start in range(0, len(weight), COLUMNS):
        width = min(COLUMNS, len(weight) - start)
        relative = targets[:, None] - start
        columns = relative.clamp(0, width - 1)
        yield slice(start, start + width), columns, columns == relative


def _fake_losses(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    wide = wide_dtype(hidden)
    return hidden.new_empty(targets.shape, dtype=wide), hidden.new_empty(targets.shape, dtype=wide)


@operator("token_losses", fake=_fake_losses, results=("losses", "log_sum"), user="Mamba3LM's loss")
def token_losses(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss and the logarithm of its softmax's divisor, both (T,)."""
    counted = targets != IGNORE
    check_labels(targets, len(weight))
    wide = wide_dtype(hidden)
    picked = hidden.new_full((len(hidden), 1), math.nan, dtype=wide)  # stays NaN for a label that no slice holds
    log_sum = torch.full_like(picked, -math.inf)
    with torch.autocast(hidden.device.type, enabled=False):
        for words, columns, held in _slices(weight, targets):
            logits = hidden @ weight[words].T
            picked = torch.where(held, logits.gather(1, columns), picked)
            peak = logits.amax(1, keepdim=True).to(wide)
            log_sum = torch.logaddexp(log_sum, peak + (logits - peak).exp_().sum(1, keepdim=True).log_())
    return torch.where(counted, (log_sum - picked).flatten(), 0), log_sum.flatten()


def _fake_gradients(
    hidden: Tensor, weight: Tensor, targets: Tensor, log_sum: Tensor, dlosses: Tensor, needs_weight: bool
) -> Gradients:
    return empty_gradients(hidden=hidden, weight=weight if needs_weight else None)


@operator("token_losses_backward", fake=_fake_gradients, backward_of=token_losses)
def _backward(
    hidden: Tensor, weight: Tensor, targets: Tensor, log_sum: Tensor, dlosses: Tensor, needs_weight: bool
) -> Gradients:
    scale = torch.where(targets != IGNORE, dlosses, 0)[:, None]
    dhidden = hidden.new_zeros(hidden.shape, dtype=log_sum.dtype)
    dweight = weight.new_empty(weight.shape) if needs_weight else None
    with torch.autocast(hidden.device.type, enabled=False):
        for words, columns, held in _slices(weight, targets):
            logits = hidden @ weight[words].T
            errors = (logits - log_sum[:, None]).exp_()  # the softmax, and next that less the one-hot target
            errors.scatter_(1, columns, errors.gather(1, columns) - held.to(errors.dtype))
            dlogits = torch.mul(errors, scale, out=logits)
            del errors
            dhidden += dlogits @ weight[words]
            if dweight is not None:
                torch.mm(dlogits.T, hidden, out=dweight[words])
    return {"hidden": dhidden.to(hidden.dtype), "weight": dweight}
