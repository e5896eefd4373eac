"""How a sequence is divided among the ranks of a group, and the collectives on them."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_MESSAGE_BYTES = 1024  # the same on every rank, whatever else differs


class Pieces(NamedTuple):
    """Rank r of the group holds the next lengths[r] tokens of every batch row."""

    group: Any
    rank: int
    lengths: tuple[int, ...]

    @property
    def start(self) -> int:
        return sum(self.lengths[: self.rank])

    @property
    def total(self) -> int:
        return sum(self.lengths)

    @torch._disable_dynamo
    def gather(self, x: Tensor) -> Tensor:
        """Every rank's x, along a new first axis. It is not differentiable."""
        return _gather(x, self.group)

    @torch._disable_dynamo  # traced by torch 2.11, its gradient is wrong
    def add_up(self, x: Tensor) -> Tensor:
        """The sum of every rank's x. Its gradient is the sum of every rank's."""
        return _AddUp.apply(x, self.group)


def agree(group: Any, device: torch.device, describe: Callable[[], tuple[int, Mapping[str, Any]]]) -> Pieces:
    """Exchange the pieces' lengths, and raise on every rank if any has bad input or the ranks differ.

    `describe` checks this rank's input, and returns its length and what must be equal on all.
    A `group` that is already the result of this function is trusted, so a model's layers share one exchange.
    It waits for the device, unless the group has a backend for the CPU.
    """
    if isinstance(group, Pieces):
        length, expected = describe()[0], group.lengths[group.rank]
        if length != expected:
            raise ValueError(f"this rank's piece must keep its {expected} tokens through the model, got {length}")
        return group
    group, failure = process_group(group), None
    try:
        length, facts = describe()
        own = {"length": length, "facts": {name: str(x) for name, x in facts.items()}}
    except (TypeError, ValueError) as error:
        failure, own = error, {"error": str(error)[: _MESSAGE_BYTES // 8]}
    messages = _exchange(own, group, device)
    if failure is not None:
        raise failure
    for rank, message in enumerate(messages):
        if "error" in message:
            raise ValueError(f"rank {rank} of the group has bad input: {message['error']}")
        first, theirs = messages[0]["facts"], message["facts"]
        for name in first | theirs:
            if first.get(name) != theirs.get(name):
                raise ValueError(
                    f"the ranks of the group disagree about {name}: "
                    f"rank 0 has {first.get(name)}, and rank {rank} has {theirs.get(name)}"
                )
    return Pieces(group, dist.get_rank(group), tuple(message["length"] for message in messages))


def process_group(group: Any) -> Any:
    """A process group as it is, a mesh of one dimension as its group, and None as the default group."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("context parallelism needs torch.distributed.init_process_group to have been called")
    if group is None:
        return dist.group.WORLD
    if hasattr(group, "get_group") and hasattr(group, "ndim"):
        if group.ndim != 1:
            raise ValueError(f"group must be one dimension of a mesh, such as mesh['cp'], got {group.ndim} dimensions")
        return group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group with this rank or a DeviceMesh, got {type(group).__name__}")
    return group


def _exchange(message: Mapping[str, Any], group: Any, device: torch.device) -> list[Any]:
    text = json.dumps(message).encode()
    assert len(text) <= _MESSAGE_BYTES
    # Through the host where the group can, which does not wait for the GPU.
    on_host = "cpu:" in dist.get_backend_config(group)
    own = torch.frombuffer(bytearray(text.ljust(_MESSAGE_BYTES)), dtype=torch.uint8).to("cpu" if on_host else device)
    return [json.loads(bytes(row)) for row in _gather(own, group).tolist()]


def _gather(x: Tensor, group: Any) -> Tensor:
    everyone = x.new_empty(dist.get_world_size(group), *x.shape)
    dist.all_gather(list(everyone.unbind()), x.detach().contiguous(), group)
    return everyone


class _AddUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor, None]:
        return _AddUp.apply(grad, ctx.group), None
