"""The order of `mhc_pre`'s kernels. Each pass reads the stream twice, with a sum over all its columns in between."""

from torch import Tensor

from ..args import Kept, Pre
from .linked import fits, linked_backward
from .mixes import mixes, mixes_backward
from .projection import project, project_backward
from .streams import gather, gather_backward
from .streams import post as scatter


def pre(p: Pre, layer_input: Tensor, post: Tensor, comb: Tensor, kept: Kept) -> None:
    mixes(p, *project(p), post, comb, kept)
    gather(p.residual, kept.pre, layer_input)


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
    dpre = kept.pre.new_empty(kept.pre.shape)
    gather_backward(p.residual, dinput, dpre)
    g, shrink = mixes_backward(p, kept, dpre, dpost, dcomb, dscale, dbase)
    weights = kept.pre.contiguous()
    if comb is None or dout is None:
        project_backward(p, weights, dinput[:, None].expand_as(dresidual), g, shrink, dresidual, dfn)
    elif fits(p.residual.shape[1]):
        linked_backward(p, weights, dinput, g, shrink, comb, dout, dresidual, dfn)
    else:  # pre · dinput + comb · dout first, and then the rest in place
        scatter(dinput, dout, weights, comb.mT, dresidual)
        project_backward(p, weights.new_ones(weights.shape), dresidual, g, shrink, dresidual, dfn)
