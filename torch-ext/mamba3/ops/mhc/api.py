"""The public functions. Arithmetic is float32, or float64 if any tensor is."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._runtime import torch_compat
from ..._runtime.checks import Shapes, check_count, check_number, check_tensor, optional
from ..._runtime.op import is_plain, needs_gradient
from ..._runtime.precision import wide_dtype
from . import operators
from .args import Pre

MIN_COPIES, MAX_COPIES = 2, 8  # a thread holds a token's n(n + 1) mixes, and their gradients, in registers
EPS = 1e-6
_COPIES = f"n from {MIN_COPIES} to {MAX_COPIES}"

_STREAM = {"residual": "..., n, h"}
_DERIVED = {"n·h": lambda sizes: sizes["n"] * sizes["h"], "n(n + 2)": lambda sizes: sizes["n"] * (sizes["n"] + 2)}
_PRE, _HEAD = (
    Shapes(_STREAM | {"fn": f"{M}, n·h", "scale": scale, "base": M, "norm_weight": optional("n·h")}, where=_DERIVED)
    for M, scale in (("n(n + 2)", "3"), ("n", "1 | "))
)
_BRANCH = Shapes(_STREAM | {"x": "..., h"})
_POST = Shapes(
    _STREAM | {"x": "..., h", "post_layer_mix": "..., n, 1", "comb_res_mix": "..., n, n", "out": optional("..., n, h")}
)


def expand_to_mhc(hidden: Tensor, mhc_mult: int) -> Tensor:
    """Opens the stream: returns `mhc_mult` copies of `hidden` (..., h) as (..., n, h), each in memory of its own."""
    check_tensor("hidden", hidden)
    check_copies(mhc_mult)
    *lead, h = hidden.shape or (0,)
    if h == 0:
        raise ValueError(f"hidden must have shape (..., h) with h ≥ 1, got {tuple(hidden.shape)}")
    return operators.expand(hidden.reshape(-1, h), mhc_mult).view(*lead, mhc_mult, h)


def mhc_pre(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = EPS,
    mhc_mult: int = 4,
    post_mult_value: float = 1.0,
    pre_eps: float = EPS,
    sinkhorn_eps: float = EPS,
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
    p = Pre(
        *_projection(_PRE, residual, fn, scale, base, norm_weight, mhc_mult, n_splits),
        norm_eps=check_number("norm_eps", norm_eps, least=0),
        pre_eps=check_number("pre_eps", pre_eps, least=0),
        post_mult=check_number("post_mult_value", post_mult_value),
        sinkhorn_eps=check_number("sinkhorn_eps", sinkhorn_eps, least=0),
        repeat=check_count("sinkhorn_repeat", sinkhorn_repeat),
    )
    layer_input, post, comb, _ = operators.pre(p)
    *lead, n, h = residual.shape
    return layer_input.view(*lead, h), (post.view(*lead, n, 1), comb.view(*lead, n, n))


def mhc_post(
    x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor, out: Tensor | None = None
) -> Tensor:
    """Adds a sublayer's output `x` (..., h) to the stream: out[j] = post[j] · x + Σ_i comb[i, j] · residual[i].

    `residual` is (..., n, h), and `post_layer_mix` (..., n, 1) and `comb_res_mix` (..., n, n) come from `mhc_pre`.
    Returns the next stream in residual's shape and dtype. If `out` is given it is written there; it may be `residual`.

    out saves a copy only if it is contiguous and the call has no gradients. In training, do not overwrite a stream that
    `mhc_pre` has read: its backward needs the old values, and raises.
    """
    n, h = _check_stream(residual)
    _POST.check(residual, x, post_layer_mix, comb_res_mix, out)
    wide = wide_dtype(x, residual, post_layer_mix, comb_res_mix)
    post, comb = post_layer_mix.reshape(-1, n).to(wide), comb_res_mix.reshape(-1, n, n).to(wide)
    x, stream = x.reshape(-1, h), residual.reshape(-1, n, h)
    if out is None:
        return _shaped(operators.post(x, stream, post, comb), residual.shape)

    if out.dtype != residual.dtype:
        raise TypeError(f"out must have residual's dtype, {residual.dtype}, got {out.dtype}")
    tensors = (out, x, stream, post, comb)
    if needs_gradient(tensors):
        stream = stream.clone() if out is residual else stream  # backward reads the old values
    elif is_plain(tensors) and _writable(out, stream, x, post, comb):
        operators.post.fill(x, stream, post, comb, out.view_as(stream))
        torch.autograd.graph.increment_version(out)
        return out
    return out.copy_(operators.post(x, stream, post, comb).view(residual.shape))


def connect(
    residual: Tensor,
    branch: Callable[[Tensor], Tensor],
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    mhc_mult: int,
    post_mult_value: float,
    sinkhorn_repeat: int,
) -> Tensor:
    """`mhc_pre`, `branch` and `mhc_post`, with the same bits. Its backward writes the stream's gradient only once."""
    tensors = _projection(_PRE, residual, fn, scale, base, None, mhc_mult, 1)
    p = Pre(*tensors, EPS, EPS, post_mult_value, EPS, check_count("sinkhorn_repeat", sinkhorn_repeat))
    *lead, n, h = residual.shape
    if torch.is_grad_enabled():
        layer_input, post, comb, _, link = operators.linked_pre(p, dense=torch.compiler.is_compiling())
    else:
        (layer_input, post, comb, _), link = operators.pre(p), None
    x = branch(layer_input.view(*lead, h))
    _BRANCH.check(residual, x)
    wide = wide_dtype(x, post)
    x, post, comb = x.reshape(-1, h), post.to(wide), comb.to(wide)
    if link is None:
        return _shaped(operators.post(x, p.residual, post, comb), residual.shape)
    return _shaped(operators.linked_post(x, p.residual.detach(), post, comb, link), residual.shape)


