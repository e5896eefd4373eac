"""States across the ranks of a process group."""

import torch
import torch.distributed as dist

from .api import det_combine
from .checks import check_state
from .format import FLAG_BITS, MINUS, PLUS, State


def det_all_reduce(state: State, group: "dist.ProcessGroup | None" = None) -> State:
    """`det_combine` of every rank's state, on every rank. The argument is left as it is."""
    check_state("state", state)
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("det_all_reduce needs a process group: call torch.distributed.init_process_group first")
    bins, tags = state
    # NCCL has no bitwise OR, so each flag is a maximum of its own. The level fits a byte.
    fields = torch.stack((tags >> FLAG_BITS, tags & PLUS, tags & MINUS)).to(torch.uint8).contiguous()
    dist.all_reduce(fields, dist.ReduceOp.MAX, group)
    level, plus, minus = fields.int().unbind()
    # An empty sum at the common level moves the bins there, after which they simply add.
    bins, tags = det_combine([state, (torch.zeros_like(bins), level << FLAG_BITS | plus | minus)])
    dist.all_reduce(bins, dist.ReduceOp.SUM, group)
    return bins, tags
