"""The operators in PyTorch. Each function takes its operator's arguments, then the results to fill in."""

import torch
from torch import Tensor

from ..._runtime.precision import wide_dtype
from .args import Kept, Pre
from .reference import mhc_post_ref, sinkhorn_axes, sinkhorn_normalize_ref


def expand(hidden: Tensor, n: int, out: Tensor) -> None:
    out.copy_(hidden[:, None])


def expand_backward(dout: Tensor, dhidden: Tensor) -> None:
    dhidden.copy_(dout.sum(1, dtype=wide_dtype(dout)))


def post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, out: Tensor) -> None:
    out.copy_(mhc_post_ref(x, residual, post[..., None], comb))


def post_backward(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, dout: Tensor, *grads: Tensor) -> None:
    dx, dresidual, dpost, dcomb = grads
    linked_post_backward(x, residual, post, dout, dx, dpost, dcomb)
    dresidual.copy_(_unmixed(comb, dout))


def linked_post(x: Tensor, residual: Tensor, weights: Tensor, comb: Tensor, link: Tensor, out: Tensor) -> None:
    post(x, residual, weights, comb, out)


def linked_post_backward(x: Tensor, residual: Tensor, post: Tensor, dout: Tensor, *grads: Tensor) -> None:
    dx, dpost, dcomb = grads
    dout = dout.to(post.dtype)
    dx.copy_((post[..., None] * dout).sum(1))
    dpost.copy_((x[:, None] * dout).sum(2))
    for i in range(residual.shape[1]):
        dcomb[:, i] = (residual[:, i, None] * dout).sum(2)


def sinkhorn(x: Tensor, repeat: int, eps: float, out: Tensor) -> None:
    out.copy_(sinkhorn_normalize_ref(x, repeat, eps))


def sinkhorn_backward(x: Tensor, dout: Tensor, repeat: int, eps: float, dx: Tensor) -> None:
    softmax = x.softmax(-1)
    y, steps = softmax + eps, []
    for axis in sinkhorn_axes(repeat):
        divisor = y.sum(axis, keepdim=True) + eps
        y = y / divisor
        steps.append((axis, divisor, y))
    for axis, divisor, y in reversed(steps):
        dout = (dout - (dout * y).sum(axis, keepdim=True)) / divisor
    dx.copy_(softmax * (dout - (dout * softmax).sum(-1, keepdim=True)))


def pre(p: Pre, layer_input: Tensor, post: Tensor, comb: Tensor, kept: Kept) -> None:
    stream = p.residual.to(p.fn.dtype)
    r = stream.flatten(1)
    kept.rstd.copy_(torch.rsqrt(r.square().mean(1) + p.norm_eps))
    kept.m.copy_(r @ p.fn.T * kept.rstd[:, None])
    z_pre, *others = _logits(p, kept.m)
    kept.pre.copy_(z_pre.sigmoid() + p.pre_eps)
    layer_input.copy_((kept.pre[..., None] * stream).sum(1))
    if not p.head:
        z_post, z_comb = others
        post.copy_(z_post.sigmoid() * p.post_mult)
        sinkhorn(z_comb.reshape(comb.shape), p.repeat, p.sinkhorn_eps, comb)


def pre_backward(p: Pre, kept: Kept, dinput: Tensor, dpost: Tensor, dcomb: Tensor, *grads: Tensor) -> None:
    linked_pre_backward(p, kept, dinput, dpost, dcomb, None, None, *grads)


def linked_pre(p: Pre, dense: bool, layer_input: Tensor, post: Tensor, comb: Tensor, kept: Kept, link: Tensor) -> None:
    pre(p, layer_input, post, comb, kept)


def linked_pre_backward(
    p: Pre,
    kept: Kept,
    dinput: Tensor,
    dpost: Tensor,
    dcomb: Tensor,
    comb: Tensor | None,
    dout: Tensor | None,
    *grads: Tensor,
) -> None:
    dresidual, dfn, dscale, dbase = grads
    stream, (z_pre, *others) = p.residual.to(p.fn.dtype), _logits(p, kept.m)
    dz = [(stream * dinput[:, None]).sum(2) * _slope(z_pre)]
    if not p.head:
        (z_post, z_comb), dz_comb = others, dcomb.new_empty(dcomb.shape)
        sinkhorn_backward(z_comb.reshape(dcomb.shape), dcomb, p.repeat, p.sinkhorn_eps, dz_comb)
        dz += [dpost * p.post_mult * _slope(z_post), dz_comb.flatten(1)]
    dbase.copy_(torch.cat(dz, 1).sum(0))
    dscale.copy_(torch.stack([(d * m).sum() for d, m in zip(dz, _parts(p, kept.m), strict=True)]))

    r, rstd = stream.flatten(1), kept.rstd[:, None]
    g = torch.cat([d * scale for d, scale in zip(dz, p.scale, strict=True)], 1) * rstd  # the gradient of fn r
    dfn.copy_(g.T @ r)
    dr = g @ p.fn - r * ((g * kept.m).sum(1, keepdim=True) * rstd / r.shape[1])
    dr = dr.reshape(stream.shape) + kept.pre[..., None] * dinput[:, None]
    dresidual.copy_(dr if comb is None or dout is None else dr + _unmixed(comb, dout))


def _unmixed(comb: Tensor, dout: Tensor) -> Tensor:
    """The stream's gradient through `post`: Σ_j comb[i, j] · dout[j]."""
    return torch.stack([(row[..., None] * dout).sum(1) for row in comb.unbind(1)], 1)


def _parts(p: Pre, x: Tensor) -> tuple[Tensor, ...]:
    n = p.residual.shape[1]
    return (x,) if p.head else x.tensor_split([n, 2 * n], -1)


def _logits(p: Pre, m: Tensor) -> list[Tensor]:
    return [part * scale + base for part, scale, base in zip(_parts(p, m), p.scale, _parts(p, p.base), strict=True)]


def _slope(z: Tensor) -> Tensor:
    return z.sigmoid() * (-z).sigmoid()
