"""The calls that Hopper's own sweeps serve: bfloat16, with the options of a published layer.

Without a GPU they run on the emulator, which has their warps, signals and roundings. Another card checks the others.
"""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st
from test_properties import cases, examples
from test_properties import check as check_example

import mamba2_problems
from harness import (
    GPU,
    STATEFUL,
    Case,
    Target,
    assert_same_bits,
    check,
    draw,
    needs_gpu,
    run,
    token_axis,
    tokens,
    unaligned,
)
from properties import for_all, lengths, packings, widths

TARGET = Target("cuda", torch.bfloat16)
MIMO = replace(STATEFUL, B=1, H=2, N=128, Na=32, decay=0.05)
SISO = replace(MIMO, R=1, rotary="interleaved", mimo=False)
MAMBA2 = mamba2_problems.Case(batch=1, H=2, P=64, N=128, states=True, decay=0.05)


@pytest.fixture(autouse=True)
def hopper(request, monkeypatch):
    if not GPU:
        request.getfixturevalue("emulator")
    monkeypatch.setenv("EMULATED_HOPPER", "1")


SIZES = [
    Case(B=2, S=37, H=3, N=128, Na=32),
    replace(MIMO, S=1, P=32, N=32, R=2, Na=16),
    replace(MIMO, S=150, H=1, P=80, N=96, R=3, Na=7),
    replace(MIMO, lengths=(0, 3, 0, 70, 1, 16, 0), H=4, G=2, P=32, N=16, Na=4),
    replace(SISO, S=130, H=3),
    replace(SISO, lengths=(65, 0, 300), P=32, N=16, Na=4),
]


@pytest.mark.parametrize("case", SIZES, ids=str)
def test_sizes(case):
    check(TARGET, case)


LONG = [
    replace(MIMO, S=700),
    replace(MIMO, lengths=(500, 0, 3, 128, 260), H=9, R=2, P=32, N=32, Na=16),
    replace(SISO, S=1100),
    replace(SISO, S=1100, N=32, Na=7),
    Case(B=2, S=256, H=3, P=128, N=32, decay=0.1),
]


@pytest.mark.slow
@pytest.mark.parametrize("processors", [1, 7])
@pytest.mark.parametrize("case", LONG, ids=str)
def test_segments_and_slices(case, processors, monkeypatch):
    monkeypatch.setenv("EMULATED_PROCESSORS", str(processors))
    check(TARGET, case)


# Rows that end just before or after a checkpoint, so that the segments have unequal numbers of intervals and chunks.
@pytest.mark.parametrize("B, S, processors", [(4, 127, 8), (3, 130, 4), (5, 50, 3)])
def test_every_token_is_summed_after_the_sweep(B, S, processors, monkeypatch):
    monkeypatch.setenv("EMULATED_PROCESSORS", str(processors))
    check(TARGET, Case(B=B, S=S, H=2, P=32, N=16, Na=4))
    case = replace(MAMBA2, batch=B, S=2 * S, P=32, N=16, states=False)
    mamba2_problems.check("cuda", mamba2_problems.draw(case, TARGET.dtype))


@needs_gpu
@pytest.mark.parametrize("B, S", [(8, 255), (5, 700), (1, 4000), (19, 130)])
@pytest.mark.parametrize("case", [MIMO, SISO], ids=str)
def test_sums_that_start_while_the_sweep_runs(case, B, S):
    check(TARGET, replace(case, B=B, S=S, H=30, initial=False, final=False))


@pytest.mark.parametrize("case", [MIMO, SISO], ids=str)
def test_a_head_has_the_same_bits_in_a_block_of_its_own(case, monkeypatch):
    """One row has a multiprocessor for each head. In a batch, two heads share a thread block."""
    monkeypatch.setenv("EMULATED_PROCESSORS", "3")
    problem = draw(replace(case, B=45 if GPU else 2, S=150, H=3, initial=False), TARGET.dtype)
    problem = problem.with_options(batch_invariant=True)
    row = {name: x[:1] for name, x in problem.inputs.items() if token_axis(name)}
    want = {name: x[:1] for name, x in run(TARGET, problem, False).items()}
    assert_same_bits(run(TARGET, problem.with_inputs(row), False), want)


# Short sequences beside ones that span several segments, so that a carry's parts have no, few and many chunks.
UNEVEN = (3, 0, 1, 40, 700, 0, 90, 17, 1, 330, 2)


@pytest.mark.slow
@pytest.mark.parametrize("case", [replace(MIMO, N=32, Na=9), replace(SISO, N=32, Na=9)], ids=str)
def test_a_carry_in_parts(case, monkeypatch):
    monkeypatch.setenv("EMULATED_PROCESSORS", "5")
    lengths = tuple(length * (2 if case.R == 1 else 1) for length in UNEVEN)
    check(TARGET, replace(case, lengths=lengths))


@needs_gpu
@pytest.mark.parametrize("case", [MIMO, SISO], ids=str)
def test_a_carry_in_parts_on_a_full_card(case):
    check(TARGET, replace(case, H=32, lengths=(*UNEVEN, 2500, *UNEVEN)))


