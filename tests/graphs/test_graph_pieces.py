"""Where piecewise capture cuts, and what crosses a cut. Also this package's own operators, in both modes."""

import pytest
import torch
from graph_models import Model, accumulate, assert_like_eager, counts, randn, shift, zeros
from torch.testing import assert_close

from harness import BFLOAT16, DEVICE, Case, draw, keywords, mamba3, token_axis


def test_only_the_named_operator_runs_eagerly(piecewise):
    model, x = piecewise(Model()), randn(4, 8)
    for _ in range(3):
        before = shift.runs
        model(x)
        assert shift.runs == before + 1


def test_buffers_hold_no_parameters(piecewise, manager):
    model = piecewise(Model())
    model(randn(2, 8))
    entries = [graph.entry for cache in manager._caches for graph in cache.graphs.values()]
    assert [[buffer.nbytes() for buffer in entry.inputs + entry.outputs] for entry in entries] == [[64, 64]] * 2


def test_no_piece_is_empty(piecewise, manager):
    function = piecewise(lambda x: shift(shift(shift(x) * x.shape[0])), dynamic_arg_dims={"x": 0})
    for n in (4, 4, 2, 2):
        x = randn(n)
        assert_close(function(x), (x + 1) * n + 2)
    assert counts(manager) == (1, 2)
    assert not vars(x)


def test_a_size_of_one_is_traced_apart(piecewise, manager):
    model = piecewise(Model(), dynamic_arg_dims={"x": 0})
    for size in (1, 4, 2, 1):
        assert_like_eager(model, randn(size, 8))
    assert counts(manager) == (4, 6)


def test_views_cross_a_cut(piecewise):
    def function(x):
        y = x * 2
        left, row, wide = y[:, :2], x[1], (x[0] + 1).expand(2, 4)
        accumulate(left, x[:, 2:])
        accumulate(row, y[0])
        y += 1
        return left * 3, y, wide * x[:2]

    captured = piecewise(function)
    for _ in range(3):
        x = randn(3, 4)
        y = x.clone()
        assert_close((captured(x), x), (function(y), y))


def test_an_autocast_block_spans_a_cut(piecewise):
    def function(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = shift(x @ x) @ x
        return y, x @ x

    captured = piecewise(function)
    for x in (randn(4, 4), randn(4, 4)):
        assert_close(captured(x), function(x))
        assert not torch.is_autocast_enabled(DEVICE)


@pytest.mark.parametrize("name", ["aten::cumsum", "graph_tests::shift.default"])
def test_other_spellings(piecewise, manager, name):
    function = piecewise(lambda x: shift((x * 2).cumsum(0)) * 3, splitting_ops=[name])
    for x in (randn(4), randn(4)):
        assert_close(function(x), ((x * 2).cumsum(0) + 1) * 3)
    assert counts(manager) == (2, 2)


def test_finding_no_operator_warns(piecewise, manager):
    function = piecewise(lambda x: x + 1)
    with pytest.warns(RuntimeWarning, match="calls none of splitting_ops"):
        assert_close(function(zeros(2)), zeros(2) + 1)
    assert counts(manager) == (1, 1)


def test_traces_are_bounded(piecewise, manager, monkeypatch):
    monkeypatch.setattr(mamba3.graphs.piecewise, "_MAX_TRACES", 2)
    function = piecewise(lambda x, scale: shift(x) * scale)
    for scale in (2, 3, 4, 2):
        assert_close(function(zeros(2), scale), zeros(2) + scale)
    assert counts(manager) == (2, 2)


def test_dynamos_limit_on_retracing_is_no_fall_back(piecewise, manager):
    model = piecewise(Model())
    with torch._dynamo.config.patch(recompile_limit=2):
        for model.gain in (2, 3, 4):
            assert_like_eager(model, randn(4, 8))
    assert counts(manager) == (2, 2)


@pytest.mark.parametrize("mode", ["full", "piecewise"])
def test_decoding_on_a_pool(manager, mode):
    inputs = keywords(draw(Case(B=3, S=5, H=2, initial=True), BFLOAT16.dtype))
    pool = inputs.pop("initial_state")
    twin = mamba3.State(*(x.clone() for x in pool))
    weights = {name: x for name, x in inputs.items() if torch.is_tensor(x) and token_axis(name) is None}

    def decoder(state):
        def decode(token, slots):
            token = token | {"v": token["v"] * 2}
            return mamba3.step(**token, **weights, state=state, state_indices=slots) * 2

        return decode

    operators = mamba3.FAKE_OPS if mode == "piecewise" else None
    dims = {"token": 0, "slots": 0}
    captured = mamba3.graphs.capture(mode, dynamic_arg_dims=dims, splitting_ops=operators, manager=manager)
    captured, eager = captured(decoder(pool)), decoder(twin)
    with torch.inference_mode():
        for t, slots in enumerate([[0, 1, 2], [2, -1, 0], [1, 0], [2, 1], [1, 2, 0]]):
            token = {
                name: x.select(token_axis(name), t)[: len(slots)].contiguous()
                for name, x in inputs.items()
                if token_axis(name)
            }
            slots = torch.tensor(slots, device=DEVICE)
            assert_close((captured(token, slots), pool), (eager(token, slots), twin), rtol=0, atol=0)
    assert counts(manager) == ((1, 2) if mode == "full" else (2, 4))


def test_the_scan_as_a_cut(piecewise, manager):
    def function(inputs):
        y, state = mamba3.forward(**inputs | {"v": inputs["v"] * 2})
        return y * 2, state

    captured = piecewise(function, splitting_ops=mamba3.FAKE_OPS)
    for seed in range(2):
        inputs = keywords(draw(Case(B=1, S=5, H=2, final=True, seed=seed), BFLOAT16.dtype))
        assert_close(captured(inputs), function(inputs), rtol=0, atol=0)
    assert counts(manager) == (2, 2)
