"""The first call with a signature. It runs once for real, and is then recorded, which executes nothing."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor

from . import cuda
from .calls import Call
from .manager import Cache, EntryKey, Graph
from .static import Inputs, Outputs
from .trees import Tree, flatten, unflatten


def run_and_record(
    function: Callable[..., Any],
    call: Call,
    cache: Cache,
    key: Hashable,
    entry_key: EntryKey,
    kind: type[Outputs],
    guard: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Any:
    """Return the call's result, and file its graph under `key`. The recording, and only it, runs inside `guard`."""
    entry = cache.entry(entry_key)
    inputs = Inputs(call.tensors, call.copied, partial(cache.reserve, entry, entry.inputs))
    static = inputs.substitute(call.tensors)

    # The real run also uses the buffers, so it compiles and loads the very kernels that their alignment selects.
    inputs.load(call.tensors)
    tree, results = _run(function, call, static, cache.name)
    inputs.write_back(call.tensors)
    outputs = kind(tree, results, static, partial(cache.reserve, entry, entry.outputs))
    outputs.store(results)
    del results

    def work() -> None:
        tree, results = _run(function, call, static, cache.name)
        if tree != outputs.tree or [(x.shape, x.dtype) for x in results] != outputs.kinds:
            raise RuntimeError("two runs returned different shapes, dtypes or scalars")
        outputs.store(results)

    try:
        with guard():
            launch = cuda.record(work, call.device)
    except Exception as error:
        raise RuntimeError(
            f"{cache.name} ran once, with its in-place updates, but could not be captured: {error}\n"
            "Captured code cannot wait for the GPU (item, tolist, nonzero, a branch on a tensor) or copy to or from "
            'the host. Move such code out, or into an operator that mode="piecewise" splits at.'
        ) from error
    cache.add(key, Graph(entry, inputs, launch, outputs))
    return outputs.read(call.tensors)


def _run(function: Callable[..., Any], call: Call, static: list[Tensor], name: str) -> tuple[Tree, list[Tensor]]:
    """Call the function, and refuse the effects that a replay would lose."""
    args, kwargs = unflatten(call.tree, iter(static))
    before = [(x.data_ptr(), x.shape, x.stride()) for x in static]
    with without_autocast_cache():
        result = function(*args, **kwargs)

    after: list[Tensor] = []
    if flatten((args, kwargs), after, f"an argument of {name}") != call.tree or not all(map(is_, after, static)):
        raise RuntimeError(f"{name} changes a container among its arguments; update the tensors in it in place")
    if before != [(x.data_ptr(), x.shape, x.stride()) for x in static]:
        raise RuntimeError(f"{name} changes the shape, strides or storage of an argument in place")

    results: list[Tensor] = []
    tree = flatten(result, results, f"the result of {name}")
    for x in results:
        if x.device != call.device:
            raise RuntimeError(f"{name} returns a tensor on {x.device}, which a graph on {call.device} cannot fill")
        if (x if x._base is None else x._base).grad_fn is not None and x.requires_grad:
            raise RuntimeError(f"{name} turns gradients on and returns a tensor that needs them; call it with them on")
    return tree, results


@contextmanager
def without_autocast_cache() -> Iterator[None]:
    """Autocast keeps its casts of the weights until its block ends. A graph must make its own, on every replay."""
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    torch.clear_autocast_cache()  # an autocast inside the function may turn the cache on again
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(enabled)