@pytest.mark.parametrize(
    "case",
    [replace(MIMO, S=200, H=3, P=72), replace(MIMO, lengths=(5, 33), R=2, N=32, Na=3), replace(SISO, B=2, S=70, P=24)],
    ids=str,
)
@pytest.mark.parametrize("names", [("v", "z", "angles"), ("z",)], ids="+".join)
def test_unaligned_rows_give_the_same_bits(case, names, monkeypatch):
    monkeypatch.setenv("EMULATED_PROCESSORS", "9")
    problem = draw(case, TARGET.dtype)
    views = {name: unaligned(problem.inputs[name]) for name in names}
    assert_same_bits(run(TARGET, problem.with_inputs(views), False), run(TARGET, problem, False))


def test_unaligned_rows_give_mamba2_the_same_bits():
    problem = mamba2_problems.draw(replace(MAMBA2, S=150, H=3, P=40), TARGET.dtype)
    moved = problem.with_inputs({"x": unaligned(problem.inputs["x"])})
    assert_same_bits(mamba2_problems.run("cuda", moved, False), mamba2_problems.run("cuda", problem, False))


@pytest.mark.parametrize(
    "case",
    [
        replace(MAMBA2, batch=2, S=70, H=3, states=False),
        replace(MAMBA2, S=900, skip="channel"),
        replace(MAMBA2, lengths=(64, 5, 128, 130, 1, 1, 200), states=False),
        replace(MAMBA2, lengths=(330, 0, 1, 64), H=8, G=2, P=24, N=16),
    ],
    ids=str,
)
def test_mamba2(case, monkeypatch):
    monkeypatch.setenv("EMULATED_PROCESSORS", "5")
    mamba2_problems.check("cuda", mamba2_problems.draw(case, TARGET.dtype))


@pytest.mark.parametrize("case", [MIMO, SISO], ids=str)
def test_a_neighbours_nan_stays_in_its_sequence(case):
    """A bulk copy of a partial chunk also brings the next sequence's tokens."""
    problem = draw(replace(case, lengths=(21, 30)), TARGET.dtype)
    inputs = {name: x.clone() for name, x in problem.inputs.items()}
    for name in ("q", "k", "v", "z", "angles", "dt", "adt", "trap"):
        tokens(inputs, slice(21, None))[name].fill_(math.nan)

    def first_sequence(results):
        own = tokens({name.removeprefix("grad."): x for name, x in results.items()}, slice(21))
        return {"y": results["y"][:, :21]} | {name: own[name] for name in ("q", "k", "v", "z", "angles", "dt", "adt")}

    assert_same_bits(first_sequence(run(TARGET, problem.with_inputs(inputs))), first_sequence(run(TARGET, problem)))


@pytest.mark.parametrize("case", [MIMO, SISO], ids=str)
def test_a_sequence_has_the_same_bits_alone_and_packed(case, monkeypatch):
    monkeypatch.setenv("EMULATED_PROCESSORS", "4")
    problem = draw(replace(case, lengths=(7, 300), initial=False), TARGET.dtype).with_options(batch_invariant=True)
    alone = problem.with_inputs(tokens(problem.inputs, slice(7, None))).with_options(cu_seqlens=None)
    want = {name: x[:, 7:] if name == "y" else x[1:] for name, x in run(TARGET, problem, False).items()}
    assert_same_bits(run(TARGET, alone, False), want)


@st.composite
def served(pick):
    siso = pick(st.booleans())
    chosen = {"R": 1, "rotary": "interleaved", "mimo": False} if siso else {"rotary": "half"}
    chosen = {name: st.just(x) for name, x in (chosen | {"gate": True, "norm": False}).items()}
    sizes = {"S": lengths(700 if GPU else 70, least=1), "lengths": st.none() | packings(300 if GPU else 40)}
    case = pick(cases(**{"R": st.integers(2, 4), "P": widths(8)} | chosen | sizes))
    N = min(case.N, 128)
    return replace(case, N=N, Na=min(max(case.Na, 1), N // 2, 32))


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(8 if GPU else 1))
def test_random_calls(shard):
    strategy = examples("cuda", served()).map(lambda example: replace(example, dtype=TARGET.dtype))
    for_all(strategy, check_example, "cuda", shard, gpu=640, emulator=12, portable=0)


@pytest.mark.skipif(GPU, reason="a card has one kind of sweeps for a call")
@pytest.mark.parametrize("case, serves", [(MIMO, True), (SISO, True), (replace(MIMO, gate=False), False)], ids=str)
def test_these_calls_reach_hoppers_sweeps(case, serves, monkeypatch):
    """They round in other places than the tile sweeps."""
    problem = draw(replace(case, S=70), TARGET.dtype)
    own = run(TARGET, problem)
    monkeypatch.delenv("EMULATED_HOPPER")
    tiles = run(TARGET, problem)
    assert [torch.equal(own[name], tiles[name]) for name in ("y", "grad.q")] == [not serves] * 2
