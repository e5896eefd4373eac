"""The public functions. Arithmetic is float32, or float64 if any tensor is."""

import torch
from torch import Tensor

from ..._runtime.counts import check_count
from ..._runtime.dispatch import is_plain, needs_gradient
from ..._runtime.precision import check_floating, wide_dtype
from . import checks
from .args import Pre
from .checks import MAX_COPIES, MIN_COPIES
from .operators import EXPAND, POST, PRE, SINKHORN


def expand_to_mhc(hidden: Tensor, mhc_mult: int) -> Tensor:
    """Opens the stream: returns `mhc_mult` copies of `hidden` (..., h) as (..., n, h), each in memory of its own."""
    check_floating("hidden", hidden)
    checks.copies(mhc_mult)
    if hidden.dim() == 0 or hidden.shape[-1] == 0:
        raise ValueError(f"hidden must have shape (..., h) with h ≥ 1, got {tuple(hidden.shape)}")
    *lead, h = hidden.shape
    return EXPAND(hidden.reshape(-1, h), mhc_mult).view(*lead, mhc_mult, h)


def mhc_pre(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    mhc_mult: int = 4,
    post_mult_value: float = 1.0,
    pre_eps: float = 1e-6,
    sinkhorn_eps: float = 1e-6,
    sinkhorn_repeat: int = 10,
    n_splits: int = 16,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Reads a sublayer's input from the stream `residual` (..., n, h), where n is `mhc_mult`.

    A token's n·h values are RMS-normalised, with `norm_eps` and `norm_weight` (n·h,), and projected by `fn`
    (n(n + 2), n·h). Times `scale` (3,) and plus `base` (n(n + 2),), those are the logits of three mixes: pre is a
    sigmoid plus `pre_eps`, post a sigmoid times `post_mult_value`, and comb `sinkhorn_normalize` with `sinkhorn_repeat`
    and `sinkhorn_eps`. `n_splits` changes nothing: the projection is split by its width alone.
    Returns Σ_i pre[i] · residual[i] (..., h), and the pair post (..., n, 1) and comb (..., n, n) for `mhc_post`.

    >>> stream = mamba3.mhc.expand_to_mhc(torch.randn(5, 8), 4)
    >>> x, (post, comb) = mamba3.mhc.mhc_pre(stream, torch.randn(24, 32), torch.ones(3), torch.zeros(24))
    >>> mamba3.mhc.mhc_post(x.relu(), stream, post, comb).shape
    torch.Size([5, 4, 8])
    """
    tensors = _projection(residual, fn, scale, base, norm_weight, mhc_mult, n_splits, head=False)
    check_count("sinkhorn_repeat", sinkhorn_repeat)
    p = Pre(
        *tensors,
        checks.eps("norm_eps", norm_eps),
        checks.eps("pre_eps", pre_eps),
        checks.number("post_mult_value", post_mult_value),
        checks.eps("sinkhorn_eps", sinkhorn_eps),
        sinkhorn_repeat,
    )
    layer_input, post, comb, *_ = PRE(*p)
    *lead, n, h = residual.shape
    return layer_input.view(*lead, h), (post.view(*lead, n, 1), comb.view(*lead, n, n))


def mhc_post(
    x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor, out: Tensor | None = None
) -> Tensor:
    """Adds a sublayer's output `x` (..., h) to the stream: out[j] = post[j] · x + Σ_i comb[i, j] · residual[i].

    `residual` is (..., n, h), and `post_layer_mix` (..., n, 1) and `comb_res_mix` (..., n, n) come from `mhc_pre`.
    Returns the next stream in residual's shape and dtype. If `out` is given it is written there; it may be `residual`.
    """
    checks.stream(residual)
    *lead, n, h = residual.shape
    checks.companion("x", x, residual, "..., h", (*lead, h))
    checks.companion("post_layer_mix", post_layer_mix, residual, "..., n, 1", (*lead, n, 1))
    checks.companion("comb_res_mix", comb_res_mix, residual, "..., n, n", (*lead, n, n))
    wide = wide_dtype(x, residual, post_layer_mix, comb_res_mix)
    post, comb = post_layer_mix.reshape(-1, n).to(wide), comb_res_mix.reshape(-1, n, n).to(wide)
    x, stream = x.reshape(-1, h), residual.reshape(-1, n, h)
    if out is None:
        return _shaped(POST(x, stream, post, comb), residual.shape)

    checks.companion("out", out, residual, "..., n, h", (*lead, n, h))
    if out.dtype != residual.dtype:
        raise TypeError(f"out must have residual's dtype, {residual.dtype}, got {out.dtype}")
    tensors = (out, x, stream, post, comb)
    if needs_gradient(tensors):
        stream = stream.clone() if out is residual else stream  # backward reads the old values
    elif is_plain(tensors) and _writable(out, stream, x, post, comb):
        POST.fill((x, stream, post, comb), (out.view(stream.shape),))
        torch.autograd.graph.increment_version(out)
        return out
    return out.copy_(POST(x, stream, post, comb).view(residual.shape))


def mhc_head(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    mhc_mult: int = 4,
    pre_eps: float = 1e-6,
    n_splits: int = 16,
) -> Tensor:
    """Closes the stream with the mix pre alone, and returns (..., h).

    The arguments are those of `mhc_pre`, but `fn` is (n, n·h), `scale` () or (1,), and `base` (n,).
    """
    tensors = _projection(residual, fn, scale, base, norm_weight, mhc_mult, n_splits, head=True)
    p = Pre(*tensors, checks.eps("norm_eps", norm_eps), checks.eps("pre_eps", pre_eps))
    return _shaped(PRE(*p)[0], (*residual.shape[:-2], residual.shape[-1]))


def sinkhorn_normalize(x: Tensor, repeat: int = 10, eps: float = 1e-6) -> Tensor:
    """Returns nearly doubly stochastic matrices in the shape and dtype of the logits `x` (..., n, n).

    Softmax of each row plus `eps`, a normalisation of the columns, then `repeat` − 1 rounds of rows and columns. Each
    divisor is its sum plus eps.
    """
    check_floating("x", x)
    least, most = MIN_COPIES, MAX_COPIES
    if x.dim() < 2 or x.shape[-2] != x.shape[-1] or not least <= x.shape[-1] <= most:
        raise ValueError(f"x must have shape (..., n, n) with n from {least} to {most}, got {tuple(x.shape)}")
    check_count("repeat", repeat)
    logits = x.reshape(-1, *x.shape[-2:]).to(wide_dtype(x))
    return SINKHORN(logits, repeat, checks.eps("eps", eps)).view(x.shape).to(x.dtype)


def _projection(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_weight: Tensor | None,
    mhc_mult: int,
    n_splits: int,
    head: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The four tensors of a `Pre`."""
    checks.stream(residual)
    checks.copies(mhc_mult)
    check_count("n_splits", n_splits)
    n, h = residual.shape[-2:]
    if n != mhc_mult:
        raise ValueError(f"mhc_mult is {mhc_mult}, but residual has {n} copies in its shape {tuple(residual.shape)}")
    rows, M, parts = ("n", n, 1) if head else ("n(n + 2)", n * (n + 2), 3)
    checks.companion("fn", fn, residual, f"{rows}, n·h", (M, n * h))
    check_floating("scale", scale)
    scale = scale.view(1) if head and scale.dim() == 0 else scale
    checks.companion("scale", scale, residual, "parts,", (parts,))
    checks.companion("base", base, residual, f"{rows},", (M,))
    if norm_weight is not None:
        checks.companion("norm_weight", norm_weight, residual, "n·h,", (n * h,))
    wide = wide_dtype(residual, fn, scale, base, norm_weight)
    fn = fn.to(wide) if norm_weight is None else fn.to(wide) * norm_weight
    return residual.reshape(-1, n, h), fn, scale.to(wide), base.to(wide)


def _shaped(result: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A result that nothing else holds, and to autograd no view: FSDP2 warns of a unit that returns one."""
    return torch.ops.aten._unsafe_view.default(result, shape) if result.requires_grad else result.view(shape)


def _writable(out: Tensor, stream: Tensor, *others: Tensor) -> bool:
    """Whether a kernel may write `out` while it reads the rest. It reads a column of the stream before writing it."""
    in_place = stream.data_ptr() == out.data_ptr() and stream.is_contiguous()
    read = others if in_place else (stream, *others)
    return out.is_contiguous() and all(x.untyped_storage().data_ptr() != out.untyped_storage().data_ptr() for x in read)
