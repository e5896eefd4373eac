"""Which graphs exist, which buffers they share, and which go when there are too many."""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count, zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._runtime.checks import check_count
from .._runtime.warnings import warn
from .static import Inputs, Outputs

# Graphs share buffers and a memory pool, so one captured call runs at a time.
LOCK = threading.RLock()
# Graphs that a function may lose unreplayed before it is warned. A few are normal while its buffers grow.
_WASTE_LIMIT = 16
_clock = count()


class GraphManager:
    """Counts and bounds the graphs of the functions captured with it. It keeps none of those functions alive.

    It keeps at most `max_graphs`. The least recently used goes first, and an entry goes with its last graph.

    `graph_count` counts the graphs, and `tensor_entry_count` the entries. An entry is one piece's static inputs and
    outputs, which the graphs of all its dynamic sizes share. A function's graphs are freed when it dies, and the pool
    of their temporaries with the device's last graph.
    """

    def __init__(self, max_graphs: int = 512) -> None:
        self._max_graphs = check_count("max_graphs", max_graphs)
        self._caches: weakref.WeakSet[Cache] = weakref.WeakSet()

    @property
    def max_graphs(self) -> int:
        """The most graphs that it keeps."""
        return self._max_graphs

    @property
    def graph_count(self) -> int:
        """The graphs that it holds."""
        return len(self._graphs())

    @property
    def tensor_entry_count(self) -> int:
        """Its entries. An entry is the static inputs and outputs of one piece, or of one whole call."""
        return len({graph.entry for graph in self._graphs()})

    def clear(self) -> None:
        """Free every graph and buffer. Later calls capture again."""
        with LOCK:
            for cache in self._caches:
                cache.graphs.clear()

    def _graphs(self) -> dict["Graph", "Cache"]:
        with LOCK:
            return {graph: cache for cache in self._caches for graph in cache.graphs.values()}

    def _make_room(self) -> None:
        """After one graph was added."""
        if len(graphs := self._graphs()) > self._max_graphs:
            oldest = min(graphs, key=lambda graph: graph.used)
            graphs[oldest].drop(f"its manager is full, at max_graphs={self._max_graphs}", lambda x: x is oldest)

    def __repr__(self) -> str:
        return f"<GraphManager: {self.tensor_entry_count} entries, {self.graph_count} of {self._max_graphs} graphs>"

    def __deepcopy__(self, memo: Any) -> "GraphManager":
        return self  # the copy of a module reports to the same manager

    def __reduce__(self) -> tuple[Any, ...]:
        return (default_manager, ()) if self is _default else (GraphManager, (self._max_graphs,))


_default = GraphManager()


def default_manager() -> GraphManager:
    """Returns the manager of every function that was captured without one."""
    return _default


class EntryKey(NamedTuple):
    source: Hashable  # a piece's trace, or the outline of a whole call's arguments
    part: Hashable  # the piece, or those arguments' dtypes and static sizes
    device: torch.device
    stream: int  # the allocator would hand a freed buffer out while another stream still used it


class Entry:
    """The buffers of the graphs that differ only in dynamic sizes, strides, scalars and torch's settings."""

    def __init__(self, key: EntryKey) -> None:
        self.key = key
        self.inputs: list[UntypedStorage] = []
        self.outputs: list[UntypedStorage] = []


@dataclass(eq=False)
class Graph:
    entry: Entry
    inputs: Inputs
    launch: Callable[[], None]
    outputs: Outputs
    used: int = field(default_factory=_clock.__next__)
    replayed: bool = False

    def replay(self, tensors: Sequence[Tensor]) -> Any:
        self.used, self.replayed = next(_clock), True
        self.inputs.load(tensors)
        self.launch()
        self.inputs.write_back(tensors)
        return self.outputs.read(tensors)


class Cache:
    """One function's graphs. The function owns it, and only the graphs keep their entries alive."""

    def __init__(self, manager: GraphManager, name: str) -> None:
        self.manager, self.name = manager, name
        self.graphs: dict[Hashable, Graph] = {}
        self.wasted = 0
        with LOCK:
            manager._caches.add(self)

    def add(self, key: Hashable, graph: Graph) -> None:
        self.graphs[key] = graph
        self.manager._make_room()

    def entry(self, key: EntryKey) -> Entry:
        return next((graph.entry for graph in self.graphs.values() if graph.entry.key == key), None) or Entry(key)

    def reserve(self, entry: Entry, buffers: list[UntypedStorage], sizes: Sequence[int]) -> list[UntypedStorage]:
        """Make `buffers`, the entry's inputs or its outputs, hold `sizes`. If any has to move, the graphs go."""
        pairs = zip_longest(buffers[: len(sizes)], sizes)
        short = [i for i, (buffer, size) in enumerate(pairs) if buffer is None or buffer.nbytes() < size]
        if short and short[0] < len(buffers):
            self.drop("its buffers grew; call it with the largest size first", lambda graph: graph.entry is entry)
        for i in short:
            buffers[i : i + 1] = [torch.empty(sizes[i], dtype=torch.uint8, device=entry.key.device).untyped_storage()]
        return buffers

    def drop(self, reason: str, chosen: Callable[[Graph], bool] = lambda graph: True) -> None:
        before = self.wasted
        for key in [key for key, graph in self.graphs.items() if chosen(graph)]:
            self.wasted += not self.graphs.pop(key).replayed
        if before < _WASTE_LIMIT <= self.wasted:
            warn(
                f"{self.name} has lost {self.wasted} graphs before their first replay, the last because {reason}. "
                "Capturing is slower than running eagerly.",
                RuntimeWarning,
            )
