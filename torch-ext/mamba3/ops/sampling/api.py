"""Greedy and random choices. Neither sorts the vocabulary.

Rank the tokens by logit, and equal ones by id. Top-p keeps a token if those ahead of it hold less than p, which one
pass can tell for one token. So a token is drawn from all of them and then tested. If it fails, so does every token
behind it, and the next is drawn from those ahead. Each draw is from a superset of the kept tokens, so the first to pass
has their distribution. That takes about 1 + ln(1/p) draws.
"""

import math

import torch
from torch import Tensor

from ..._runtime import backends, compiled
from ..._runtime.op import is_plain
from ..rowwise import use_kernel
from . import portable
from .portable import NO_TOKEN

__all__ = ["NO_TOKEN", "draw", "likeliest"]

# A draw leaves at most a uniform share of the mass, and the likeliest token, which has 1/V or more, always passes.
# With a million tokens, fewer than one row in 10¹⁹ needs more draws.
MAX_DRAWS = 64
TEMPERATURES = 1e-30, 1e30  # whose reciprocals are finite and above 0 in float32


def likeliest(logits: Tensor) -> Tensor:
    """(B, V) -> (B, 1), with NO_TOKEN for a row that holds a NaN or is all -inf."""
    if is_plain((logits,)) and use_kernel(None, logits):
        tokens = logits.new_empty((len(logits), 1), dtype=torch.int64)
        compiled.launch("cuda_argmax", logits, logits, tokens)
        return tokens
    peak, tokens = logits.max(-1, keepdim=True)
    return torch.where(peak > -math.inf, tokens, NO_TOKEN)


def draw(logits: Tensor, temperature: float, top_p: float, min_p: float, generator: torch.Generator | None) -> Tensor:
    """As `likeliest`, but at random. What it takes from `generator` does not depend on the logits."""
    shape = len(logits), MAX_DRAWS if top_p < 1 else 1, 2
    uniforms = torch.rand(shape, generator=generator, dtype=torch.float32, device=logits.device)
    scale = 1 / min(max(temperature, TEMPERATURES[0]), TEMPERATURES[1])
    if not backends.use_triton(logits.device, "sampling"):
        return portable.draw(logits, uniforms, scale, top_p, min_p)
    from . import kernels

    return kernels.draw(logits, uniforms, scale, top_p, min_p)
