"""Mamba-3 on precompiled CUDA kernels, with a PyTorch form for every other device."""

from . import compiled, det, distributed, graphs, layers, mhc, ssd
from .diagnosis import report
from .nn.block import Block
from .nn.cache import Cache
from .nn.config import Mamba3Config
from .nn.layer import Mamba3
from .nn.loss import LOSS_OPS
from .nn.model import Mamba3LM
from .scan import operators, reference
from .scan.api import forward
from .scan.decode.api import STEP_OP, step
from .scan.pools import moves
from .scan.state import State
from .scan.upstream import mamba3_mimo, mamba3_siso_combined

FAKE_OPS: tuple[str, ...] = (
    *operators.FAKE_OPS,
    STEP_OP,
    *moves.FAKE_OPS,
    ssd.update.UPDATE_OP,
    *ssd.conv.operators.FAKE_OPS,
    *ssd.norm.operators.FAKE_OPS,
    *ssd.split.operators.FAKE_OPS,
    *ssd.stages.operators.FAKE_OPS,
    *det.operators.FAKE_OPS,
    det.distributed.AGREE.name,
    *mhc.operators.FAKE_OPS,
    *compiled.OPS,
    *LOSS_OPS,
)

__all__ = [
    "FAKE_OPS",
    "Block",
    "Cache",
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
    "mhc",
    "reference",
    "report",
    "ssd",
    "step",
]
