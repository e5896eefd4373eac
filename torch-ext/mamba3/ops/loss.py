"""Cross-entropy from the hidden states, a slice of the vocabulary at a time.

The loop is inside two opaque operators: a compiler that saw it would keep forward's logits for backward.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .._runtime.op import Gradients, empty_gradients, operator
from .._runtime.precision import wide_dtype

IGNORE = -100
COLUMNS = 4096  # a slice's float32 logits take 16 KiB a token, about what one layer's input projection does


def check_labels(labels: Tensor, size: int) -> None:
    """Values on a GPU are not read back."""
    if labels.is_cpu and len(bad := labels[(labels != IGNORE) & ((labels < 0) | (labels >= size))]):
        raise ValueError(f"labels must be {IGNORE} or from 0 to {size - 1}, got {int(bad[0])}") from None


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
