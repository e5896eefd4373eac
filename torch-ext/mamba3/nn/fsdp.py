"""What the model must know of FSDP2. Its classes are slow to import, so they are recognised by their methods."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

HOW_TO_GATHER = (
    "call state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True)) on "
    "every rank, and model.save_pretrained(path, state_dict=state) on rank 0"
)


def is_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on it, which makes each of its calls a collective."""
    return hasattr(module, "unshard") and hasattr(module, "reshard")


def is_shard(x: Tensor) -> bool:
    """Whether it is a DTensor."""
    return hasattr(x, "full_tensor")


def reshard(model: nn.Module) -> None:
    """Between a forward and a backward a unit may show gathered copies of its parameters, where a write is lost."""
    units: list[Any] = [module for module in model.modules() if is_unit(module)]
    for unit in units:
        unit.reshard()


@contextmanager
def whole(module: nn.Module) -> Iterator[None]:
    """Inside, the module's sharded parameters are plain and whole. Each rank then keeps its part of rank 0's values.

    Random numbers drawn straight into shards repeat from rank to rank on the CPU, and depend on the mesh on a GPU.
    """
    shards: list[tuple[nn.Module, str, Any]] = [
        (owner, name, p)
        for owner in module.modules()
        for name, p in owner.named_parameters(recurse=False, remove_duplicate=False)
        if is_shard(p) and not p.is_meta
    ]
    if not shards:
        yield
        return
    from torch.distributed.tensor import distribute_tensor

    # With CPU offload a shard is not on its mesh's device.
    copies = {p: nn.Parameter(p.detach().to(p.device_mesh.device_type).full_tensor(), False) for _, _, p in shards}
    try:
        for owner, name, p in shards:
            owner._parameters[name] = copies[p]
        yield
    finally:
        for owner, name, p in shards:
            owner._parameters[name] = p
    with torch.no_grad():
        for p, copy in copies.items():
            p.to_local().copy_(distribute_tensor(copy.detach(), p.device_mesh, p.placements).to_local())
