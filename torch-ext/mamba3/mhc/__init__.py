"""Manifold-constrained hyper-connections: a residual stream of n copies, mixed around each sublayer.

The Triton kernels compile at their first use for each number of copies, dtype and layout, and are not tuned at run
time. They read strided tensors in place, unless the leading axes cannot be viewed as one. Accesses are 16 bytes wide if
the last stride is 1, the width and the other strides are multiples of 16, and the address is a multiple of 16 bytes.
The projection splits its weight into three bfloat16 terms, which keeps float32's accuracy on tensor cores.
"""

from ..ops.mhc.api import expand_to_mhc, mhc_head, mhc_post, mhc_pre, sinkhorn_normalize
from ..ops.mhc.reference import mhc_head_ref, mhc_post_ref, mhc_pre_ref, sinkhorn_normalize_ref
from .modules import HyperConnection, HyperHead

__all__ = [
    "HyperConnection",
    "HyperHead",
    "expand_to_mhc",
    "mhc_head",
    "mhc_head_ref",
    "mhc_post",
    "mhc_post_ref",
    "mhc_pre",
    "mhc_pre_ref",
    "sinkhorn_normalize",
    "sinkhorn_normalize_ref",
]
