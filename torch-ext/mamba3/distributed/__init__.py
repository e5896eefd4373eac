"""Context parallelism: one sequence, split across the ranks of a process group."""

from .api import forward

__all__ = ["forward"]
