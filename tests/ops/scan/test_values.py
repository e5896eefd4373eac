import math
from dataclasses import replace

import pytest
import torch

from harness import (
    FLOAT16,
    STATEFUL,
    Case,
    assert_close,
    assert_same_bits,
    check,
    draw,
    run,
    token_axis,
    truth,
)

EXTREMES = [("adt", 0), ("adt", -1e-8), ("adt", -100), ("adt", -1e4), ("dt", 0), ("trap", 30), ("trap", -30)]


@pytest.mark.parametrize("case", [Case(), Case(R=1), STATEFUL], ids=str)
@pytest.mark.parametrize("name, value", EXTREMES)
def test_extreme_everywhere(name, value, case, target):
    ordinary = draw(replace(case, S=130, P=32), target.dtype)
    check(target, ordinary.with_inputs({name: torch.full_like(ordinary.inputs[name], value)}), ordinary)


@pytest.mark.parametrize("name, value", EXTREMES)
def test_extreme_here_and_there(name, value, target):
    problem = draw(replace(STATEFUL, S=200, P=32), target.dtype)
    problem.inputs[name][:, :, [5, 15, 16, 37, 64, 100, 127, 190]] = value
    check(target, problem)


def test_norm_of_an_output_that_is_zero(target):
    ordinary = draw(Case(norm=True), target.dtype).with_options(norm_eps=1e-2)
    check(target, ordinary.with_inputs({"v": torch.zeros_like(ordinary.inputs["v"])}), ordinary)


def test_norm_eps(target):
    check(target, draw(Case(norm=True), target.dtype).with_options(norm_eps=500.0))


@pytest.mark.kernels_ci
@pytest.mark.parametrize("R", [1, 4])
def test_float16_state_beyond_its_range(R):
    problem = draw(Case(S=600, R=R, decay=0.01, final=True), torch.float16)
    scales = {"v": 200, "k": 200, "k_bias": 200, "q": 2e-4, "q_bias": 2e-4}
    problem = problem.with_inputs({name: problem.inputs[name] * scale for name, scale in scales.items()})
    problem = replace(problem, cotangents={"y": problem.cotangents["y"] * 2e-4})
    got, want = run(FLOAT16, problem), truth(problem)
    assert want["state.ssm"].abs().median() > 65504 / 2 and want["state.ssm"].abs().max() > 4 * 65504
    assert_close(got, {name: x for name, x in want.items() if not name.startswith("grad.")}, torch.float16)
    assert [name for name, x in got.items() if not x.isfinite().all()] == []


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(
    "case",
    [
        replace(STATEFUL, B=3, norm=True),
        pytest.param(replace(STATEFUL, lengths=(21, 30, 45), norm=True), marks=pytest.mark.kernels_ci),
        replace(STATEFUL, lengths=(1, 1, 1), R=1),
        replace(STATEFUL, lengths=(777, 500, 901), H=2, P=32, R=2),
    ],
    ids=str,
)
def test_one_bad_sequence_reaches_no_other(case, poison, target):
    def middle(name, x):
        """The second of the three sequences, or None for a parameter."""
        axis = token_axis(name)
        if axis is not None and case.lengths:
            return x.narrow(axis, case.lengths[0], case.lengths[1])
        return x[1] if axis is not None or "initial." in name or "state." in name else None

    def overwrite(name, x, value):
        x = x.clone()
        if middle(name, x) is not None:
            middle(name, x).fill_(value)
        return x

    def others(results):
        return {name: overwrite(name, x, 0) for name, x in results.items() if middle(name, x) is not None}

    clean = draw(case, target.dtype)
    got = run(target, clean.map(lambda name, x: overwrite(name, x, poison)))
    assert not middle("y", got["y"]).isfinite().any()
    assert_same_bits(others(got), others(run(target, clean)))
