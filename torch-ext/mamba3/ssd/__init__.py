"""Mamba-2, with the functions, arguments and layouts of `mamba_ssm`."""

from .combined import mamba_chunk_scan, mamba_chunk_scan_combined
from .selective import ssd_selective_scan
from .update import selective_state_update

__all__ = ["mamba_chunk_scan", "mamba_chunk_scan_combined", "selective_state_update", "ssd_selective_scan"]
