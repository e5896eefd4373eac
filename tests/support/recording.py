"""Calls recorded as operators, or as a CUDA graph."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness import floating, mamba3


class Recorder(TorchDispatchMode):
    """Keeps the calls of the package's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name() in mamba3.FAKE_OPS:
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))

    def first_calls(self):
        """Each operator's first, by its name."""
        return {op.name(): (op, args) for op, args in reversed(self.calls)}


def opcheck(op, args, trained):
    args = tuple(x.detach().requires_grad_(trained) if floating(x) else x for x in args)
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def replayed(call):
    """`call` captured in a CUDA graph: a function that replays it and returns the results."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = call()
    return lambda: (graph.replay(), results)[1]
