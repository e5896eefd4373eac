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


FAKE_OPS = tuple(name for name in NAMES if "::mhc_" in name)
