"""States across the ranks of a process group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._runtime import agreement, torch_compat
from ..._runtime.op import is_plain, operator
from .api import check_state, det_combine
from .format import FLAG_BITS, MINUS, PLUS, State


def det_all_reduce(state: State, group: "dist.ProcessGroup | None" = None) -> State:
    """Returns `det_combine` of the `state` of each rank of `group` (None is the default group), on all of them.

    It takes two all-reduces, a maximum and a sum, so gloo and NCCL both serve. Outside a CUDA graph the ranks first
    compare their states' shapes and kinds of device, and all raise if these differ or a state is bad. That waits for
    the GPU unless the group has a backend for the CPU. A rank outside the group gets a ValueError.
    """
    if not agreement.is_initialized():  # there is no other rank to tell
        check_state("state", state)
    group = agreement.process_group(group)
    tensors = _tensors_in(state)
    if len(tensors) == 2 == len(state) and not (is_plain(tensors) or tensors[0].is_meta):  # a tracer may be watching
        bins, tags = state
        tags = _agreed_tags(bins, tags, group.group_name)
    else:
        _agree(state, group)
        bins, tags = state
    # NCCL has no bitwise OR, so each flag is a maximum of its own. The level fits a byte.
    fields = torch.stack((tags >> FLAG_BITS, tags & PLUS, tags & MINUS)).to(torch.uint8).contiguous()
    dist.all_reduce(fields, dist.ReduceOp.MAX, group)
    level, plus, minus = fields.int().unbind()
    # An empty sum at the common level moves the bins there, after which they simply add.
    bins, tags = det_combine([state, (torch.zeros_like(bins), level << FLAG_BITS | plus | minus)])
    dist.all_reduce(bins, dist.ReduceOp.SUM, group)
    return bins, tags


def _tensors_in(state: Any) -> list[Tensor]:
    """Of a state that has not been checked."""
    return [x for x in state if isinstance(x, Tensor)] if isinstance(state, (tuple, list)) else []


def _agree(state: Any, group: Any) -> None:
    """Raises on every rank if any has a bad state, or if their shapes differ."""

    def describe() -> tuple[int, dict[str, Any]]:
        _, tags = check_state("state", state)
        return 0, {"the state's shape": tuple(tags.shape)}

    device = next((x.device for x in _tensors_in(state)), torch.device("cpu"))
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # a graph cannot read the others' answers
        describe()
    else:
        agreement.exchange(group, device, describe)


@operator("det_agree", fake=lambda bins, tags, group_name: torch.empty_like(tags))
def _agreed_tags(bins: Tensor, tags: Tensor, group_name: str) -> Tensor:
    """The collectives read this copy, so a compiler can neither drop the exchange nor move it after them."""
    _agree((bins, tags), torch_compat.resolve_process_group(group_name))
    return tags.clone()
