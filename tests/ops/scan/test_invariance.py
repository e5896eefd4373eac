"""With `batch_invariant=True` a sequence's bits are those that it gets alone."""

from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch

from harness import GPU, STATEFUL, Target, assert_same_bits, check, draw, run, token_axis, tokens

LONG = 1500 if GPU else 150  # long enough to be cut into segments otherwise
CASE = replace(STATEFUL, H=2, P=32, N=32, Na=7, decay=0.02)
cases = pytest.mark.parametrize("case", [CASE, replace(CASE, R=1, norm=True, rotary="interleaved")], ids=str)


@pytest.fixture
def chosen(backend, monkeypatch):
    monkeypatch.setenv("EMULATED_PROCESSORS", "4")
    return Target(backend, torch.bfloat16)


def rows(problem, index):
    return problem.map(lambda name, x: x[index] if token_axis(name) or "." in name else x)


@cases
def test_in_a_dense_batch(case, chosen):
    problem = draw(replace(case, B=5, S=LONG + 3), chosen.dtype).with_options(batch_invariant=True)
    together = run(chosen, problem, gradients=False)
    for row in (slice(0, 1), slice(3, 5)):
        assert_same_bits(run(chosen, rows(problem, row), False), {name: x[row] for name, x in together.items()})


@cases
def test_in_a_packed_batch(case, chosen):
    lengths = (7, 2 * LONG, 0, 1, 70)
    problem = draw(replace(case, lengths=lengths), chosen.dtype).with_options(batch_invariant=True)
    together = run(chosen, problem, gradients=False)
    for i, (first, stop) in enumerate(pairwise([0, *accumulate(lengths)])):
        own = problem.with_inputs(tokens(problem.inputs, slice(first, stop))).with_options(cu_seqlens=None)
        own = own.map(lambda name, x, i=i: x[i : i + 1] if "." in name else x)
        want = {name: x[:, first:stop] if name == "y" else x[i : i + 1] for name, x in together.items()}
        assert_same_bits(run(chosen, own, gradients=False), want)


@cases
def test_values_and_gradients(case, chosen):
    check(chosen, draw(replace(case, lengths=(5, 0, LONG)), chosen.dtype).with_options(batch_invariant=True))
