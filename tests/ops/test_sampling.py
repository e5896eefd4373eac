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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("V", "room"), [(1, 8), (75, 80), (75, 77), (70_003, 70_008)])
def test_the_likeliest_is_the_first_of_the_highest(backend, monkeypatch, V, room, dtype):
    if backend == "portable":
        monkeypatch.setattr(mamba3._runtime.compiled, "unavailable", lambda device: "not wanted")
    padded = (torch.randn(7, room, generator=torch.Generator().manual_seed(V)) - 9).round()  # many are equal
    padded[:, V:], padded[1, V - 1], padded[2], padded[3, V // 2 : V] = math.nan, 0, -math.inf, math.inf
    padded[4, 0], padded[4, V - 1], padded[5, V // 3] = math.inf, math.nan, math.nan
    first, last = (row.index(max(row)) for row in padded[[0, 6], :V].tolist())
    tokens = sampling.likeliest(padded.to(DEVICE, dtype)[:, :V])
    assert tokens.tolist() == [[first], [V - 1], [-1], [V // 2], [-1], [-1], [last]]


@pytest.mark.parametrize("top_p", [1.0, 0.5])
def test_logits_that_are_not_finite(form, top_p):
    inf, nan = math.inf, math.nan
    logits = torch.tensor([[0, nan, 1], [-inf, -inf, -inf], [inf, 0, nan], [0, inf, 9], [-inf, -inf, -1e30]])
    assert draw(logits, top_p=top_p).tolist() == draw(logits, 1e60, top_p).tolist() == [-1, -1, -1, 1, 2]
    assert sampling.likeliest(logits.to(DEVICE)).flatten().tolist() == [-1, -1, -1, 1, 2]


@pytest.mark.parametrize(("V", "dtype"), [(1, torch.float32), (75, torch.float16), (20_001, torch.bfloat16)], ids=str)
@pytest.mark.parametrize("options", [(0.8, 1.0, 0.0), (0.8, 0.9, 0.0), (2.0, 0.05, 0.0), (1.0, 0.7, 0.3)], ids=str)
def test_the_kernel_draws_what_pytorch_does(triton_kernels, monkeypatch, V, dtype, options):
    padded = 3 * torch.randn(8, V + 7, generator=torch.Generator().manual_seed(V))
    padded[:, V:] = math.nan
    logits = padded.to(DEVICE, dtype)[:, :V]
    got = draw(logits, *options)
    assert (by_sorting(logits.cpu(), *options).gather(1, got[:, None]) > 0).all()
    monkeypatch.setattr(mamba3._runtime.backends, "use_triton", lambda device, user: False)
    # The forms add in different orders, so among thousands of columns one pick in a thousand lands on a neighbour.
    assert (got != draw(logits, *options)).sum() <= (V > 1000)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm_90", "gfx942"])
def test_the_kernel_compiles(gpu):
    pytest.importorskip("triton")
    from triton_tools import assert_shared_memory_fits, compiled_for

    with compiled_for(gpu) as kernels:
        sampling.draw(torch.zeros(2, 128_256, dtype=torch.bfloat16), 0.8, 0.9, 0.0, None)
        sampling.draw(torch.zeros(2, 50), 1.0, 1.0, 0.1, None)
    assert_shared_memory_fits(kernels, gpu)
