"""The order of `mhc_pre`'s kernels. Each pass reads the stream twice, with a sum over all its columns in between."""

from torch import Tensor

from ..args import Kept, Pre
from .mixes import mixes, mixes_backward
from .projection import project, project_backward
from .streams import gather, gather_backward


def pre(p: Pre, layer_input: Tensor, post: Tensor, comb: Tensor, kept: Kept) -> None:
    mixes(p, *project(p), post, comb, kept)
    gather(p.residual, kept.pre, layer_input)


def pre_backward(p: Pre, kept: Kept, dinput: Tensor, dpost: Tensor, dcomb: Tensor, *grads: Tensor) -> None:
    dresidual, dfn, dscale, dbase = grads
    dpre = kept.pre.new_empty(kept.pre.shape)
    gather_backward(p.residual, dinput, dpre)
    g, shrink = mixes_backward(p, kept, dpre, dpost, dcomb, dscale, dbase)
    project_backward(p, kept.pre.contiguous(), dinput, g, shrink, dresidual, dfn)
