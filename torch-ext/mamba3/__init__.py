"""Mamba-3 on precompiled CUDA kernels, with a PyTorch form for every other device."""

from . import graphs
from .scan import operators, reference
from .scan.api import forward
from .scan.decode.api import STEP_OP, step
from .scan.state import State

FAKE_OPS: tuple[str, ...] = (*operators.FAKE_OPS, STEP_OP)

__all__ = ["FAKE_OPS", "State", "forward", "graphs", "reference", "step"]
