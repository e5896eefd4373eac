"""`forward` inside a training loop."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from harness import (
    FLOAT64,
    PACKED,
    STATEFUL,
    Case,
    assert_same_bits,
    draw,
    evaluate,
    keywords,
    mamba3,
    outputs,
    run,
)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(replace(STATEFUL, S=300, H=12, G=2, norm=True), marks=pytest.mark.kernels_ci),
        replace(STATEFUL, lengths=(900, 0, 31, 1200), H=2, P=32),
    ],
    ids=["dense", "packed"],
)
def test_same_call_same_bits(case, target):
    problem = draw(case, target.dtype)
    first = evaluate(target.forward, problem)
    for _ in range(2):
        assert_same_bits(evaluate(target.forward, problem), first)


def gradients_by_backward(problem, call):
    leaves = {name: x.clone().requires_grad_() for name, x in problem.inputs.items()}
    call(*leaves.values()).backward(problem.cotangents["y"])
    return {f"grad.{name}": x.grad for name, x in leaves.items()}


def positional(forward, problem):
    return lambda *tensors: forward(**keywords(problem.with_inputs(dict(zip(problem.inputs, tensors, strict=True)))))


def keep_everything():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": keep_everything}],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_activation_checkpointing(options, target):
    problem = draw(Case(initial=True), target.dtype)
    call = positional(target.forward, problem)
    got = gradients_by_backward(problem, partial(checkpoint, call, **options))
    assert_same_bits(got, gradients_by_backward(problem, call))


def test_saved_tensors_may_be_moved(target):
    problem = draw(PACKED, target.dtype)
    with torch.autograd.graph.save_on_cpu():
        got = evaluate(target.forward, problem)
    assert_same_bits(got, evaluate(target.forward, problem))


def test_backward_twice(target):
    problem = draw(replace(STATEFUL, S=300, H=2), target.dtype)
    leaves = {name: x.requires_grad_() for name, x in problem.inputs.items()}
    results = outputs(target.forward, problem)
    pairs = list(results.values()), list(leaves.values()), [problem.cotangents[name] for name in results]
    first, second = (dict(zip(leaves, torch.autograd.grad(*pairs, retain_graph=True), strict=True)) for _ in range(2))
    assert_same_bits(second, first)


@pytest.mark.parametrize("wrt", [("v",), ("q", "trap"), ("D",), ("angles", "k_bias"), ("initial.ssm",)], ids="+".join)
def test_only_some_inputs_need_gradients(wrt, target):
    problem = draw(STATEFUL, target.dtype)
    assert_same_bits(run(target, problem), evaluate(target.forward, problem, wrt))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode, target):
    want = run(target, draw(PACKED, target.dtype))
    with mode():
        problem = draw(PACKED, target.dtype)
        problem.inputs["D"].requires_grad_()
        got = outputs(target.forward, problem)
    assert not any(x.requires_grad for x in got.values())
    assert_same_bits(want, got)


def test_results_may_be_changed_in_place(target):
    problem = draw(PACKED, target.dtype)

    def doubled(**arguments):
        y, state = target.forward(**arguments)
        return y.mul_(2), mamba3.State(*(x.mul_(2) for x in state))

    twice = replace(problem, cotangents={name: 2 * x for name, x in problem.cotangents.items()})
    want = {name: x for name, x in run(target, twice).items() if name.startswith("grad.")}
    assert_same_bits(evaluate(doubled, problem), want)


def test_input_changed_before_backward_is_noticed(target):
    problem = draw(Case(), target.dtype)
    problem.inputs["q"].requires_grad_()
    y = target.forward(**keywords(problem))
    problem.inputs["dt"].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_double_backward_is_refused(target):
    problem = draw(Case(), target.dtype)
    want = run(target, problem)["grad.q"]
    q, k = (problem.inputs[name].requires_grad_() for name in "qk")
    (dq,) = torch.autograd.grad(target.forward(**keywords(problem)), q, problem.cotangents["y"], create_graph=True)
    assert torch.equal(dq, want)
    with pytest.raises(RuntimeError, match="no double backward"):
        (dq.sum() + k.sum()).backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_is_refused(target):
    problem = draw(Case(), target.dtype)
    v, tangent = problem.inputs["v"], problem.cotangents["y"]

    def call(v):
        return target.forward(**keywords(problem.with_inputs({"v": v})))

    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        call(forward_ad.make_dual(v, tangent))
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(call, (v,), (tangent,))


def test_gradients_match_finite_differences():
    case = Case(lengths=(6, 0, 3), H=2, P=3, N=4, R=2, Na=1, norm=True, initial=True, final=True)
    problem = draw(case, torch.float64)
    call = positional(FLOAT64.forward, problem)

    def flat(*tensors):
        y, state = call(*tensors)
        return y, *state

    assert torch.autograd.gradcheck(flat, [x.requires_grad_() for x in problem.inputs.values()], fast_mode=True)
