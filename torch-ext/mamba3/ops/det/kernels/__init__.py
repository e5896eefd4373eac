"""The format as Triton kernels, with the functions and the bits of `portable`. Importing this imports triton.

No argument is empty. Every floating-point product that feeds a sum is by a power of two, so fusing the two would
change no bit; the launches forbid it all the same. Atomics touch only integers.
"""

from .gemm import gemm, partial
from .states import finalize, merge
from .sums import total

__all__ = ["finalize", "gemm", "merge", "partial", "total"]
