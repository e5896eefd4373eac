"""The former home of this."""

from .checks import check_count

__all__ = ["check_count"]
