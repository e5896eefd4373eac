"""Which backend runs, and what the caller is told."""

import warnings

import pytest
import torch

from harness import BFLOAT16, Case, assert_same_bits, draw, evaluate, mamba3, needs_gpu, outputs

NOT_COMPILED = Case(S=9, H=1, P=520)


@pytest.fixture
def caught(unwarned):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", message="mamba3")
        yield caught


@pytest.mark.kernels_ci
def test_auto_takes_the_fastest_backend_in_silence(target, caught):
    problem = draw(Case(), target.dtype)
    assert_same_bits(evaluate(mamba3.forward, problem), evaluate(target.forward, problem))
    assert caught == []


@pytest.mark.parametrize(
    "case, dtype, device",
    [
        (Case(), torch.bfloat16, "cpu"),
        pytest.param(Case(), torch.float64, "cuda", marks=needs_gpu),
        pytest.param(NOT_COMPILED, torch.bfloat16, "cuda", marks=needs_gpu),
    ],
    ids=["device", "dtype", "size"],
)
def test_cuda_by_name_raises_with_the_reason(case, dtype, device):
    problem = draw(case, dtype).map(lambda _, x: x.to(device)).with_options(backend="cuda")
    with pytest.raises(RuntimeError, match=r"backend='cuda' cannot serve this call: \S+"):
        outputs(mamba3.forward, problem)


def test_no_warning_on_the_cpu_or_for_portable_by_name(caught):
    problem = draw(NOT_COMPILED, torch.bfloat16)
    outputs(mamba3.forward, problem.map(lambda _, x: x.cpu()))
    outputs(mamba3.forward, problem.with_options(backend="portable"))
    assert caught == []


@needs_gpu
def test_fallback_warns_once_for_each_reason(caught, monkeypatch):
    problem = draw(NOT_COMPILED, torch.bfloat16)
    want = evaluate(BFLOAT16._replace(backend="portable").forward, problem)
    for _ in range(2):
        assert_same_bits(evaluate(mamba3.forward, problem), want)
    assert len(caught) == 1 and "portable backend" in str(caught[0].message)

    monkeypatch.setattr(mamba3.ops.scan.cuda, "refusal", lambda args: "another reason")
    outputs(mamba3.forward, problem)
    assert len(caught) == 2 and "another reason" in str(caught[1].message)
