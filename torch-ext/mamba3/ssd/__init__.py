"""Mamba-2, with the functions, arguments and layouts of `mamba_ssm`."""

from .combined import mamba_chunk_scan, mamba_chunk_scan_combined
from .conv.api import causal_conv1d_fn, causal_conv1d_update
from .norm.api import rmsnorm_fn
from .selective import ssd_selective_scan
from .split.api import mamba_split_conv1d_scan_combined
from .update import selective_state_update

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "mamba_chunk_scan",
    "mamba_chunk_scan_combined",
    "mamba_split_conv1d_scan_combined",
    "rmsnorm_fn",
    "selective_state_update",
    "ssd_selective_scan",
]
