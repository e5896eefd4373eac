"""CUDA graphs without the bookkeeping: decorate a module or a function, and call it as before."""

from .api import capture
from .manager import GraphManager, default_manager

__all__ = ["GraphManager", "capture", "default_manager"]
