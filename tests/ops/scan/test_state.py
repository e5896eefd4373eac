"""Packed sequences, and states going in and coming out."""

import io
import math
from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch

from harness import (
    DEVICE,
    FIELDS,
    PACKED,
    STATEFUL,
    Case,
    assert_close,
    assert_same_bits,
    check,
    draw,
    evaluate,
    keywords,
    mamba3,
    needs_gpu,
    offsets,
    outputs,
    run,
    tokens,
    truth,
)

LENGTHS = [(1, 15, 17, 65), (5, 70, 130), (3, 0, 4), (0, 64, 16, 0, 0), (90,)]


@pytest.mark.parametrize("states", [False, True], ids=["stateless", "stateful"])
@pytest.mark.parametrize("R", [1, 4])
@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
def test_packed(lengths, R, states, target):
    check(target, Case(lengths=lengths, H=8, G=2, P=32, R=R, initial=states, final=states))


@pytest.mark.kernels_ci
@pytest.mark.parametrize("lengths", LENGTHS[:3], ids=str)
def test_each_packed_sequence_as_if_alone(lengths, target):
    problem = draw(Case(lengths=lengths, final=True), target.dtype)
    got = run(target, problem, gradients=False)
    dense = problem.with_options(cu_seqlens=None)
    for i, (start, stop) in enumerate(pairwise([0, *accumulate(lengths)])):
        want = truth(dense.with_inputs(tokens(dense.inputs, slice(start, stop))), gradients=False)
        part = {name: x[:, start:stop] if name == "y" else x[i : i + 1] for name, x in got.items()}
        assert_close(part, want, target.dtype)


def test_empty_sequence_returns_its_initial_state(target):
    problem = draw(PACKED, target.dtype)
    got, empty = run(target, problem), PACKED.lengths.index(0)
    for name in FIELDS:
        assert torch.equal(got[f"state.{name}"][empty], problem.inputs[f"initial.{name}"][empty]), name
        assert torch.equal(got[f"grad.initial.{name}"][empty], problem.cotangents[f"state.{name}"][empty]), name


@pytest.mark.parametrize("case", [STATEFUL, PACKED], ids=["dense", "packed"])
@pytest.mark.parametrize("used", ["y", *(f"state.{name}" for name in FIELDS)])
def test_gradient_of_one_result_alone(used, case, target):
    # Beside y's, the share of a state's field in a gradient is too small for an error in it to show.
    whole = draw(replace(case, decay=0.1), target.dtype)
    check(target, replace(whole, cotangents={used: whole.cotangents[used]}), ordinary=whole)


def test_returned_angle_is_wrapped(target):
    problem = draw(replace(STATEFUL, S=300), target.dtype)
    angle = check(target, problem.with_inputs({"angles": problem.inputs["angles"].abs() * -1}))["state.angle"]
    assert angle.min() >= 0 and angle.max() <= math.tau + 1e-6


def in_pieces(forward, pieces):
    """A `forward` that feeds (token indices, cu_seqlens) pieces one after another."""

    def piecewise(initial_state=None, **arguments):
        ys, state = [], initial_state
        for index, cu_seqlens in pieces:
            y, state = forward(**tokens(arguments, index) | {"cu_seqlens": cu_seqlens}, initial_state=state)
            ys.append(y)
        order = torch.cat([index for index, _ in pieces]).argsort()
        return torch.cat(ys, dim=1)[:, order], state

    return piecewise


def span(start, stop):
    return torch.arange(start, stop, device=DEVICE)


@pytest.mark.parametrize("R", [1, 4])
@pytest.mark.parametrize("cuts", [(1,), (64,), (149,), (15, 16, 16, 83)], ids=str)
def test_prompt_in_pieces(cuts, R, target):
    problem = draw(Case(B=1, S=150, G=2, R=R, final=True), target.dtype)
    pieces = [(span(*ends), None) for ends in pairwise([0, *cuts, 150])]
    assert_close(evaluate(in_pieces(target.forward, pieces), problem), truth(problem), target.dtype)


def test_prompt_token_by_token(target):
    problem = draw(Case(B=1, S=40, G=2, final=True), target.dtype)
    forward = in_pieces(target.forward, [(span(t, t + 1), None) for t in range(40)])
    assert_close(outputs(forward, problem), truth(problem, gradients=False), target.dtype)


def test_packed_prompts_in_pieces(target):
    rounds = [(1, 20, 0), (4, 1, 66), (0, 49, 1)]  # how many tokens of each prompt a call takes
    lengths = tuple(map(sum, zip(*rounds, strict=True)))
    problem = draw(Case(lengths=lengths, final=True), target.dtype)
    cursors, pieces = [0, *accumulate(lengths[:-1])], []
    for counts in rounds:
        index = torch.cat([span(cursor, cursor + count) for cursor, count in zip(cursors, counts, strict=True)])
        pieces.append((index, offsets(counts)))
        cursors = [cursor + count for cursor, count in zip(cursors, counts, strict=True)]
    assert_close(evaluate(in_pieces(target.forward, pieces), problem), truth(problem), target.dtype)


def test_draft_leaves_the_starting_state(target):
    problem = draw(replace(STATEFUL, S=4), target.dtype)
    before = problem.map(lambda _, x: x.clone())
    draft = run(target, problem)
    for x in draft.values():  # nothing that comes back shares memory with what went in
        x.fill_(math.nan)
    assert_same_bits(problem.inputs | problem.cotangents, before.inputs | before.cotangents)

    accepted, want = (p.with_inputs(tokens(p.inputs, slice(2))) for p in (problem, before))
    assert_close(run(target, accepted, gradients=False), truth(want, gradients=False), target.dtype)


def test_state_is_stored_as_a_dictionary(target):
    arguments = keywords(draw(STATEFUL, target.dtype))
    _, state = target.forward(**arguments)
    file = io.BytesIO()
    torch.save(state._asdict(), file)
    file.seek(0)
    loaded = mamba3.State(**torch.load(file, weights_only=True))
    results = [target.forward(**arguments | {"initial_state": s})[0] for s in (state, loaded, tuple(loaded))]
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@needs_gpu
@pytest.mark.parametrize(
    "bad",
    [(0, 75, 5, 40, 108), (0, 5, 75, 75, 10**9), (-(10**9), -1, 0, 50, 108), (108, 0, 108, 0, 108), (0, 0, 0, 0, 0)],
)
def test_bad_offsets_on_the_gpu_harm_nothing(bad, target):
    problem = draw(PACKED, target.dtype)
    before = run(target, problem)
    got = run(target, problem.with_options(cu_seqlens=torch.tensor(bad, dtype=torch.int32, device=DEVICE)))
    torch.cuda.synchronize()
    assert {name: x.shape for name, x in got.items()} == {name: x.shape for name, x in before.items()}
    assert_same_bits(run(target, problem), before)
