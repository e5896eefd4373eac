"""Cross-entropy from the hidden states, some tokens at a time.

A token's row of logits is all that its gradient needs. So the forward pass turns each slice of logits into its gradient
in place, and multiplies that back at once: three matrix products, as if all logits were kept. The backward pass only
scales the results.
"""

import math

import torch
from torch import Tensor

from .._runtime import compiled
from .._runtime.backends import use_cuda
from .._runtime.op import Gradients, empty_gradients, needs_gradient, operator
from .._runtime.precision import wide_dtype

IGNORE = -100
_FEW_LOGITS, _MANY_TOKENS = 2**20, 4096  # no slice needs to be smaller than the one, or gains by passing the other
_NARROW_SUMS = 8  # the most slices whose shares of the weight's gradient are added in bfloat16
_HALF_SCALE = 2.0**14  # lifts a softmax out of float16's subnormal numbers

Sums = tuple[Tensor, Tensor | None, Tensor | None]


def check_labels(labels: Tensor, size: int) -> None:
    """Values on a GPU are not read back."""
    if labels.is_cpu and len(bad := labels[(labels != IGNORE) & ((labels < 0) | (labels >= size))]):
        raise ValueError(f"labels must be {IGNORE} or from 0 to {size - 1}, got {int(bad[0])}") from None


def summed_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The sum of the losses of `hidden` (T, d) · `weight` (V, d)ᵀ, in float32 or more, for `targets` (T,)."""
    return token_losses(hidden, weight, targets, needs_gradient((hidden,)), needs_gradient((weight,)))[0]


def slice_rows(hidden: Tensor, weight: Tensor) -> int:
    """How many tokens' logits exist at once: a quarter of a byte for each logit, or as many bytes as the weight has."""
    (T, d), V = hidden.shape, weight.shape[0]
    return max(d, _FEW_LOGITS // max(V, 1), min(T // (4 * hidden.itemsize), _MANY_TOKENS), 1)


def _empty_sums(hidden: Tensor, weight: Tensor, targets: Tensor, for_hidden: bool, for_weight: bool) -> Sums:
    """In float16 the gradients wait for a loss scale, and so are wide."""
    wide, half = wide_dtype(hidden), hidden.dtype is torch.float16
    return (
        hidden.new_empty((), dtype=wide),
        hidden.new_empty(hidden.shape, dtype=wide if half else None) if for_hidden else None,
        weight.new_empty(weight.shape, dtype=wide if half else None) if for_weight else None,
    )


@operator("token_losses", fake=_empty_sums, results=("total", "hidden_slope", "weight_slope"), user="Mamba3LM's loss")
def token_losses(hidden: Tensor, weight: Tensor, targets: Tensor, for_hidden: bool, for_weight: bool) -> Sums:
    """The sum of the tokens' losses, and if asked its gradients times `_scale`."""
    check_labels(targets, len(weight))
    total, dhidden, dweight = _empty_sums(hidden, weight, targets, for_hidden, for_weight)
    T, V, step = len(hidden), len(weight), slice_rows(hidden, weight)
    sums = dweight
    if dweight is not None and step * _NARROW_SUMS < T and dweight.dtype is not total.dtype:
        sums = torch.empty_like(dweight, dtype=total.dtype)
    losses, room = total.new_empty(T), hidden.new_empty(min(step, T), V + -V % 8)  # the kernel's rows are aligned
    scale = _scale(hidden) if for_hidden or for_weight else 0.0
    on_kernel = use_cuda("auto", hidden, _refusal, hidden, warn_device=False)
    for start in range(0, max(T, 1), step):  # without tokens, one empty slice clears the weight's gradient
        tokens = slice(start, start + step)
        part = hidden[tokens]
        logits = torch.mm(part, weight.T, out=room[: len(part), :V])
        if on_kernel:
            compiled.launch("cuda_cross_entropy", logits, logits, targets[tokens], losses[tokens], scale)
        else:
            _cross_entropy(logits, targets[tokens], losses[tokens], scale)
        if dhidden is not None:
            _multiply(logits, weight, dhidden[tokens], add=False)
        if sums is not None:
            _multiply(logits.T, part, sums, add=start > 0)
    if dweight is not None and sums is not None and sums is not dweight:
        dweight.copy_(sums)
    return torch.sum(losses, 0, out=total), dhidden, dweight


def _refusal(hidden: Tensor) -> str | None:
    return "the CUDA loss takes no float64" if hidden.dtype is torch.float64 else None


def _scale(hidden: Tensor) -> float:
    return _HALF_SCALE if hidden.dtype is torch.float16 else 1.0


def _cross_entropy(logits: Tensor, targets: Tensor, losses: Tensor, scale: float) -> None:
    """The kernel in PyTorch. Unless `scale` is 0, the logits become that times their gradient."""
    counted, columns = (targets != IGNORE)[:, None], targets.clamp(0, logits.shape[1] - 1)[:, None]
    held, log_softmax = columns == targets[:, None], logits.log_softmax(1, losses.dtype)
    losses.copy_(torch.where(counted, torch.where(held, -log_softmax.gather(1, columns), math.nan), 0)[:, 0])
    if scale:
        errors = log_softmax.exp_()  # the softmax, and next that less the one-hot target
        errors.scatter_(1, columns, errors.gather(1, columns) - held.to(errors.dtype))
        torch.mul(errors.masked_fill_(~counted, 0), scale, out=logits)


def _multiply(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    """out = a·b, or out += a·b. `out` may be wider than the factors, which only cuBLAS does without copies."""
    if out.dtype is not a.dtype and out.is_cuda:
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=add + 0, out=out)
    else:
        torch.addmm(out, a.to(out.dtype), b.to(out.dtype), beta=add + 0, out=out)


def _fill_backward(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    hidden_slope: Tensor | None,
    weight_slope: Tensor | None,
    dtotal: Tensor,
    needs_hidden: bool,
    needs_weight: bool,
    *gradients: Tensor | None,
) -> None:
    if (needs_hidden and hidden_slope is None) or (needs_weight and weight_slope is None):
        # A graph that was traced without gradients, and is now trained.
        _, hidden_slope, weight_slope = token_losses.function(hidden, weight, targets, needs_hidden, needs_weight)
    factor = (dtotal / _scale(hidden)).view(1)  # with no axis, torch would round it to the slopes' dtype
    on_kernel = use_cuda("auto", hidden, _refusal, hidden, warn_device=False)
    for slope, gradient in zip((hidden_slope, weight_slope), gradients, strict=True):
        if slope is None or gradient is None:
            continue
        if on_kernel:
            compiled.launch("cuda_scale", slope, slope.reshape(-1), gradient.view(-1), factor.float())
        else:
            torch.mul(slope, factor, out=gradient)


@operator("token_losses_backward", fill=_fill_backward, backward_of=token_losses)
def _backward(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    hidden_slope: Tensor | None,
    weight_slope: Tensor | None,
    dtotal: Tensor,
    needs_hidden: bool,
    needs_weight: bool,
) -> Gradients:
    return empty_gradients(hidden=hidden if needs_hidden else None, weight=weight if needs_weight else None)
