"""Mamba-3 on precompiled CUDA kernels, with a PyTorch form for every other device."""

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
from .ops.scan import reference
from .ops.scan.api import forward
from .ops.scan.state import State
from .ops.scan.upstream import mamba3_mimo, mamba3_siso_combined
from .ops.step.api import step
from .ops.step.upstream import mamba3_siso_step

FAKE_OPS: tuple[str, ...] = (*op.NAMES, *compiled.NAMES)

__all__ = [
    "FAKE_OPS",
    "MHA",
    "Block",
    "Cache",
    "Mamba2",
    "Mamba3",
    "Mamba3Config",
    "Mamba3LM",
    "State",
    "det",
    "distributed",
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