def mhc_head(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = EPS,
    mhc_mult: int = 4,
    pre_eps: float = EPS,
    n_splits: int = 16,
) -> Tensor:
    """Closes the stream with the mix pre alone, and returns (..., h).

    The arguments are those of `mhc_pre`, but `fn` is (n, n·h), `scale` () or (1,), and `base` (n,).
    """
    tensors = _projection(_HEAD, residual, fn, scale, base, norm_weight, mhc_mult, n_splits)
    p = Pre(*tensors, check_number("norm_eps", norm_eps, least=0), check_number("pre_eps", pre_eps, least=0))
    hidden, *_ = operators.pre(p)
    return _shaped(hidden, (*residual.shape[:-2], residual.shape[-1]))


def sinkhorn_normalize(x: Tensor, repeat: int = 10, eps: float = EPS) -> Tensor:
    """Returns nearly doubly stochastic matrices in the shape and dtype of the logits `x` (..., n, n).

    Softmax of each row plus `eps`, a normalisation of the columns, then `repeat` − 1 rounds of rows and columns. Each
    divisor is its sum plus eps.
    """
    if check_tensor("x", x).dim() < 2 or x.shape[-2] != x.shape[-1] or not MIN_COPIES <= x.shape[-1] <= MAX_COPIES:
        raise ValueError(f"x must have shape (..., n, n) with {_COPIES}, got {tuple(x.shape)}")
    logits = x.reshape(-1, *x.shape[-2:]).to(wide_dtype(x))
    comb = operators.sinkhorn(logits, check_count("repeat", repeat), check_number("eps", eps, least=0))
    return comb.view_as(x).to(x.dtype)


def check_copies(mhc_mult: int) -> None:
    if not MIN_COPIES <= check_count("mhc_mult", mhc_mult) <= MAX_COPIES:
        raise ValueError(f"mhc_mult must be from {MIN_COPIES} to {MAX_COPIES}, got {mhc_mult}")


def _check_stream(residual: Tensor) -> tuple[int, int]:
    """n and h. Their limits come before the other tensors' shapes, which would take the blame."""
    n, h = residual.shape[-2:] if check_tensor("residual", residual).dim() >= 2 else (0, 0)
    if not MIN_COPIES <= n <= MAX_COPIES or h == 0:
        raise ValueError(f"residual must have shape (..., n, h) with {_COPIES} and h ≥ 1, got {tuple(residual.shape)}")
    return n, h


def _projection(
    shapes: Shapes,
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_weight: Tensor | None,
    mhc_mult: int,
    n_splits: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The four tensors of a `Pre`."""
    n, h = _check_stream(residual)
    check_copies(mhc_mult)
    check_count("n_splits", n_splits)
    if n != mhc_mult:
        raise ValueError(f"mhc_mult is {mhc_mult}, but residual has {n} copies in its shape {tuple(residual.shape)}")
    shapes.check(residual, fn, scale, base, norm_weight)
    wide = wide_dtype(residual, fn, scale, base, norm_weight)
    fn = fn.to(wide) if norm_weight is None else fn.to(wide) * norm_weight
    return residual.reshape(-1, n, h), fn, (scale if scale.dim() else scale.view(1)).to(wide), base.to(wide)


def _shaped(result: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A result that nothing else holds, and to autograd no view: FSDP2 warns of a unit that returns one."""
    return torch_compat.unsafe_view(result, shape) if result.requires_grad else result.view(*shape)


def _writable(out: Tensor, stream: Tensor, *others: Tensor) -> bool:
    """Whether a kernel may write `out` while it reads the rest. It reads a column of the stream before writing it."""
    in_place = stream.data_ptr() == out.data_ptr() and stream.is_contiguous()
    read = others if in_place else (stream, *others)
    return out.is_contiguous() and all(x.untyped_storage().data_ptr() != out.untyped_storage().data_ptr() for x in read)
