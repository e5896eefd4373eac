"""The definitions, in plain PyTorch. They check nothing, and have derivatives of every order."""

from contextlib import nullcontext

import torch
from torch import Tensor

from ..._runtime.precision import wide_dtype


def sinkhorn_normalize_ref(x: Tensor, repeat: int = 10, eps: float = 1e-6) -> Tensor:
    """The definition in plain PyTorch, with the same result. The arguments are those of `sinkhorn_normalize`."""
    y = x.to(wide_dtype(x)).softmax(-1) + eps
    for axis in sinkhorn_axes(repeat):
        y = y / (y.sum(axis, keepdim=True) + eps)
    return y.to(x.dtype)


def sinkhorn_axes(repeat: int) -> list[int]:
    """The axis that each normalisation sums over: columns come first and last."""
    return [-2] + [-1, -2] * (repeat - 1)


def mhc_post_ref(x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor) -> Tensor:
    """The definition in plain PyTorch, with the same result. The arguments are those of `mhc_post`."""
    wide = wide_dtype(x, residual, post_layer_mix, comb_res_mix)
    out = post_layer_mix.to(wide) * x.to(wide).unsqueeze(-2)
    # As a matrix product, comb's gradient would be one long running sum, and subject to TF32 and autocast.
    for weights, copy in zip(comb_res_mix.to(wide).unbind(-2), residual.to(wide).unbind(-2), strict=True):
        out = out + weights.unsqueeze(-1) * copy.unsqueeze(-2)
    return out.to(residual.dtype)


def mhc_pre_ref(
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
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The definition in plain PyTorch, with the same result. The arguments are those of `mhc_pre`."""
    n, stream = mhc_mult, residual.to(wide_dtype(residual, fn, scale, base, norm_weight))
    m, bases = _project(stream, fn, norm_weight, norm_eps).split([n, n, n * n], -1), base.split([n, n, n * n])
    z_pre, z_post, z_comb = (m[k] * scale[k] + bases[k] for k in range(3))
    pre, post = z_pre.sigmoid() + pre_eps, z_post.sigmoid() * post_mult_value
    comb = sinkhorn_normalize_ref(z_comb.unflatten(-1, (n, n)), sinkhorn_repeat, sinkhorn_eps)
    return (pre.unsqueeze(-1) * stream).sum(-2).to(residual.dtype), (post.unsqueeze(-1), comb)


def mhc_head_ref(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    mhc_mult: int = 4,
    pre_eps: float = 1e-6,
) -> Tensor:
    """The definition in plain PyTorch, with the same result. The arguments are those of `mhc_head`."""
    stream = residual.to(wide_dtype(residual, fn, scale, base, norm_weight))
    pre = (_project(stream, fn, norm_weight, norm_eps) * scale + base).sigmoid() + pre_eps
    return (pre.unsqueeze(-1) * stream).sum(-2).to(residual.dtype)


def _project(stream: Tensor, fn: Tensor, norm_weight: Tensor | None, eps: float) -> Tensor:
    r, fn = stream.flatten(-2), fn.to(stream.dtype)
    with nullcontext() if r.is_meta else torch.autocast(r.device.type, enabled=False):
        m = r @ (fn if norm_weight is None else fn * norm_weight).T
    return m * torch.rsqrt(r.square().mean(-1, keepdim=True) + eps)
