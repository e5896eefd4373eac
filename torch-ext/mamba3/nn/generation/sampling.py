"""The choice of the next token from logits. Nothing here waits for the device."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import torch
from torch import Tensor

MIN_TEMPERATURE = 1e-30  # its reciprocal is finite in float32


@dataclass(frozen=True)
class Sampler:
    """Temperature, then top-k, then top-p of what is left, as in transformers."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    generator: torch.Generator | None = None

    def __post_init__(self) -> None:
        temperature, top_k, top_p = self.temperature, self.top_k, self.top_p
        if not (isinstance(temperature, Real) and 0 <= temperature < math.inf):
            raise ValueError(f"temperature must be a finite number, 0 or more, got {temperature!r}")
        if top_k is not None and not (isinstance(top_k, Integral) and top_k >= 0):
            raise ValueError(f"top_k must be a positive integer, or None or 0 for no limit, got {top_k!r}")
        if top_p is not None and not (isinstance(top_p, Real) and 0 < top_p <= 1):
            raise ValueError(f"top_p must be above 0 and at most 1, or None, got {top_p!r}")
        if self.generator is not None and not isinstance(self.generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, got {type(self.generator).__name__}")

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    def __call__(self, logits: Tensor) -> Tensor:
        """(B, V) -> (B, 1)"""
        if self.greedy:
            return logits.argmax(-1, keepdim=True)
        top_p, ids = self.top_p or 1, None
        if self.top_k and self.top_k < logits.shape[-1]:
            logits, ids = logits.topk(self.top_k)
        elif top_p < 1:
            logits, ids = logits.sort(descending=True, stable=True)
        below_peak = logits - logits.amax(-1, keepdim=True).float()
        chances = (below_peak / max(self.temperature, MIN_TEMPERATURE)).softmax(-1)
        if top_p < 1:  # a token stays if the likelier ones fall short of top_p
            chances[:, 1:].masked_fill_(chances.cumsum(-1)[:, :-1] >= top_p, 0)
        picks = torch.multinomial(chances, 1, generator=self.generator)
        return picks if ids is None else ids.gather(-1, picks)
