"""The former name of `warnings`."""

from .warnings import warn, warn_once, warn_slower

__all__ = ["warn", "warn_once", "warn_slower"]
