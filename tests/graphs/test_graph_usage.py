"""What `capture` attaches to, when it stands aside, what it frees, and what it refuses."""

import copy
import dataclasses
import gc
import inspect
import pickle
import subprocess
import sys
import weakref
from collections import OrderedDict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from graph_models import Model, assert_like_eager, counts, randn, shift, zeros
from torch import nn
from torch.testing import assert_close

from harness import DEVICE, GPU, mamba3, needs_gpu

graphs = mamba3.graphs
OFFSET = 1


def test_a_replay_runs_no_python(full):
    calls = []

    @full
    def function(x):
        calls.append(None)
        return x + 1

    for step in range(4):
        assert_close(function(zeros(2) + step), zeros(2) + step + 1)
    assert len(calls) == 2  # the real run and the recording


def test_a_module_keeps_its_interface(capture):
    model = Model()
    keys = list(model.state_dict())
    assert capture(model) is model
    assert_like_eager(model, randn(4, 8))
    assert list(model.state_dict()) == keys
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    assert type(model) is Model


@pytest.mark.parametrize("how", ["class", "instance"])
def test_copies_have_their_own_graphs(full, manager, how):
    model = full(type("Captured", (Model,), {}))() if how == "class" else full(Model())
    assert_like_eager(model, randn(4, 8))
    twin = copy.deepcopy(model)
    twin.last.weight.mul_(2)
    for each in (twin, model):
        assert_like_eager(each, randn(4, 8))
    assert counts(manager) == (2, 2)


def test_a_captured_module_pickles(full):
    model, x = full(Model()), randn(4, 8)
    y = model(x)
    loaded = pickle.loads(pickle.dumps(model))
    assert_close([loaded(x), loaded(x)], [y, y])


def test_methods_and_other_callables(full, manager):
    class Engine:
        def __init__(self):
            self.state = SimpleNamespace(rows=[zeros(2)])

        def __call__(self, x):
            return self.state.rows[0].add_(x) * 1

        step = full(lambda self, x: self(x))

    engine, one = Engine(), zeros(2) + 1
    for function in (engine.step, full(engine), full(engine.__call__), full(partial(Engine.__call__, engine))):
        for _ in range(2):
            engine.state = SimpleNamespace(rows=[zeros(2)])
            assert_close([function(one) for _ in range(3)], [one, 2 * one, 3 * one])


def test_a_forward_that_was_already_replaced(full):
    model = Model()
    model.forward = partial(Model.forward, model)
    full(model, dynamic_arg_dims={"x": 0})
    for model.gain in (1, 2):
        assert_like_eager(model, randn(4, 8))


def test_nested_arguments_and_results(full, manager):
    @dataclasses.dataclass
    class Pair:
        left: torch.Tensor
        right: float

    def function(pair, *rest, extra):
        return OrderedDict(a=Pair(pair.left * pair.right, 3), b=[rest[0].max(0), None], c=extra["y"][0] + 1)

    captured = full(function, dynamic_arg_dims={"pair": 0, "rest": [0, -1]})
    for n in (4, 4, 2, 0):
        args, extra = (Pair(randn(n), 2.0), randn(n + 1, n + 2)), {"y": (randn(3),)}
        got, want = captured(*args, extra=extra), function(*args, extra=extra)
        assert type(got) is OrderedDict and got["a"].right == 3 and got["b"][1] is None
        assert_close([got["a"].left, got["b"][0].indices, got["c"]], [want["a"].left, want["b"][0].indices, want["c"]])
    assert counts(manager) == (1, 3)


def test_a_keyword_is_the_same_call(full, manager):
    model, x = full(Model(), dynamic_arg_dims={"x": 0}), randn(4, 8)
    assert_close(model(x), model(x=x))
    assert counts(manager) == (1, 1)


def test_an_undeclared_size_gets_its_own_entry(full, manager):
    model = full(Model())
    for size in (4, 2):
        assert_like_eager(model, randn(size, 8))
    assert counts(manager) == (2, 2)


def test_returned_state_is_a_copy(full):
    state = zeros(2)
    function = full(lambda: state.add_(1))
    assert_close([function() for _ in range(3)], [zeros(2) + step for step in (1, 2, 3)])


def test_random_numbers_differ(full):
    function = full(torch.rand_like)
    assert len({tuple(function(zeros(8)).tolist()) for _ in range(4)}) == 4


