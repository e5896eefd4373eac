"""The choice of the next token from logits."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import torch
from torch import Tensor

from ...ops.sampling.api import NO_TOKEN, draw, likeliest


@dataclass(frozen=True)
class Sampler:
    """Temperature, then top-k, then top-p of what is left, then min-p, as in transformers."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    generator: torch.Generator | None = None

    def __post_init__(self) -> None:
        temperature, top_k, top_p = self.temperature, self.top_k, self.top_p
        if not (isinstance(temperature, Real) and 0 <= temperature < math.inf):
            raise ValueError(f"temperature must be a finite number, 0 or more, got {temperature!r}")
        if top_k is not None and not (isinstance(top_k, Integral) and top_k >= 0):
            raise ValueError(f"top_k must be a positive integer, or None or 0 for no limit, got {top_k!r}")
        if top_p is not None and not (isinstance(top_p, Real) and 0 < top_p <= 1):
            raise ValueError(f"top_p must be above 0 and at most 1, or None, got {top_p!r}")
        if self.min_p is not None and not (isinstance(self.min_p, Real) and 0 <= self.min_p <= 1):
            raise ValueError(f"min_p must be from 0 to 1, or None, got {self.min_p!r}")
        if self.generator is not None and not isinstance(self.generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, got {type(self.generator).__name__}")

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    def __call__(self, logits: Tensor) -> Tensor:
        """(B, V) -> (B, 1), with NO_TOKEN for a row that holds a NaN or is all -inf."""
        if self.greedy:
            return likeliest(logits)
        options = float(self.temperature), float(self.top_p or 1), float(self.min_p or 0), self.generator
        if not (self.top_k and self.top_k < logits.shape[-1]):
            return draw(logits, *options)
        logits, ids = logits.topk(self.top_k)  # which ranks a NaN first
        picks = draw(logits, *options)
        return torch.where(picks == NO_TOKEN, picks, ids.gather(-1, picks.clamp(min=0)))
