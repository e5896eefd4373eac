"""Boundaries given as `seq_idx`, which the layer passes to the scan."""

from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch

from forms import seq_idx_forward
from harness import (
    DEVICE,
    FLOAT64,
    GPU,
    STATEFUL,
    assert_close,
    assert_same_bits,
    draw,
    evaluate,
    mamba3,
    needs_gpu,
    outputs,
    poisoned,
    token_axis,
    tokens,
)

CASE = replace(STATEFUL, H=2, P=32, N=32, Na=7, decay=0.05)
# With the norm, two heads of one-token sequences have too few gradients of `trap` for their error to be steady.
NORMED = replace(CASE, H=16 if GPU else 6, R=2, norm=True, decay=1.0)
ROWS = [
    [(1, 15, 17, 65), (98,), (97, 1)],
    [(1,) * 40, (39, 1)],
    [(1,), (1,)],
    [(5, 300, 130, 165), (600,)],
    [(700, 3, 1, 96)],
]


def ids(rows, dtype=torch.int32):
    """Any change opens a sequence, so the numbers need not rise, and may come back."""
    return torch.tensor([[7 - i % 2 for i, n in enumerate(row) for _ in range(n)] for row in rows], dtype=dtype).to(
        DEVICE
    )


def one_by_one(rows, initial_state=None, return_state=False, **given):
    ys, ends = [], []
    for b, lengths in enumerate(rows):
        row = {name: x[b : b + 1] if token_axis(name) else x for name, x in given.items()}
        initial = initial_state and mamba3.State(*(x[b : b + 1] for x in initial_state))
        for first, stop in pairwise([0, *accumulate(lengths)]):
            own = tokens(row, slice(first, stop)) | {"initial_state": None if first else initial}
            y, state = FLOAT64.forward(**own, return_state=True)
            ys.append(y)
        ends.append(state)
    y = torch.cat(ys, dim=1).view(given["v"].shape)
    return (y, mamba3.State(*map(torch.cat, zip(*ends, strict=True)))) if return_state else y


def problem_of(rows, case=CASE):
    return draw(replace(case, B=len(rows), S=sum(rows[0])), torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("case", [CASE, replace(CASE, R=1, initial=False, final=False), NORMED], ids=str)
@pytest.mark.parametrize("rows", ROWS, ids=lambda rows: str(rows)[:30])
def test_each_sequence_as_if_alone(rows, case, backend, monkeypatch):
    monkeypatch.setenv("EMULATED_PROCESSORS", "3")
    problem = problem_of(rows, case)
    with poisoned():
        got = evaluate(partial(seq_idx_forward, ids(rows), backend), problem)
    want = evaluate(partial(one_by_one, rows), problem.map(lambda _, x: x.double()))
    ordinary = evaluate(FLOAT64.forward, problem_of([(40,)] * len(rows), case).map(lambda _, x: x.double()))
    assert_close(got, want, torch.bfloat16, ordinary)


def test_more_tokens_than_the_plan_takes_at_once(backend):
    rows = [(1000, 1, 2048, 7, 1044) * (4 if GPU else 1)]
    problem = problem_of(rows, replace(CASE, H=1, R=1, N=16, P=16))
    wide = ids(rows, torch.int64).repeat_interleave(2, dim=1)[:, ::2] << 32
    got = outputs(partial(seq_idx_forward, wide, backend), problem)
    assert_close(got, outputs(partial(one_by_one, rows), problem.map(lambda _, x: x.double())), torch.bfloat16)


def test_nan_stays_in_its_sequence(backend):
    rows = [(20, 9, 11), (40,)]
    problem, forward = problem_of(rows), partial(seq_idx_forward, ids(rows), backend)
    want = outputs(forward, problem)
    for name in ("v", "k", "angles"):
        problem.inputs[name][0, 28] = torch.nan
    got = outputs(forward, problem)
    assert got["y"][0, 28].isnan().all()
    got["y"][0, 20:29] = want["y"][0, 20:29]
    assert_same_bits(got, want)


@needs_gpu
def test_replays_in_a_graph_with_other_boundaries():
    problem, seq_idx = problem_of([(300,)] * 2), ids([(300,)] * 2)
    call = partial(outputs, partial(seq_idx_forward, seq_idx, "cuda"), problem)
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = call()
    seq_idx.copy_(ids([(1,) * 300, (100, 3, 197)]))
    graph.replay()
    assert_same_bits(got, call())
