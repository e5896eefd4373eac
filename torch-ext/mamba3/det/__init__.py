"""Reductions whose bits do not depend on how the work is split."""

from ..ops.det.api import det_combine, det_finalize, det_gemm, det_gemm_partial, det_sum
from ..ops.det.distributed import det_all_reduce
from .linear import DetLinear

__all__ = ["DetLinear", "det_all_reduce", "det_combine", "det_finalize", "det_gemm", "det_gemm_partial", "det_sum"]
