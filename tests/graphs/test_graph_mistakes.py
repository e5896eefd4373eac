"""The table of counts, and what managers of CUDA graphs commonly get wrong. `capture` stands for each mode."""

import gc
import weakref

import pytest
import torch
from graph_models import Model, accumulate, add_quietly, assert_like_eager, counts, randn, shift, zeros
from torch import nn
from torch.testing import assert_close

from harness import DEVICE, mamba3


@pytest.fixture
def pieces(request):
    return 1 if request.node.callspec.params["capture"] == "full" else 2


def test_counts(capture, manager, pieces):
    @(lambda cls: capture(cls, dynamic_arg_dims={"x": 0}))
    class Captured(Model):
        pass

    model = Captured()
    for size, graphs in [(4, 1), (4, 1), (2, 2), (6, 1), (4, 2), (6, 2), (4, 2)]:
        x = randn(size, 8)
        assert_close(model(x), Model.forward(model, x))
        assert counts(manager) == (pieces, pieces * graphs), size


def test_a_result_survives_later_calls(capture):
    model = capture(Model(), dynamic_arg_dims={"x": 0})
    inputs = [randn(size, 8) for size in (4, 4, 4, 2, 2, 6)]
    assert_close([model(x) for x in inputs], [Model.forward(model, x) for x in inputs])


