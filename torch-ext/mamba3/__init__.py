"""Mamba-3 on precompiled CUDA kernels, with a PyTorch form for every other device."""

from .scan import reference
from .scan.api import forward
from .scan.operators import FAKE_OPS
from .scan.state import State

__all__ = ["FAKE_OPS", "State", "forward", "reference"]