def test_globals_and_hooks_are_watched(full, monkeypatch):
    model, x = Model(), randn(4, 8)
    function = full(lambda x: model(x) + OFFSET)
    for change in (
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "OFFSET", 2),
        lambda: model.first.register_forward_hook(lambda module, args, y: y * 2),
    ):
        change()
        assert_close([function(x), function(x)], [model(x) + OFFSET] * 2)


def test_a_table_may_be_built_on_first_use(full):
    class Table(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None or len(self.table) < len(x):
                self.table = torch.arange(len(x), device=DEVICE) * len(x)
            return x + self.table[: len(x)]

    captured, eager = full(Table()), Table()
    for n in (2, 2, 4, 2, 4):
        assert_close(captured(zeros(n)), eager(zeros(n)))


def test_the_least_recently_used_graph_goes():
    calls, manager = [], graphs.GraphManager(max_graphs=2)

    @graphs.capture(manager=manager)
    def function(x, scale):
        calls.append(scale)
        return x * scale

    for scale in (1, 2, 1, 3, 1, 2):
        assert_close(function(zeros(2) + 1, scale), zeros(2) + scale)
    assert calls[::2] == [1, 2, 3, 2]
    manager.clear()
    assert counts(manager) == (0, 0)
    assert_close(function(zeros(2) + 1, 1), zeros(2) + 1)


def test_capturing_in_vain_warns(full):
    scale = 0
    function = full(lambda x: x * scale)
    with pytest.warns(RuntimeWarning, match="16 graphs before their first replay, the last because scale changed"):
        while scale < 17:
            scale += 1
            assert_close(function(zeros(2) + 1), zeros(2) + scale)


@pytest.mark.parametrize("how", ["class", "instance", "function"])
def test_graphs_die_with_their_owner(capture, manager, request, how):
    model = capture(type("Captured", (Model,), {}))() if how == "class" else Model()
    weight = weakref.ref(model.first.weight)
    model = model if how == "class" else capture(model if how == "instance" else model.forward)
    model(randn(4, 8))
    assert manager.graph_count
    del model
    if request.node.callspec.params["capture"] == "piecewise":  # tracing leaves cycles
        gc.collect()
    assert counts(manager) == (0, 0)
    assert weight() is None


def test_the_default_manager():
    manager, function = graphs.default_manager(), graphs.capture()(lambda x: x + 1)
    gc.collect()
    before = manager.graph_count
    function(zeros(2))
    assert manager.graph_count == before + 1
    del function
    assert manager.graph_count == before


@pytest.mark.parametrize("inner", ["full", "piecewise"])
def test_nested_captures_just_run(capture, inner):
    unused = graphs.GraphManager()
    operators = ["graph_tests::shift"] if inner == "piecewise" else None
    model = graphs.capture(inner, splitting_ops=operators, manager=unused)(Model())
    outer = capture(lambda x: model(x) * 2)
    for x in (randn(4, 8), randn(4, 8)):
        assert_close(outer(x), Model.forward(model, x) * 2)
    assert counts(unused) == (0, 0)


def test_inside_another_capture(capture, manager):
    model, x, y = capture(Model()), randn(4, 8), zeros(4, 8)
    Model.forward(model, x)
    replay = graphs.cuda.record(lambda: y.copy_(model(x)), x.device)
    x.normal_()
    replay()
    assert_close(y, Model.forward(model, x))
    assert counts(manager) == (0, 0)


def test_off_the_gpu_it_runs_eagerly(capture, manager, monkeypatch, recwarn):
    monkeypatch.undo()
    assert_like_eager(capture(Model().cpu()), torch.randn(4, 8))
    assert counts(manager) == (0, 0) and not recwarn


def test_mixed_devices_warn(full, manager):
    other = torch.ones(3, device="cpu" if GPU else "meta")
    with pytest.warns(RuntimeWarning, match="runs eagerly, because its tensors are on"):
        assert_close(full(lambda x, y: x + len(y))(zeros(2), other), zeros(2) + 3)
    assert counts(manager) == (0, 0)


@needs_gpu
def test_streams_take_turns(full):
    model = full(Model())
    inputs, streams, results = [randn(4, 8) for _ in range(6)], [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for i, x in enumerate(inputs):
        with torch.cuda.stream(streams[i % 2]):
            results.append(model(x))
    torch.cuda.synchronize()
    assert_close(results, [Model.forward(model, x) for x in inputs])


def fail_and_go_on():
    manager, state = graphs.GraphManager(), zeros(2)
    capture = graphs.capture(manager=manager)
    earlier = capture(Model())
    assert_like_eager(earlier, randn(4, 8))
    with pytest.raises(RuntimeError, match="ran once, with its in-place updates, but could not be captured"):
        capture(lambda x: x * state.add_(1).sum().item())(zeros(2))
    assert_close(state, zeros(2) + 1)
    assert counts(manager) == (1, 1)
    for model in (earlier, capture(Model())):
        assert_like_eager(model, randn(4, 8))
    if GPU:
        torch.cuda.empty_cache()
        assert torch.ones(4).pin_memory().cuda().sum() == 4


def test_a_failed_capture_leaves_the_process_usable():
    if not GPU:
        return fail_and_go_on()
    # In a process of its own, so that a failure here does not take every later test with it.
    paths = [str(Path(__file__).parents[1] / folder) for folder in ("graphs", "support")]
    script = f"import sys; sys.path += {paths}; import torch; from {__name__} import *; "
    subprocess.run([sys.executable, "-c", script + "torch.no_grad()(fail_and_go_on)()"], check=True)


def test_an_error_of_the_function_passes_through(full, manager):
    with pytest.raises(ZeroDivisionError):
        full(lambda x: x * (1 / 0))(zeros(2))
    assert_like_eager(full(Model()), randn(4, 8))


def test_state_that_is_reassigned_is_refused(full, manager):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", zeros(2))

        def forward(self, x):
            self.total = self.total + x

    model = full(Total())
    with pytest.raises(RuntimeError, match=r"assigns a new tensor to self\.total"):
        model(zeros(2) + 1)
    assert_close(model.total, zeros(2) + 1)
    assert counts(manager) == (0, 0)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda xs: xs.append(xs[0] + 1), "changes a container"),
        (lambda xs: xs[0].unsqueeze_(0), "changes the shape"),
        (torch.enable_grad()(lambda xs: xs[0].clone().requires_grad_() * 2), "turns gradients on"),
        (lambda xs: xs[0].to("meta"), "returns a tensor on meta"),
    ],
)
def test_effects_that_a_replay_would_lose_are_refused(full, function, message):
    with pytest.raises(RuntimeError, match=message):
        full(function)([zeros(2)])


