"""The scan in chunked PyTorch, for any device, floating dtype and size. Time and memory are linear in S."""

from .mamba2 import backward, forward

__all__ = ["backward", "forward"]
