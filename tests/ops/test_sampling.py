import math

import pytest
import torch

from harness import DEVICE, mamba3

sampling = mamba3.ops.sampling.api


def draw(logits, temperature=1.0, top_p=1.0, min_p=0.0):
    generator = torch.Generator(DEVICE).manual_seed(0)
    return sampling.draw(logits.to(DEVICE), temperature, top_p, min_p, generator).flatten().cpu()


def by_sorting(logits, temperature, top_p, min_p):
    """Each token's probability, in float64."""
    ranked, order = logits.double().sort(descending=True, stable=True)
    chances = (ranked / temperature).softmax(-1)
    chances = chances * (chances.cumsum(-1) - chances < top_p) * (chances >= min_p * chances[..., :1])
    return torch.empty_like(chances).scatter(-1, order, chances / chances.sum(-1, keepdim=True))


@pytest.mark.parametrize("options", [(0.8, 1.0, 0.0), (0.8, 0.9, 0.0), (2.0, 0.2, 0.0), (1.0, 0.7, 0.3)], ids=str)
def test_the_distribution_is_that_of_a_sort(monkeypatch, options):
    monkeypatch.setattr(mamba3.ops.sampling.portable, "MAX_WIDTH", 32)
    logits = (2 * torch.randn(75, generator=torch.Generator().manual_seed(0))).round() / 2  # many are equal
    want, rows = by_sorting(logits, *options), 20_000
    counts = draw(logits.expand(rows, -1), *options).bincount(minlength=75)
    assert ((counts - rows * want).abs() <= 4.5 * (rows * want).sqrt()).all()


@pytest.mark.parametrize("top_p", [1.0, 0.5])
def test_logits_that_are_not_finite(top_p):
    inf, nan = math.inf, math.nan
    logits = torch.tensor([[0, nan, 1], [-inf, -inf, -inf], [inf, 0, nan], [0, inf, 9], [-inf, -inf, -1e30]])
    assert draw(logits, top_p=top_p).tolist() == draw(logits, 1e60, top_p).tolist() == [-1, -1, -1, 1, 2]
    assert sampling.likeliest(logits.to(DEVICE)).flatten().tolist() == [-1, -1, -1, 1, 2]
