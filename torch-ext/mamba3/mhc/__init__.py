"""Manifold-constrained hyper-connections: a residual stream of n copies, mixed around each sublayer."""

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