def test_the_callers_tensor_is_not_adopted(capture):
    model, first = capture(Model()), randn(4, 8)
    kept, version = first.clone(), first._version
    model(first)
    model(first)
    assert_like_eager(model, randn(4, 8))
    assert torch.equal(first, kept) and first._version == version
    reference = weakref.ref(first)
    del first
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_updates_apply_once(capture, mode):
    """To arguments, buffers and closed-over tensors, by torch's operators and by custom ones."""
    with mode():
        pool = zeros(3, 8)

        class Counter(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("seen", zeros(8))

            def forward(self, x, loud, quiet, split):
                loud += x
                self.seen += x
                accumulate(split, x * 1)
                accumulate(pool[1], x)
                add_quietly(quiet, x)
                pool[2] += x
                return self.seen + pool[1]

        model, total = capture(Counter()), zeros(8)
        for step in range(4):
            x, *arguments = zeros(8) + step, zeros(8), zeros(8), zeros(8)  # the first call adds nothing
            total += x
            assert_close(model(x, *arguments), 2 * total)
            assert_close(arguments, [x] * 3)
            assert_close([model.seen, *pool], [total, zeros(8), total, total])


def test_the_first_call_updates_once(capture):
    state = zeros(4)

    def function(x):
        state.add_(1)
        return shift(x.add_(1)) * state

    function, x = capture(function), zeros(4)
    for step in (1, 2, 3):
        version = x._version
        assert_close(function(x), zeros(4) + (step + 1) * step)
        assert_close([x, state], [zeros(4) + step] * 2)
        assert x._version > version


def test_overlapping_arguments_stay_so(capture):
    def function(a, b):
        a += 1
        b *= 2
        return shift(a + b) * 2

    captured = capture(function)
    for first, second in [(0, 4), (0, 2), (0, 0), (3, 2)] * 2:
        x = randn(8)
        y = x.clone()
        got = captured(x[first : first + 4], x[second : second + 4])
        assert_close((got, x), (function(y[first : first + 4], y[second : second + 4]), y))


def test_an_argument_may_be_part_of_the_state(capture):
    state = zeros(2, 4)

    def function(row):
        state.add_(1)
        return shift(row * 2) * 2

    function = capture(function)
    for step, row in enumerate([0, 0, 1, 1, 0], 1):
        assert_close(function(state[row]), zeros(4) + 4 * step + 2)
        assert_close(state, zeros(2, 4) + step)


def test_a_dtype_or_stride_changes(capture):
    def function(x):
        return shift(x * 3) / x.stride(0) if x.stride(0) else shift(x * 3) - 1

    captured = capture(function)
    for _ in range(2):
        x = randn(4, 4)
        for y in (x, x.double(), x.view(torch.int32) >> 8, x.T, randn(4, 9)[:, 1::2], x[0].expand(4, 4)):
            assert_close(captured(y), function(y))


def test_a_scalar_changes(capture):
    def function(x, scale=2, *, options=None):
        return 1 / (shift(x * 2) * scale) if options else shift(x * 2) * scale

    captured, x = capture(function), torch.arange(4, device=DEVICE)
    for scale, options in [(2, None), (2.0, None), (3, None), (0.0, {"a": 1}), (-0.0, {"a": 1})] * 2:
        assert_close(captured(x, scale, options=options), function(x, scale, options=options))


def replace_parameter(model):
    model.last.weight = nn.Parameter(randn(8, 8))


def replace_data(model):
    model.last.weight.data = randn(8, 8)


def transpose_data(model):
    model.last.weight.data = model.last.weight.data.T


CHANGES = [
    replace_parameter,
    replace_data,
    transpose_data,
    lambda model: model.last.weight.mul_(2),
    lambda model: model.load_state_dict(Model().state_dict(), assign=True),
    lambda model: setattr(model.first, "bias", None),
    lambda model: setattr(model, "first", nn.Linear(8, 8, device=DEVICE)),
    lambda model: setattr(model, "gain", 2.5),
    nn.Module.eval,
    nn.Module.train,
]


def test_the_module_changes(capture):
    model, x = capture(Model()), randn(4, 8)
    assert_like_eager(model, x)
    for change in CHANGES:
        change(model)
        assert_like_eager(model, x)
    assert_like_eager(model.double(), x.double())


def test_a_closed_over_variable_changes(capture):
    scale, tables = 2, {"rows": [randn(4)]}

    def function(x):
        return shift(x * scale) + tables["rows"][0]

    captured, x = capture(function), randn(4)
    for step in range(6):
        scale = 3 if step >= 2 else scale
        if step == 4:
            tables["rows"][0] = randn(4)
        assert_close(captured(x), function(x))


def test_autocast_switches(capture):
    model, x = capture(Model()), randn(4, 8)
    for enabled in (False, True, False, True):
        model.first.weight.mul_(2)  # a cast that autocast had cached would now be stale
        with torch.autocast(DEVICE, torch.bfloat16, enabled=enabled):
            assert_like_eager(model, x)


def test_inference_mode_switches(capture):
    model = capture(Model())
    for mode in (torch.inference_mode, torch.no_grad) * 2:
        with mode():
            assert_like_eager(model, randn(4, 8))
            assert model(randn(4, 8)).is_inference() == (mode is torch.inference_mode)


def test_the_cache_is_bounded(capture, pieces):
    manager = mamba3.graphs.GraphManager(max_graphs=3 * pieces)
    options = {"mode": "piecewise", "splitting_ops": ["graph_tests::shift"]} if pieces == 2 else {}
    model = mamba3.graphs.capture(dynamic_arg_dims={"x": 0}, manager=manager, **options)(Model())
    for size in range(9, 1, -1):
        assert_like_eager(model, randn(size, 8))
        assert counts(manager) == (pieces, min(10 - size, 3) * pieces)


def test_gradients_flow(capture, manager):
    model, x = capture(Model()), randn(4, 8, requires_grad=True)
    model(x)
    before = counts(manager)
    with torch.enable_grad():
        got, want = (
            torch.autograd.grad(y.sum(), [x, *model.parameters()]) for y in (model(x), Model.forward(model, x))
        )
    assert_close(got, want)
    assert counts(manager) == before


def test_a_submodule_gets_a_forward_of_its_own(full):
    model, x = full(torch.nn.Sequential(torch.nn.Tanh())), torch.ones(2, device=DEVICE)
    model(x)
    model[0].forward = torch.neg
    assert all(torch.equal(model(x), -x) for _ in range(2))


def test_python_state_that_a_replay_would_freeze_is_reported(full):
    class Counter(torch.nn.Module):
        position = 0

        def forward(self, x):
            self.position += 1
            return x * self.position

    with pytest.warns(RuntimeWarning, match="changes self.position on every run"):
        assert full(Counter())(torch.ones(1, device=DEVICE)) == 1
