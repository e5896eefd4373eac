"""Mamba-2 (state-space duality), with the functions, arguments and layouts of `mamba_ssm`.

The stages of the chunked scan are Triton kernels. Each compiles once for each dtype, set of optional arguments, and
class of widths and strides. Nothing is tuned at run time, and if P and N are multiples of 16, a new S or batch size
compiles nothing. Without triton, or on a GPU that it does not serve, they run in PyTorch after one warning.

The references, whose names end in `_ref`, share no code with the kernels, and compute in float32 or float64.
"""

from ..ops.conv.api import causal_conv1d_draft, causal_conv1d_fn, causal_conv1d_update, causal_conv1d_varlen_states
from ..ops.delayed.api import selective_state_draft
from ..ops.gated_norm import rmsnorm_fn
from ..ops.mamba2_mixer.api import mamba_split_conv1d_scan_combined
from ..ops.mamba2_scan import mamba_chunk_scan, mamba_chunk_scan_combined
from ..ops.stages.api import (
    _chunk_cumsum_fwd,
    _chunk_state_fwd,
    _state_passing_fwd,
    chunk_scan,
    chunk_state,
    chunk_state_varlen,
    state_passing,
)
from ..ops.state_update import selective_state_update
from .decoding_reference import (
    causal_conv1d_ref,
    causal_conv1d_update_ref,
    causal_conv1d_varlen_states_ref,
    selective_state_update_ref,
)
from .norm import RMSNorm
from .reference import (
    chunk_scan_ref,
    chunk_state_ref,
    mamba_split_conv1d_scan_ref,
    ssd_chunk_scan_combined_ref,
    state_passing_ref,
)
from .selective import ssd_selective_scan

__all__ = [
    "RMSNorm",
    "_chunk_cumsum_fwd",
    "_chunk_state_fwd",
    "_state_passing_fwd",
    "causal_conv1d_draft",
    "causal_conv1d_fn",
    "causal_conv1d_ref",
    "causal_conv1d_update",
    "causal_conv1d_update_ref",
    "causal_conv1d_varlen_states",
    "causal_conv1d_varlen_states_ref",
    "chunk_scan",
    "chunk_scan_ref",
    "chunk_state",
    "chunk_state_ref",
    "chunk_state_varlen",
    "mamba_chunk_scan",
    "mamba_chunk_scan_combined",
    "mamba_split_conv1d_scan_combined",
    "mamba_split_conv1d_scan_ref",
    "rmsnorm_fn",
    "selective_state_draft",
    "selective_state_update",
    "selective_state_update_ref",
    "ssd_chunk_scan_combined_ref",
    "ssd_selective_scan",
    "state_passing",
    "state_passing_ref",
]
