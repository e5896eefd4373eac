"""The operators. Each allocates its results, which its namesake in either form fills in. Tokens are on one axis."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from ..._runtime.backends import TritonForms
from ..._runtime.op import NAMES, Gradients, empty_gradients, operator
from . import portable
from .args import Kept, Pre


@functools.cache
def _kernels() -> ModuleType:
    from . import kernels

    return kernels


_FORMS = TritonForms("mamba3.mhc", portable, _kernels, first_decides=True)  # the head's dpost and dcomb are empty


def _operator(name: str, **options: Any) -> Callable[..., Any]:
    return operator(f"mhc_{name}", fill=_FORMS.fill(name), user=_FORMS.user, hint="; its references have", **options)


@_operator("expand")
def expand(hidden: Tensor, n: int) -> Tensor:
    T, h = hidden.shape
    return hidden.new_empty(T, n, h)


@_operator("expand_backward", backward_of=expand)
def expand_backward(dout: Tensor) -> Gradients:
    T, _, h = dout.shape
    return {"hidden": dout.new_empty(T, h)}


@_operator("post")
def post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return residual.new_empty(*residual.shape)


@_operator("post_backward", backward_of=post)
def post_backward(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, dout: Tensor) -> Gradients:
    return empty_gradients(x=x, residual=residual, post=post, comb=comb)


@_operator("sinkhorn")
def sinkhorn(x: Tensor, repeat: int, eps: float) -> Tensor:
    return x.new_empty(x.shape)


@_operator("sinkhorn_backward", backward_of=sinkhorn)
def sinkhorn_backward(x: Tensor, dout: Tensor, repeat: int, eps: float) -> Gradients:
    return empty_gradients(x=x)


@_operator("pre", results=("input", "post", "comb", "kept"))
def pre(p: Pre) -> tuple[Tensor, Tensor, Tensor, Kept]:
    (T, n, h), wide = p.residual.shape, p.fn.new_empty
    side = 0 if p.head else n
    kept = Kept(pre=wide(T, n), m=wide(T, p.fn.shape[0]), rstd=wide(T))
    return p.residual.new_empty(T, h), wide(T, side), wide(T, side, side), kept


@_operator("pre_backward", backward_of=pre)
def pre_backward(p: Pre, kept: Kept, dinput: Tensor, dpost: Tensor, dcomb: Tensor) -> Gradients:
    return empty_gradients(residual=p.residual, fn=p.fn, scale=p.scale, base=p.base)


# `pre` and `post` around one branch, with one gradient of the stream between them. The stream's gradient has the term
# comb · dout, which `post_backward` writes out for autograd to add to the rest. Here dout itself travels, as the
# gradient of `link`, and the kernel that writes the rest mixes it in. So `link` must go from `linked_pre` to
# `linked_post` and nowhere else, together with the same stream and the same comb.


@_operator("linked_pre", results=("input", "post", "comb", "kept", "link"))
def linked_pre(p: Pre, dense: bool) -> tuple[Tensor, Tensor, Tensor, Kept, Tensor]:
    """Nothing reads the link's values, so it is one element, expanded.

    A compiler asks for a `dense` one, which is never written and lives only while the branch runs forward: at a graph
    break, torch 2.12 copies each result's gradient into that result's strides.
    """
    layer_input, post, comb, kept = pre.function(p)
    link = p.residual.new_empty(p.residual.shape) if dense else p.residual.new_zeros(()).expand(p.residual.shape)
    return layer_input, post, comb, kept, link


@_operator("linked_pre_backward", backward_of=linked_pre)
def linked_pre_backward(
    p: Pre, kept: Kept, dinput: Tensor, dpost: Tensor, dcomb: Tensor, comb: Tensor, dlink: Tensor | None
) -> Gradients:
    return pre_backward.function(p, kept, dinput, dpost, dcomb)


@_operator("linked_post")
def linked_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, link: Tensor) -> Tensor:
    return residual.new_empty(*residual.shape)


@_operator("linked_post_backward", backward_of=linked_post)
def linked_post_backward(x: Tensor, residual: Tensor, post: Tensor, dout: Tensor) -> Gradients:
    T, n, _ = residual.shape
    return empty_gradients(x=x, post=post) | {"comb": post.new_empty(T, n, n)}


def _linked_post_gradients(x: Tensor, residual: Tensor, post: Tensor, dout: Tensor) -> Gradients:
    return linked_post_backward(x, residual, post, dout) | {"link": dout}  # no operator may return its argument


linked_post.differentiate(_linked_post_gradients)

FAKE_OPS = tuple(name for name in NAMES if "::mhc_" in name)
