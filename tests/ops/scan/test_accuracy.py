"""The promised accuracy at the lengths where rounding builds up."""

from dataclasses import replace

import pytest
import torch

from harness import (
    ALL_TARGETS,
    BFLOAT16,
    DEVICE,
    FLOAT32,
    GPU,
    STATEFUL,
    Case,
    assert_close,
    assert_same_bits,
    check,
    draw,
    evaluate,
    run,
    truth,
)

MIMO = Case(B=1, H=4 if GPU else 2, P=64, N=128, R=4, Na=32)
SISO = replace(MIMO, R=1, rotary="interleaved", mimo=False)


@pytest.mark.slow
@pytest.mark.parametrize("target", ALL_TARGETS, ids=str)
@pytest.mark.parametrize("S", [2048, 8192])
@pytest.mark.parametrize("case", [MIMO, SISO], ids=["mimo", "siso"])
def test_accuracy_table(case, S, target):
    check(target, replace(case, S=S))


# So few (sequence, head) pairs that the kernels split each sequence into segments. With a slow decay the state
# crosses many of them, and the initial state still reaches the end.
LONG = replace(STATEFUL, B=1, H=2, P=32, N=64)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(replace(LONG, S=1500, P=64, N=128, Na=32, decay=0.01), marks=pytest.mark.kernels_ci),
        replace(LONG, S=4099, decay=0.004),
        replace(LONG, S=3001, G=2, R=2, Na=32, norm=True),
        replace(LONG, B=2, S=5000, H=1, R=1, Na=7, rotary="interleaved", mimo=False, decay=0.004),
        replace(LONG, S=2048, P=128, N=32, initial=False, final=False, decay=0.02),
        pytest.param(replace(LONG, lengths=(700, 3, 0, 1100), decay=0.01), marks=pytest.mark.kernels_ci),
        replace(LONG, lengths=(1, 2500, 0, 1024, 17, 1023, 0), P=64, N=128, Na=32, decay=0.004),
        replace(LONG, lengths=(0, 4097, 2048, 1), R=1, rotary="interleaved", norm=True, decay=0.004),
        replace(LONG, lengths=(2047, 2049), R=2, initial=False, final=False),
    ],
    ids=str,
)
def test_long_sequences_with_few_heads(case, target):
    check(target, case)


def test_100000_tokens_of_large_angles(target):
    problem = draw(Case(B=1, S=100_000, H=1, P=32, N=32, R=1), target.dtype)
    angles, dt = problem.inputs["angles"], problem.inputs["dt"]
    problem = problem.with_inputs({"angles": 1 + angles.abs(), "dt": dt + 0.5})
    got, want = (r["y"] for r in (run(target, problem, gradients=False), truth(problem, gradients=False)))
    got, want = ({"first y": y[:, :1000], "last y": y[:, -1000:]} for y in (got, want))
    assert_close(got, want, target.dtype)


def test_autocast_changes_nothing(target):
    problem = draw(STATEFUL, target.dtype)
    with torch.autocast(DEVICE, dtype=torch.bfloat16):
        got = evaluate(target.forward, problem)
    assert_same_bits(got, evaluate(target.forward, problem))


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_float32_stays_accurate_when_matmuls_may_round(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        check(FLOAT32._replace(backend="portable"), replace(STATEFUL, S=130))
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_inputs_may_have_any_floating_dtype(dtype):
    problem = draw(replace(STATEFUL, norm=True), torch.bfloat16)
    others = {name: x.to(dtype) for name, x in problem.inputs.items() if name not in ("q", "k", "v", "z")}
    check(BFLOAT16, problem.with_inputs(others))


def test_v_sets_the_precision():
    exact = draw(STATEFUL, torch.float32)
    rounded = draw(STATEFUL, torch.bfloat16)
    got = run(BFLOAT16, rounded.with_inputs({name: exact.inputs[name] for name in "qkz"}))
    assert all(got[f"grad.{name}"].dtype == torch.float32 for name in "qkz")
    assert_same_bits({"y": got["y"]}, {"y": run(BFLOAT16, rounded)["y"]})
    assert_close(got, truth(rounded), torch.bfloat16)
