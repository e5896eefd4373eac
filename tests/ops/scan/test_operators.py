"""The operators as tracers and compilers see them."""

import importlib.util
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from harness import (
    BFLOAT16,
    DEVICE,
    FLOAT32,
    PACKED,
    STATEFUL,
    Case,
    assert_close,
    assert_same_bits,
    draw,
    evaluate,
    keywords,
    mamba3,
    outputs,
    run,
)
from recording import Recorder, opcheck

SMALL = Case(B=1, S=32, H=4, G=1, P=32, N=64, R=4, Na=32)
one_dtype_a_backend = pytest.mark.parametrize("target", [BFLOAT16, FLOAT32], ids=str)


def record(target, problem):
    with Recorder() as recorder:
        results = evaluate(target.forward, problem)
    return results, recorder.calls


@pytest.mark.kernels_ci
def test_fake_ops_lists_every_operator_and_each_has_a_fake():
    namespace = mamba3.FAKE_OPS[0].partition("::")[0]
    registered = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith(f"{namespace}::")]
    assert sorted(mamba3.FAKE_OPS) == sorted(registered)
    for name in mamba3.FAKE_OPS:
        assert torch._C._dispatch_has_kernel_for_dispatch_key(name, "Meta"), name


@pytest.mark.kernels_ci
def test_traces_under_fake_tensor_mode(target):
    problem = draw(SMALL, target.dtype).with_options(chunk_size=16)
    with FakeTensorMode() as mode:
        y = target.forward(**keywords(problem.map(lambda _, x: mode.from_tensor(x))))
    assert (y.shape, y.dtype, y.device.type) == ((1, 32, 4, 32), target.dtype, DEVICE)


@pytest.mark.parametrize("case", [STATEFUL, PACKED, replace(STATEFUL, S=0)], ids=["dense", "packed", "empty"])
def test_fakes_describe_the_real_results(case, target):
    def describe(results):
        return {name: (x.shape, x.dtype, x.device, x.is_contiguous()) for name, x in results.items()}

    problem = draw(case, target.dtype)
    with FakeTensorMode() as mode:
        fake = problem.map(lambda _, x: mode.from_tensor(x))
        if case.lengths:
            fake = fake.with_options(cu_seqlens=mode.from_tensor(problem.options["cu_seqlens"]))
        got = evaluate(target.forward, fake)
    assert describe(got) == describe(run(target, problem))


def test_meta_tensors():
    problem = draw(STATEFUL, torch.bfloat16).map(lambda _, x: x.to("meta"))
    got = evaluate(mamba3.forward, problem)
    assert got["y"].is_meta and got["y"].shape == got["grad.v"].shape == problem.inputs["v"].shape


def test_a_mode_sees_one_operator_each_way_and_the_same_bits(target):
    problem = draw(PACKED, target.dtype)
    results, calls = record(target, problem)
    assert [op.name() for op, _ in calls] == list(mamba3.FAKE_OPS[:2])
    assert_same_bits(results, evaluate(target.forward, problem))


def test_unused_gradients_of_the_state_are_not_materialised(target):
    problem = draw(STATEFUL, target.dtype)
    problem = replace(problem, cotangents={name: problem.cotangents[name] for name in ("y", "state.k")})
    _, (_, (_, args)) = record(target, problem)
    assert [x is not None for x in args[-4:]] == [False, False, True, False]


def test_backward_of_a_forward_that_saved_nothing(target):
    problem = draw(Case(), target.dtype)
    want, ((op, args), _) = record(target, problem)
    q = problem.inputs["q"].requires_grad_()
    (dq,) = torch.autograd.grad(op(q, *args[1:-1], False)[0], q, problem.cotangents["y"])
    assert torch.equal(dq, want["grad.q"])


@one_dtype_a_backend
@pytest.mark.parametrize("case", [SMALL, replace(PACKED, P=32, norm=True)], ids=["dense", "packed"])
def test_opcheck(case, target):
    _, calls = record(target, draw(case, target.dtype))
    for (op, args), differentiable in zip(calls, (True, False), strict=True):
        opcheck(op, args, differentiable)


@pytest.mark.slow
@one_dtype_a_backend
def test_inductor_matches_eager(target, fresh_compiler):
    problem = draw(SMALL, target.dtype).with_options(chunk_size=16, backend=target.backend)
    got, want = evaluate(torch.compile(mamba3.forward, fullgraph=True), problem), run(target, problem)
    for name, x in want.items():
        assert (got[name] - x).abs().max() <= 1e-5 * x.abs().max(), name


@one_dtype_a_backend
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_one_graph_serves_every_length(packed, target, fresh_compiler):
    compiled = torch.compile(mamba3.forward, fullgraph=True, dynamic=True, backend="aot_eager")
    # Dynamo ties together the sizes that are equal in the first call, so its S, n and n + 1 are like no other.
    for i, lengths in enumerate([(20, 1, 6, 0, 7, 3), (50, 0, 14), (3, 100, 9, 8, 11), (1500, 548)]):
        size = {"lengths": lengths} if packed else {"S": sum(lengths)}
        problem = draw(replace(STATEFUL, P=32, **size), target.dtype).with_options(backend=target.backend)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            got = evaluate(compiled, problem)
        assert_same_bits(got, run(target, problem))


@one_dtype_a_backend
def test_compiles_without_gradients(target, fresh_compiler):
    problem = draw(STATEFUL, target.dtype).with_options(backend=target.backend)
    with torch.inference_mode():
        got = outputs(torch.compile(mamba3.forward, fullgraph=True, backend="aot_eager"), problem)
    assert_same_bits(got, outputs(mamba3.forward, problem))


def test_offsets_are_checked_in_a_compiled_call(fresh_compiler):
    problem = draw(PACKED, torch.float32).map(lambda _, x: x.cpu())
    compiled = torch.compile(mamba3.forward, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="cu_seqlens must not decrease"):
        outputs(compiled, problem.with_options(cu_seqlens=torch.tensor([0, 75, 5, 75, 108])))


def test_two_versions_in_one_process(tmp_path):
    # Another build is the same sources under another operator namespace.
    shutil.copytree(Path(mamba3.__file__).parent, tmp_path / "other", ignore=shutil.ignore_patterns("*.so"))
    (tmp_path / "other" / "_ops.py").write_text(
        "import torch\n"
        "ops = torch.ops._mamba3_other\n"
        "def add_op_namespace_prefix(name): return f'_mamba3_other::{name}'\n"
    )
    spec = importlib.util.spec_from_file_location("mamba3_other", tmp_path / "other" / "__init__.py")
    other = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(other)
    assert not set(other.FAKE_OPS) & set(mamba3.FAKE_OPS)

    problem = draw(STATEFUL, torch.float32)
    with Recorder() as recorder:  # a mode sends both through their operators
        got, want = evaluate(other.forward, problem), evaluate(mamba3.forward, problem)
    assert len(recorder.calls) == 2
    assert_close(got, want, torch.float32)
