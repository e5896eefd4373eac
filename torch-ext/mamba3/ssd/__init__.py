"""Mamba-2 (state-space duality), with the names, layouts and results of `mamba_ssm`."""

from .reference import (
    chunk_scan_ref,
    chunk_state_ref,
    mamba_split_conv1d_scan_ref,
    ssd_chunk_scan_combined_ref,
    state_passing_ref,
)

__all__ = [
    "chunk_scan_ref",
    "chunk_state_ref",
    "mamba_split_conv1d_scan_ref",
    "ssd_chunk_scan_combined_ref",
    "state_passing_ref",
]
