"""The stages as Triton kernels. Importing this imports triton.

Each function takes its operator's arguments, none of them empty, then the contiguous results to fill in. Tensors with
a channel axis are read through their strides; the small ones are made contiguous. Counts that change from call to call
are not specialised on, so a new S compiles nothing. Every sum has one order: there are no atomics.
"""

from .backward import chunk_scan_backward, chunk_state_backward
from .cumsum import chunk_cumsum
from .mixing import chunk_scan
from .passing import state_passing, state_passing_backward
from .states import chunk_state, chunk_state_varlen

__all__ = [
    "chunk_cumsum",
    "chunk_scan",
    "chunk_scan_backward",
    "chunk_state",
    "chunk_state_backward",
    "chunk_state_varlen",
    "state_passing",
    "state_passing_backward",
]
