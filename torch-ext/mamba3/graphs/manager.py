"""Which graphs exist, which buffers they share, and which go when there are too many."""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import count, zip_longest
from operator import is_
from typing import Any

import torch
from torch import UntypedStorage

from .._runtime.counts import check_count
from .._runtime.notices import warn
from .graph import Graph
from .layout import allocate

# Graphs share buffers and a memory pool, so one captured call runs at a time.
LOCK = threading.RLock()
# Graphs that a function may lose unreplayed before it is warned. A few are normal while its buffers grow.
_WASTE_LIMIT = 16
_clock = count()


class GraphManager:
    """Counts and bounds the graphs of the functions captured with it. It keeps none of those functions alive.

    Args:
        max_graphs: the most graphs to keep. The least recently used goes first, and an entry goes with its last graph.
    """

    def __init__(self, max_graphs: int = 512) -> None:
        check_count("max_graphs", max_graphs)
        self._max_graphs = max_graphs
        self._caches: weakref.WeakSet[Cache] = weakref.WeakSet()

    @property
    def max_graphs(self) -> int:
        return self._max_graphs

    @property
    def graph_count(self) -> int:
        with LOCK:
            return sum(len(cache.slots) for cache in self._caches)

    @property
    def tensor_entry_count(self) -> int:
        """An entry is the static inputs and outputs of one piece, or of one whole call."""
        with LOCK:
            return len({slot.entry for cache in self._caches for slot in cache.slots.values()})

    def clear(self) -> None:
        """Free every graph and buffer. Later calls capture again."""
        with LOCK:
            for cache in self._caches:
                cache.slots.clear()

    def _trim(self) -> None:
        while self.graph_count > self._max_graphs:
            slots = ((cache, slot) for cache in self._caches for slot in cache.slots.values())
            cache, oldest = min(slots, key=lambda pair: pair[1].used)
            cache.drop(f"its manager is full, at max_graphs={self._max_graphs}", partial(is_, oldest))

    def __repr__(self) -> str:
        return f"<GraphManager: {self.tensor_entry_count} entries, {self.graph_count} of {self._max_graphs} graphs>"

    def __deepcopy__(self, memo: Any) -> "GraphManager":
        return self  # the copy of a module reports to the same manager

    def __reduce__(self) -> tuple[Any, ...]:
        return (default_manager, ()) if self is _default else (GraphManager, (self._max_graphs,))


_default = GraphManager()


def default_manager() -> GraphManager:
    """The manager of every function that was captured without one."""
    return _default


class Entry:
    """The buffers of the graphs that differ only in dynamic sizes, strides, scalars and torch's settings."""

    def __init__(self, key: Any, device: torch.device) -> None:
        self.key, self.device = key, device
        self.inputs: list[UntypedStorage] = []
        self.outputs: list[UntypedStorage] = []


class Slot:
    def __init__(self, graph: Graph, entry: Entry) -> None:
        self.graph, self.entry = graph, entry
        self.used, self.replayed = next(_clock), False


class Cache:
    """One function's graphs. The function owns it, and only the graphs keep their entries alive."""

    def __init__(self, manager: GraphManager, name: str) -> None:
        self.manager, self.name = manager, name
        self.slots: dict[Hashable, Slot] = {}
        self.wasted = 0
        with LOCK:
            manager._caches.add(self)

    def find(self, key: Hashable) -> Graph | None:
        slot = self.slots.get(key)
        if slot is None:
            return None
        slot.used, slot.replayed = next(_clock), True
        return slot.graph

    def add(self, key: Hashable, graph: Graph, entry: Entry) -> None:
        self.slots[key] = Slot(graph, entry)
        self.manager._trim()

    def entry(self, key: Hashable, device: torch.device) -> Entry:
        return next((slot.entry for slot in self.slots.values() if slot.entry.key == key), None) or Entry(key, device)

    def reserve(self, entry: Entry, buffers: list[UntypedStorage], sizes: Sequence[int]) -> None:
        """Make `buffers`, the entry's inputs or its outputs, hold `sizes`. If any has to move, the graphs go."""
        pairs = zip_longest(buffers[: len(sizes)], sizes)
        short = [i for i, (buffer, size) in enumerate(pairs) if buffer is None or buffer.nbytes() < size]
        if short and short[0] < len(buffers):
            self.drop("its buffers grew; call it with the largest size first", lambda slot: slot.entry is entry)
        for i in short:
            buffers[i : i + 1] = [allocate(sizes[i], entry.device)]

    def drop(self, reason: str, chosen: Callable[[Slot], bool] = lambda slot: True) -> None:
        before = self.wasted
        for key in [key for key, slot in self.slots.items() if chosen(slot)]:
            self.wasted += not self.slots.pop(key).replayed
        if before < _WASTE_LIMIT <= self.wasted:
            warn(
                f"{self.name} has lost {self.wasted} graphs before their first replay, the last because {reason}. "
                "Capturing is slower than running eagerly.",
                RuntimeWarning,
            )
