"""Mamba-2 (state-space duality), with the names, layouts and results of `mamba_ssm`."""

from .reference import (
    chunk_scan_ref,
    chunk_state_ref,
    mamba_split_conv1d_scan_ref,
    ssd_chunk_scan_combined_ref,
    state_passing_ref,
)
from .stages.api import (
    _chunk_cumsum_fwd,
    _chunk_state_fwd,
    _state_passing_fwd,
    chunk_scan,
    chunk_state,
    chunk_state_varlen,
    state_passing,
)

__all__ = [
    "_chunk_cumsum_fwd",
    "_chunk_state_fwd",
    "_state_passing_fwd",
    "chunk_scan",
    "chunk_scan_ref",
    "chunk_state",
    "chunk_state_ref",
    "chunk_state_varlen",
    "mamba_split_conv1d_scan_ref",
    "ssd_chunk_scan_combined_ref",
    "state_passing",
    "state_passing_ref",
]