@pytest.mark.parametrize(
    "options, error, name",
    [
        ({"mode": "whole"}, ValueError, "mode"),
        ({"mode": shift}, TypeError, "mode"),
        ({"mode": "piecewise"}, ValueError, "splitting_ops"),
        ({"splitting_ops": ["a::b"]}, ValueError, "splitting_ops"),
        ({"mode": "piecewise", "splitting_ops": "a::b"}, TypeError, "splitting_ops"),
        ({"mode": "piecewise", "splitting_ops": ["shift"]}, ValueError, "splitting_ops"),
        ({"mode": "piecewise", "splitting_ops": ["graph_tests::missing"]}, ValueError, "splitting_ops"),
        ({"dynamic_arg_dims": ["x"]}, TypeError, "dynamic_arg_dims"),
        ({"dynamic_arg_dims": {"x": "0"}}, TypeError, "dynamic_arg_dims"),
        ({"dynamic_arg_dims": {"y": 0}}, ValueError, "dynamic_arg_dims"),
        ({"dynamic_arg_dims": {"x": 2}}, ValueError, "dynamic_arg_dims"),
        ({"manager": 3}, TypeError, "manager"),
    ],
)
def test_bad_options(options, error, name):
    with pytest.raises(error, match=name):
        graphs.capture(**options)(Model())(randn(4, 8))


def test_other_bad_arguments(full):
    with pytest.raises(ValueError, match="max_graphs"):
        graphs.GraphManager(0)
    with pytest.raises(TypeError, match="max_graphs"):
        graphs.GraphManager(None)
    with pytest.raises(TypeError, match="decorates a module class"):
        full(dict)
    with pytest.raises(TypeError, match="argument 'cache' of <lambda> holds a SimpleNamespace"):
        full(lambda x, cache: x)(zeros(2), SimpleNamespace())


def test_switching_modes_keeps_the_graphs(full):
    calls, model = [], Model()
    function = full(lambda x: calls.append(None) or model(x))
    for mode in (torch.no_grad, torch.inference_mode) * 3:
        model.gain = float("1.5")  # equal, and another object
        with mode():
            x = randn(4, 8)
            assert_close(function(x), model(x))
    assert len(calls) == 4
