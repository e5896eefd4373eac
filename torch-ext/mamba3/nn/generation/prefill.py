"""From the prompts to their states and first logits.

Launching a short prefill takes the host far longer than the GPU needs to run it. So short prompts are packed and padded
to one length, which one graph serves. They are padded without a graph too, so that it changes no bit.
"""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...graphs import cuda
from ...graphs.runner import runs_as_it_is
from ...ops.scan.api import size_refusal
from ..base import LanguageModel
from ..cache import Cache
from ..layer import Mamba3
from .prompts import Prompts
from .recording import recorded, replay_on

SHORT_TOKENS = 256  # in all; up to here a 16-bit product takes little longer than reading its weight
SHORT_ROWS = 16  # since the graph's memory keeps two copies of one layer's states


def prefill(model: LanguageModel, prompts: Prompts, cache: Cache) -> Tensor:
    """The logits (B, vocab_size) after each prompt."""
    return _logits(model, *prompts.pack(model.device), cache)


def is_short(model: LanguageModel, prompts: Prompts) -> bool:
    """Whether a `ShortPrefill` suits the call, provided that no code of the caller's would see the padding."""
    if len(prompts.rows) > SHORT_ROWS or sum(map(len, prompts.rows)) > SHORT_TOKENS:
        return False
    if model.dtype not in (torch.bfloat16, torch.float16) or not cuda.serves(model.device) or runs_as_it_is():
        return False
    like = model.backbone.embedding.weight
    return all(
        type(mixer) is Mamba3
        and mixer.backend != "portable"
        and size_refusal(like, SHORT_TOKENS, mixer.nheads, mixer.headdim, mixer.mimo_rank, mixer.d_state) is None
        for mixer in (block.mixer for block in model.backbone.layers)
    )


class ShortPrefill:
    """The graph and its buffers. Like the `Step` that holds it, it serves one model, batch size and set of states."""

    def __init__(self) -> None:
        self.buffers: tuple[Tensor, Tensor] | None = None  # the ids and offsets, and the logits, once it has run
        self._replay: Callable[[], None] | None = None

    def __call__(self, model: LanguageModel, prompts: Prompts, cache: Cache, records: bool) -> Tensor:
        """As `prefill`. The next call may overwrite the result."""
        offsets = torch.tensor([0, *accumulate(map(len, prompts.rows))], device="cpu")
        packed = torch.cat((pad(torch.cat(prompts.rows), (0, SHORT_TOKENS - int(offsets[-1]))), offsets))

        def run(inputs: Tensor) -> Tensor:
            return _logits(model, inputs[None, :SHORT_TOKENS], inputs[SHORT_TOKENS:], cache)

        if self.buffers is None or not (records or self._replay):
            inputs = packed.to(model.device)
            self.buffers = inputs, run(inputs)
            return self.buffers[1]
        inputs, logits = self.buffers
        inputs.copy_(packed)
        if self._replay is None:

            def work() -> None:
                logits.copy_(run(inputs))

            self._replay = recorded(work, inputs.device)
        replay_on(inputs.device, self._replay)
        return logits


def _logits(model: LanguageModel, input_ids: Tensor, cu_seqlens: Tensor | None, cache: Cache) -> Tensor:
    return model(input_ids, cu_seqlens=cu_seqlens, cache=cache, last_only=True).logits[:, 0, : model.config.vocab_size]
