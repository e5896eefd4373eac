"""mode="piecewise": a `torch.compile` backend that gives each piece between the named operators its own graphs."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from .._runtime import torch_compat
from .._runtime.warnings import warn
from . import cuda, cuts
from .calls import describe, settings, sole_gpu
from .manager import Cache, EntryKey
from .recording import run_and_record
from .runner import Arguments, Runner
from .static import PieceOutputs
from .trees import call_tree, flatten

# Traces kept for one function. There is one for each signature, whatever the dynamic sizes.
_MAX_TRACES = 32


class _Current:
    """The call under way, which holds the lock. Dynamo's caches keep pieces alive, so these own no GPU memory."""

    cache: Cache
    trace: object  # stands for the trace in the keys of its entries
    arguments: Sequence[Tensor]
    resident: set[int]


_current = _Current()


class _Piece(torch.nn.Module):
    def __init__(self, piece: fx.GraphModule) -> None:
        super().__init__()
        self.piece = piece

    def forward(self, *args: Any) -> Any:
        if torch.is_grad_enabled():  # the function turned them on
            return self.piece(*args)
        cache = _current.cache
        tensors: list[Tensor] = []
        name = f"a piece of {cache.name}"
        tree = call_tree([flatten(value, tensors, f"an input of {name}") for value in args], len(args), ())
        devices = {x.device for x in tensors}
        device = sole_gpu(devices, name)
        if device is None:
            if not any(map(cuda.serves, devices)):
                warn(f"{name} runs eagerly, because it takes no tensor on a GPU", RuntimeWarning)
            return self.piece(*args)
        call = describe(tree, tensors, _current.resident, device)
        key = self, call.key()
        if graph := cache.graphs.get(key):
            return graph.replay(tensors)
        entry_key = EntryKey(_current.trace, self, device, call.stream)
        return run_and_record(self.piece.forward, call, cache, key, entry_key, PieceOutputs)


class _Backend:
    def __init__(self, operators: frozenset[str], name: str) -> None:
        self.operators, self.name = operators, name

    def __call__(self, traced: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        if not any(cuts.is_named(node, self.operators) for node in traced.graph.nodes):
            message = f"{self.name} is captured as one piece, because it calls none of splitting_ops"
            warn(message, RuntimeWarning)
        outer = cuts.split(traced, self.operators, _Piece)
        # Dynamo passes parameters, buffers and closed-over tensors as inputs too. Those are read in place.
        given = set(map(id, _current.arguments))
        others = [i for i, x in enumerate(examples) if isinstance(x, Tensor) and id(x) not in given]
        constants = {torch_compat.storage_address(x) for x in traced.buffers()}

        def run(*inputs: Any) -> Any:
            _current.resident = constants.union([torch_compat.storage_address(inputs[i]) for i in others])
            return outer.forward(*inputs)

        return run


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class PiecewiseRunner(Runner):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.traces: dict[Hashable, Callable[..., Any]] = {}  # the least recently used first

    def run(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = self.parse(args, kwargs)
        device = next((x.device for x in arguments.tensors if cuda.serves(x.device)), None)
        if device is None:
            known = self.watched(owner).devices
            if not known and not arguments.tensors:
                self.warn_unplaced()
            device = next(filter(cuda.serves, known), None)
        if device is None:
            return self.bound(owner)(*args, **kwargs)

        # Dynamo treats the sizes 0 and 1 as constants.
        small = [min(arguments.tensors[i].shape[axis], 2) for i, axes in arguments.dynamic.items() for axis in axes]
        key = arguments.tree, arguments.static_kinds(), *small, settings(device)
        try:
            return self._run_trace(key, owner, arguments)
        except torch_compat.RecompileLimitHit:  # raised before anything runs
            self._forget(key, "it was traced again too often")
            return self._run_trace(key, owner, arguments)

    def _run_trace(self, key: Hashable, owner: Any, arguments: Arguments) -> Any:
        trace = self.traces[key] = self.traces.pop(key) if key in self.traces else self._compile()
        if len(self.traces) > _MAX_TRACES:
            self._forget(next(iter(self.traces)), f"it has more than {_MAX_TRACES} signatures")
        args = arguments.args if owner is None else (owner, *arguments.args)
        vars(_current).update(cache=self.cache, trace=trace, arguments=arguments.tensors)
        try:
            with _marked(arguments):
                return trace(self.function, args, arguments.kwargs)
        finally:
            vars(_current).clear()

    def _compile(self) -> Callable[..., Any]:
        cuts.check_registered(self.options.splitting_ops)
        # Dynamo files its traces under the code object, and allows a few for each. A copy has a count of its own.
        entry = FunctionType(_call.__code__.replace(), {"__name__": __name__, "__builtins__": __builtins__})
        backend = _Backend(self.options.splitting_ops, self.name)
        return torch.compile(entry, backend=backend, fullgraph=True, dynamic=False)

    def _forget(self, key: Hashable, reason: str) -> None:
        trace = self.traces.pop(key)
        self.cache.drop(reason, lambda graph: graph.entry.key.source is trace)


@contextmanager
def _marked(arguments: Arguments) -> Iterator[None]:
    """Dynamo's marks are attributes of the caller's tensors, and would affect the caller's own compiled code."""
    saved = [(vars(arguments.tensors[i]), dict(vars(arguments.tensors[i]))) for i in arguments.dynamic]
    try:
        for i, axes in arguments.dynamic.items():
            for axis in axes:
                torch_compat.maybe_mark_dynamic(arguments.tensors[i], axis)
        yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)
