"""A stand-in for CUDA graphs on the CPU, with their habits.

A recording leaves no effect, and what it allocates holds garbage. A replay runs no Python of the function's: it repeats
the operators on the same memory with the same scalars, and bumps no version. Reading a value while recording fails.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
WAITS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero, aten.equal}


def pinned(x):
    """The memory that `x` has now, whatever becomes of the tensor."""
    return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []
        self.before = {}  # by address: the storage, and its bytes when first met, or None if it was allocated here

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in WAITS:
            raise RuntimeError("operation not permitted when stream is capturing")
        inputs = args, kwargs or {}
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors(inputs)}
        for address, storage in storages.items():
            if address not in self.before:
                self.before[address] = storage, storage.clone()
        frozen = tree_map_only(torch.Tensor, pinned, inputs)
        result = operator(*args, **inputs[1])
        new = {i: pinned(x) for i, x in enumerate(tensors(result)) if x.untyped_storage().data_ptr() not in storages}
        for x in new.values():
            self.before[x.untyped_storage().data_ptr()] = x.untyped_storage(), None
        if torch.Tag.inplace_view not in operator.tags:
            self.steps.append((operator, *frozen, new))
        return result

    def undo(self):
        for storage, contents in self.before.values():
            storage.fill_(0xFF) if contents is None else storage.copy_(contents)
        self.before.clear()

    def replay(self):
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, new in self.steps:
                results = tensors(operator(*args, **kwargs))
                for i, x in new.items():
                    x.untyped_storage().copy_(results[i].untyped_storage())


def record(work, device, lasting=False):
    recording, generator = Recording(), torch.get_rng_state()
    try:
        with recording:
            work()
    finally:
        recording.undo()
        torch.set_rng_state(generator)
    return recording.replay


def install(graphs, monkeypatch):
    """Make `graphs` treat the CPU as a GPU."""
    monkeypatch.setattr(graphs.cuda, "in_use", lambda: True)
    monkeypatch.setattr(graphs.cuda, "serves", lambda device: device.type == "cpu")
    monkeypatch.setattr(graphs.cuda, "is_capturing", lambda: False)
    monkeypatch.setattr(graphs.cuda, "claim_stream", lambda device: 0)
    monkeypatch.setattr(graphs.cuda, "total_memory", lambda device: 2**30)
    monkeypatch.setattr(graphs.cuda, "record", record)
