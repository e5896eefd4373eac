"""The steps that a model keeps from one call of `generate` to the next."""

import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.warnings import warn, warn_slower
from ...graphs import cuda
from ...graphs.calls import settings
from ...graphs.manager import LOCK
from ...graphs.runner import runs_as_it_is
from ...graphs.watch import Unwatched
from ..attention_state import AttentionState
from ..base import LanguageModel
from ..cache import Cache
from ..hooks import is_hooked
from ..layer import Mamba3
from .prefill import is_short
from .prompts import Prompts
from .stepping import Step, addresses

MAX_GRAPHS = 4
MEMORY_SHARE = 8  # by default the buffers may take one part in so many of the GPU's memory
MIN_GRAPH_STEPS = 4  # a capture runs the step's Python twice and builds the graph, which so few replays do not repay
ROOM_MULTIPLE = 256  # of attention's room, so that a slightly longer text needs no new graph

_ATTRIBUTE = "_kept_steps"
_PACKAGE = __name__.rpartition("nn.generation.")[0]  # each build has its own name
_TORCHS = (nn.Linear, nn.Embedding, nn.RMSNorm, nn.LayerNorm, nn.ModuleList, nn.Identity, nn.SiLU)


class KeptSteps(Unwatched):
    """Kept in the model, so that they die with it. A copy of the model gets the bounds, and no step."""

    def __init__(self, max_graphs: int = MAX_GRAPHS, max_bytes: int | None = None) -> None:
        self.max_graphs, self.max_bytes = max_graphs, max_bytes
        self.owner: weakref.ref[LanguageModel] | None = None
        self.steps: dict[Hashable, Step] = {}  # the least recently used first, and none that a call is using

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptSteps, (self.max_graphs, self.max_bytes)

    @staticmethod
    def of(model: LanguageModel) -> "KeptSteps":
        with LOCK:
            kept = vars(model).get(_ATTRIBUTE) or KeptSteps()
            if kept.owner is None or kept.owner() is not model:  # a shallow copy has the original's
                kept = vars(model)[_ATTRIBUTE] = KeptSteps(kept.max_graphs, kept.max_bytes)
                kept.owner = weakref.ref(model)
            return kept

    def clear(self) -> None:
        with LOCK:
            self.steps.clear()

    @staticmethod
    def drop_outdated(model: LanguageModel) -> None:
        if _ATTRIBUTE in vars(model):
            with LOCK:
                kept = KeptSteps.of(model)
                kept.steps = {key: step for key, step in kept.steps.items() if step.is_current(model)}

    def trim(self, device: torch.device, spare: int = 0) -> None:
        """Drops the oldest until the bounds hold, with `spare` bytes left."""
        with LOCK:
            while self.steps and (
                len(self.steps) > self.max_graphs
                or spare + sum(step.nbytes for step in self.steps.values()) > self._limit(device)
            ):
                del self.steps[next(iter(self.steps))]

    def take(self, key: Hashable, room: int) -> Step | None:
        """No other thread can have the step until it is put back."""
        with LOCK:
            step = self.steps.pop(key, None)
            if step is None or step.own is None or room <= step.room:
                return step
            has_room = any(isinstance(state, AttentionState) for state in step.own.key_value_memory_dict.values())
            return None if has_room else step

    def make_way(self, rows: int, device: torch.device) -> None:
        """For new states, so that the old ones do not add to the call's peak. Their size is estimated from those."""
        with LOCK:
            owned = [(step.nbytes, len(step.own._tensors()[0])) for step in self.steps.values() if step.own]
            self.trim(device, max((size * rows // slots for size, slots in owned), default=0))

    def put(self, key: Hashable, step: Step, device: torch.device) -> None:
        if step.nbytes > self._limit(device):
            warn_slower("generate captures a graph at each call whose buffers pass the max_bytes of keep_graphs")
            return
        with LOCK:
            self.steps[key] = step
            self.trim(device)

    def _limit(self, device: torch.device) -> int:
        return cuda.total_memory(device) // MEMORY_SHARE if self.max_bytes is None else self.max_bytes


@contextmanager
def lent_step(
    model: LanguageModel,
    prompts: Prompts,
    count: int,
    greedy: bool,
    given: Cache | None,
    cuda_graph: bool,
    ssm_dtype: torch.dtype | None,
) -> Iterator[Step]:
    """A step for a call of `count` tokens, kept or new. Without a `given` cache it has empty states of its own."""
    device, key, step = model.device, None, None
    rows, room, short = len(prompts.rows), max(map(len, prompts.rows)) + count, is_short(model, prompts)
    graphs = cuda_graph and cuda.serves(device) and not runs_as_it_is()
    records = graphs and count > MIN_GRAPH_STEPS and _capturable(model)
    kept = KeptSteps.of(model) if graphs else None
    keeps = kept is not None and kept.max_graphs > 0
    code = _known_code(model, warns=records and keeps) if keeps or short else None
    if kept is not None and keeps:
        KeptSteps.drop_outdated(model)
        if code is None:
            kept.clear()
        else:
            states = ssm_dtype if given is None else (addresses(given), given.state_indices is None)
            with LOCK:
                stream = cuda.claim_stream(device)
            key = rows, greedy, states, code, model.config.vocab_size, device, stream, settings(device)
            step = kept.take(key, room)
            if step is None and given is None:
                kept.make_way(rows, device)
                room += -room % ROOM_MULTIPLE

    if step is None:
        own = None if given is not None else _own_cache(model, rows, room, ssm_dtype)
        step = Step(greedy, own, room)
    elif step.own is not None:
        step.own.clear()
    step.records, step.pads = records, short and code is not None
    if given is not None and given.state_indices is not None:
        step.slots = given.state_indices if step.slots is None else step.slots.copy_(given.state_indices)
        given.state_indices = step.slots
    try:
        yield step
    finally:
        if kept is not None and key is not None and step.replay is not None:
            kept.put(key, step, device)


def _own_cache(model: LanguageModel, rows: int, room: int, ssm_dtype: torch.dtype | None) -> Cache:
    cache = model.allocate_inference_cache(rows, room, ssm_dtype=ssm_dtype, delayed_writes="auto")
    cache._reads_early = True  # each step starts with the embedding
    return cache


def _capturable(model: LanguageModel) -> bool:
    """A replay repeats no Python, so a mixer that reads `seqlen_offset` would be stuck at one position."""
    for index, block in enumerate(model.backbone.layers):
        if not getattr(block.mixer, "capturable", isinstance(block.mixer, Mamba3)):
            warn(
                f"generate runs without a CUDA graph, which is slower: layer {index}'s {type(block.mixer).__name__} "
                "does not set capturable = True. cuda_graph=False silences this.",
            )
            return False
    return True


def _known_code(model: LanguageModel, warns: bool) -> Hashable | None:
    """The modules' forward functions, or None if a step runs code that may read more than a `Watch` sees.

    A hook can read any variable, and an adapter keeps its scale, and whether it is merged, inside containers.
    """
    functions = set()
    for module in model.modules():
        kind = type(module)
        forward = kind.forward
        source = f"{getattr(forward, '__module__', None)}."
        known = (kind in _TORCHS or kind.__module__.startswith(_PACKAGE)) and source.startswith((_PACKAGE, "torch.nn."))
        plain = all(x is None or type(x) in (nn.Parameter, Tensor) for x in module._parameters.values())
        if not (known and plain) or is_hooked(module):
            if warns:
                warn_slower(
                    "generate captures a graph at each call of a model with hooks, adapters, or modules or weights "
                    "of other classes; keep_graphs(0) silences this"
                )
            return None
        functions.add(forward)
    return frozenset(functions)
