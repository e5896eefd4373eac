"""Mamba-3 on precompiled CUDA kernels, with a PyTorch form for every other device."""

from . import det, distributed, graphs, layers, mhc, ops, ssd
from ._runtime import compiled
from .diagnosis import report
from .nn.block import Block
from .nn.cache import Cache
from .nn.config import Mamba3Config
from .nn.layer import Mamba3
from .nn.model import Mamba3LM
from .ops.loss import LOSS_OPS
from .ops.pools import moves
from .ops.scan import operators, reference
from .ops.scan.api import forward
from .ops.scan.state import State
from .ops.scan.upstream import mamba3_mimo, mamba3_siso_combined
from .ops.step.api import STEP_OP, step

FAKE_OPS: tuple[str, ...] = (
    *operators.FAKE_OPS,
    STEP_OP,
    *moves.FAKE_OPS,
    ops.state_update.UPDATE_OP,
    *ops.conv.operators.FAKE_OPS,
    *ops.gated_norm.operators.FAKE_OPS,
    *ops.mamba2_mixer.operators.FAKE_OPS,
    *ops.stages.operators.FAKE_OPS,
    *ops.det.operators.FAKE_OPS,
    ops.det.distributed.AGREE.name,
    *ops.mhc.operators.FAKE_OPS,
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
