"""The former home of these."""

from .op import is_plain, needs_gradient

__all__ = ["is_plain", "needs_gradient"]
