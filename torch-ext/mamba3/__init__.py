"""Mamba-3 on precompiled CUDA kernels, with a PyTorch form for every other device."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from . import det, distributed, graphs, layers, mhc, ssd
from ._runtime import compiled, op
from .diagnosis import report
from .nn.attention import MHA
from .nn.block import Block
from .nn.cache import Cache
from .nn.config import Mamba3Config
from .nn.layer import Mamba3
from .nn.mamba2 import Mamba2
from .nn.model import Mamba3LM
from .ops.delayed.api import DelayedPool, draft
from .ops.scan import reference
from .ops.scan.api import forward
from .ops.scan.state import State
from .ops.scan.upstream import mamba3_mimo, mamba3_siso_combined
from .ops.step.api import step
from .ops.step.upstream import mamba3_siso_step

FAKE_OPS: tuple[str, ...] = (*op.NAMES, *compiled.NAMES)


def __getattr__(name: str) -> _ModuleType:
    """`hf` needs transformers, so it is imported on first use, and `import *` leaves it out."""
    if name != "hf":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module(".hf", __name__)


__all__ = [
    "FAKE_OPS",
    "MHA",
    "Block",
    "Cache",
    "DelayedPool",
    "Mamba2",
    "Mamba3",
    "Mamba3Config",
    "Mamba3LM",
    "State",
    "det",
    "distributed",
    "draft",
    "forward",
    "graphs",
    "layers",
    "mamba3_mimo",
    "mamba3_siso_combined",
    "mamba3_siso_step",
    "mhc",
    "reference",
    "report",
    "ssd",
    "step",
]
