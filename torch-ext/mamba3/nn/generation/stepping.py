"""One decoding step: run eagerly once, and from then on replayed as a CUDA graph."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from ..._runtime.warnings import warn
from ...graphs import cuda
from ...graphs.calls import sole_gpu
from ...graphs.watch import Watch
from ...ops.sampling.api import likeliest
from ..base import LanguageModel
from ..cache import Cache
from ..hooks import is_hooked
from .prefill import ShortPrefill, prefill
from .prompts import Prompts
from .recording import recorded, replay_on


class Step:
    """The graph and its buffers. It holds neither the model nor a caller's cache, which each call brings.

    A `greedy` step chooses inside the graph, so that no logits are copied out of it. Any other choice stays outside,
    where any generator works, and draws what it would without a graph.
    """

    def __init__(self, greedy: bool, own: Cache | None = None, room: int = 0) -> None:
        self.greedy, self.own, self.room = greedy, own, room  # `own` has states for `room` tokens
        self.records = False  # whether this call may make a graph
        self.pads = False  # whether this call's prompts take the short prefill
        self.slots: Tensor | None = None  # the state_indices that the graph reads
        self.replay: Callable[[], None] | None = None
        self._buffers: tuple[Tensor, Tensor] | None = None  # the tokens and the result, once it has run eagerly
        self._watch: Watch | None = None
        self._hooked = False
        self._short = ShortPrefill()
        self._own_bytes = 0 if own is None else sum(x.nbytes for x in set(own._tensors()))

    @property
    def nbytes(self) -> int:
        return self._own_bytes + sum(x.nbytes for x in {*(self._buffers or ()), *(self._short.buffers or ())})

    def is_current(self, model: LanguageModel) -> bool:
        """Whether it has a graph, and the model is still what that recorded."""
        if self._watch is None or is_hooked(model) != self._hooked:
            return False
        if not self._watch.holds():
            if self._watch.change():
                return False
            self._watch = _watch(model)
        return True

    def prefill(self, model: LanguageModel, prompts: Prompts, cache: Cache) -> Tensor:
        """The logits (B, vocab_size) after each prompt. Only a step that has been kept records a short prefill."""
        if not self.pads:
            return prefill(model, prompts, cache)
        return self._short(model, prompts, cache, records=self.replay is not None)

    def __call__(self, model: LanguageModel, cache: Cache, tokens: Tensor) -> Tensor:
        """(B, 1) -> the next tokens if greedy, and else the logits. The next call may overwrite them."""
        if self.replay is not None and not self.is_current(model):  # a streamer or a processor may change the model
            self.replay = self._buffers = self._watch = None
            self._short = ShortPrefill()
        if self.replay is None and self._buffers is not None:
            self._record(model, cache, *self._buffers)
        if self.replay is None or self._buffers is None:
            result = self._run(model, cache, tokens)
            if self.records:
                static = tokens.clone()
                self._buffers = static, static if self.greedy else result.new_empty(result.shape)
            return result
        static, result = self._buffers
        if tokens is not static:
            static.copy_(tokens)
        replay_on(static.device, self.replay)
        return result

    def _run(self, model: LanguageModel, cache: Cache, tokens: Tensor) -> Tensor:
        logits = model(tokens.clamp(min=0), cache=cache).logits[:, 0, : model.config.vocab_size]  # for NO_TOKEN
        return likeliest(logits) if self.greedy else logits

    def _record(self, model: LanguageModel, cache: Cache, tokens: Tensor, result: Tensor) -> None:
        watch = _watch(model)
        if sole_gpu({tokens.device, *filter(cuda.serves, watch.devices)}, "generate") is None:
            self.records, self._buffers = False, None
            return
        tensors, states, places = watch.tensors(), dict(cache.key_value_memory_dict), addresses(cache)

        def work() -> None:
            result.copy_(self._run(model, cache, tokens))

        try:
            replay = recorded(work, tokens.device)
        finally:
            if moved := watch.moved_tensor() or (addresses(cache) != places and "a state in the cache"):
                watch.restore(tensors)  # what the recording left there was never computed
                cache.key_value_memory_dict.update(states)
        if moved:
            raise RuntimeError(f"a step assigns a new tensor to {moved}, which a replay cannot do; use copy_")
        if not watch.holds() and (changed := watch.change()):
            warn(f"a step changes {changed}, which a replay will not; keep state in a tensor", RuntimeWarning)
            watch = _watch(model)
        self.replay, self._watch, self._hooked = replay, watch, is_hooked(model)


def addresses(cache: Cache) -> Hashable:
    """Equal for two caches only if a graph that steps one also steps the other."""
    return tuple((x.data_ptr(), x.shape, x.stride(), x.dtype) for x in cache._tensors())


def _watch(model: Any) -> Watch:
    return Watch(type(model).forward, model)
