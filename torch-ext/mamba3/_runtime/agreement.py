"""The exchange before a call's collectives, which turns one rank's error into every rank's."""

import json
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Checks this rank's input. Returns a number that may differ between the ranks, and the facts that must not.
Describe = Callable[[], tuple[int, Mapping[str, Any]]]

_MESSAGE_BYTES = 1024  # the same on every rank, whatever else differs
_FACTS, _BAD_INPUT, _FAILURE = "=", "?", "!"  # a message's first character


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def process_group(group: Any) -> Any:
    """A process group as it is, a mesh of one dimension as its group, and None as the default group."""
    if not is_initialized():
        raise RuntimeError("this call needs a process group: call torch.distributed.init_process_group first")
    if group is None:
        return dist.group.WORLD
    if isinstance(group, dist.ProcessGroup):
        return group
    if hasattr(group, "get_group") and hasattr(group, "ndim"):
        if group.ndim != 1:
            raise ValueError(f"group must be one dimension of a mesh, such as mesh['cp'], got {group.ndim} dimensions")
        if group.get_coordinate() is not None:
            return group.get_group()
    elif not (isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER):
        raise TypeError(f"group must be a process group or a DeviceMesh, got {type(group).__name__}")
    raise ValueError(f"only the ranks of a group may call with it, and rank {dist.get_rank()} is not one of them")


def exchange(group: Any, device: torch.device, describe: Describe) -> tuple[int, ...]:
    """Every rank's number. All ranks raise if `describe` raises on any, or if their facts differ.

    `device` is where the call's own collectives will run. The exchange goes through the host if the group has a backend
    for the CPU, and otherwise waits for the accelerator.
    """
    backends = dist.get_backend_config(group)
    served = [pair.partition(":")[0] for pair in backends.split(",")]
    carrier = _carrier(group, served, device)
    try:
        number, facts = describe()
        if device.type not in served:
            raise ValueError(f"the tensors are on {device}, for which the group has no backend: it has {backends}")
        facts = {name: str(x) for name, x in {"the kind of device": device.type, **facts}.items()}
        own = _FACTS + json.dumps([number, facts])
        if len(own) > _MESSAGE_BYTES:
            raise ValueError(f"the call's description must fit {_MESSAGE_BYTES} bytes, got {facts}")
    except Exception as error:
        bad_input = isinstance(error, (TypeError, ValueError))
        _gather_text(
            f"{_BAD_INPUT}{error}" if bad_input else f"{_FAILURE}{type(error).__name__}: {error}", group, carrier
        )
        raise
    return _compare(_gather_text(own, group, carrier))


def gather(x: Tensor, group: Any) -> Tensor:
    """Every rank's x, along a new first axis."""
    everyone = x.new_empty(dist.get_world_size(group), *x.shape)
    dist.all_gather(list(everyone.unbind()), x.detach().contiguous(), group)
    return everyone


def checksum(x: Any) -> str:
    """A short fact in place of a long one. What JSON cannot hold counts by its type."""
    return f"checksum {zlib.crc32(json.dumps(x, sort_keys=True, default=lambda y: type(y).__name__).encode()):08x}"


def _carrier(group: Any, served: list[str], device: torch.device) -> torch.device:
    """A device that the group serves, even if this rank's tensors are on none."""
    if "cpu" in served:
        return torch.device("cpu")
    return device if device.type in served else group.bound_device_id or torch.device(served[0])


def _gather_text(text: str, group: Any, device: torch.device) -> list[str]:
    data = text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
    everyone = gather(torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device), group)
    return [bytes(row).decode(errors="ignore").rstrip() for row in everyone.tolist()]


def _compare(messages: list[str]) -> tuple[int, ...]:
    for rank, message in enumerate(messages):
        if message[0] == _BAD_INPUT:
            raise ValueError(f"rank {rank} of the group has bad input: {message[1:]}")
        if message[0] == _FAILURE:
            raise RuntimeError(f"rank {rank} of the group failed with {message[1:]}")
    numbers, facts = zip(*(json.loads(message[1:]) for message in messages), strict=True)
    for rank, theirs in enumerate(facts):
        for name in facts[0] | theirs:
            if facts[0].get(name) != theirs.get(name):
                raise ValueError(
                    f"the ranks of the group disagree about {name}: "
                    f"rank 0 has {facts[0].get(name)}, and rank {rank} has {theirs.get(name)}"
                )
    return numbers
