"""`step` on both backends. Without a GPU, "cuda" is the kernel on the emulator."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from harness import (
    DEVICE,
    FIELDS,
    GPU,
    STATEFUL,
    assert_close,
    assert_same_bits,
    draw,
    keywords,
    mamba3,
    named,
    needs_gpu,
    padded_axes,
    start,
    token_axis,
    tokens,
    truth,
)

CASE = replace(STATEFUL, B=3, S=3, G=2, P=32, N=32, Na=8)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture
def step(backend):
    return partial(mamba3.step, backend=backend)


def token(problem, t):
    """One token's keywords, without the state."""
    given = keywords(problem)
    del given["return_state"]
    given.pop("initial_state", None)
    return tokens(given, t)


def results(ys, state):
    return named((torch.stack(ys, dim=1), state))


def decode(step, problem, state, **options):
    return results(
        [step(**token(problem, t), state=state, **options) for t in range(problem.inputs["v"].shape[1])], state
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "case",
    [
        replace(CASE, P=64, N=128, Na=32, norm=True),
        replace(CASE, R=1, P=64, N=128, Na=64, rotary="interleaved", mimo=False),
        replace(CASE, R=8, P=16, N=256, norm=True),
        replace(CASE, R=5, P=256, N=16, Na=4, rotary="interleaved"),
        replace(CASE, R=2, P=16, N=16, Na=1, gate=False, skip=False),
        replace(CASE, R=3, P=48, N=96, Na=0, G=4, norm=True, rotary="interleaved"),
        replace(CASE, B=1, H=2, P=144, N=272, Na=133, norm=True),
        replace(CASE, B=1, S=1, H=1, G=1, P=512, N=512, Na=256),
    ],
    ids=str,
)
def test_matches_the_recurrence(case, dtype, step):
    problem = draw(case, dtype)
    got = decode(step, problem, start(problem))
    assert got["y"].dtype == dtype
    assert_close(got, truth(problem, gradients=False), dtype)


@pytest.mark.parametrize(
    "name, value", [("adt", 0), ("adt", -1e4), ("dt", 0), ("trap", 30), ("trap", -200), ("z", -200)]
)
def test_extreme_values(name, value, step):
    problem = draw(CASE, torch.float32)
    problem.inputs[name][1] = value
    assert_close(decode(step, problem, start(problem)), truth(problem, gradients=False), torch.float32)


def test_bfloat16_ssm(step):
    problem = draw(CASE, torch.bfloat16)
    state = start(problem)._replace(ssm=problem.inputs["initial.ssm"].bfloat16())
    want = truth(problem.with_inputs({"initial.ssm": state.ssm}), gradients=False)
    assert_close(decode(step, problem, state), want, torch.bfloat16)


def test_continues_a_prefill(step):
    problem = draw(replace(CASE, S=40, initial=False), torch.bfloat16)
    head = problem.map(lambda name, x: x if token_axis(name) is None else x.narrow(token_axis(name), 0, 35))
    y, state = mamba3.forward(**keywords(head), backend=step.keywords["backend"])
    ys = [*y.unbind(1), *(step(**token(problem, t), state=state) for t in range(35, 40))]
    assert_close(results(ys, state), truth(problem, gradients=False), torch.bfloat16)


def test_starts_from_a_pool_of_zeros(step):
    problem = draw(replace(CASE, initial=False), torch.float32)
    state = mamba3.State.zeros(3, H=4, P=32, N=32, R=4, Na=8, dtype=torch.float32, device=DEVICE)
    assert_close(decode(step, problem, state), truth(problem, gradients=False), torch.float32)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("indices", [(4, 0, 2), (-1, 3, -7), (1, -1, 0), (-1, -1, -1)], ids=str)
def test_slots_and_padding(indices, dtype, step):
    problem = draw(CASE, torch.bfloat16)
    before = start(draw(replace(CASE, B=5, seed=1), torch.bfloat16))
    pool = mamba3.State(*(x.clone() for x in before))
    chosen = torch.tensor(indices, dtype=dtype, device=DEVICE)
    live = chosen >= 0
    problem.inputs["v"][~live] = torch.nan
    got = decode(step, problem, pool, state_indices=chosen)

    alone = decode(step, problem, mamba3.State(*(x[chosen.clamp(min=0)] for x in before)))
    want = {"y": torch.where(live[:, None, None, None], alone["y"], 0)}
    for name, x in zip(FIELDS, before, strict=True):
        want[f"state.{name}"] = x.index_copy(0, chosen[live].long(), alone[f"state.{name}"][live])
    assert_same_bits(got, want)


def test_a_slot_past_the_pool(step):
    problem = draw(CASE, torch.float32)
    state, indices = start(problem), torch.tensor([3, 2**40, -1], device=DEVICE)
    if GPU:  # never read back, so treated as padding
        assert not step(**token(problem, 0), state=state, state_indices=indices).any()
    else:
        with pytest.raises(ValueError, match="state_indices must be below the pool's 3 slots"):
            step(**token(problem, 0), state=state, state_indices=indices)
    assert_same_bits(state._asdict(), start(problem)._asdict())


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("case", [replace(CASE, norm=True), replace(CASE, H=3, G=1, P=48, N=48, R=3, Na=7)], ids=str)
def test_a_sequence_alone_has_the_same_bits(case, dtype, step):
    # On the CUDA backend the batch is large enough to get another number of warps a head.
    problem = draw(replace(case, B=700 if GPU else 3), dtype)
    last = problem.map(lambda name, x: x[-1:] if token_axis(name) or name.startswith("initial") else x)
    together = decode(step, problem, start(problem))
    assert_same_bits(decode(step, last, start(last)), {name: x[-1:] for name, x in together.items()})


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_inputs_in_other_dtypes_and_at_odd_offsets(dtype, step):
    def moved(name, x):
        x = x if name == "v" else x.to(dtype)
        return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)

    problem = draw(replace(CASE, norm=True), torch.bfloat16)
    state = mamba3.State(*(x.float() for x in start(problem)))
    problem = problem.with_inputs({name: moved(name, x) for name, x in problem.inputs.items() if "." not in name})
    assert_close(decode(step, problem, state), truth(problem, gradients=False), torch.bfloat16)


def test_a_null_index_is_padding(step):
    problem, indices = draw(CASE, torch.bfloat16), torch.tensor([0, 2, 0], device=DEVICE)
    got = decode(step, problem, start(problem), state_indices=indices, null_index=0)
    assert_same_bits(got, decode(step, problem, start(problem), state_indices=torch.where(indices > 0, indices, -1)))


def test_strided_inputs_and_pool(step):
    problem = draw(CASE, torch.bfloat16)
    state = mamba3.State(*map(padded_axes, start(problem)))
    strided = problem.map(lambda _, x: padded_axes(x))
    assert_close(decode(step, strided, state), truth(problem, gradients=False), torch.bfloat16)


def test_is_not_differentiable_and_invalidates_a_saved_state(step):
    problem = draw(CASE, torch.float32)
    state, weight = start(problem), torch.ones((), device=DEVICE, requires_grad=True)
    loss = (state.ssm * weight).sum()
    problem.inputs["v"].requires_grad_()
    assert not step(**token(problem, 0), state=state).requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.slow
def test_compiles_with_its_update(step):
    problem = draw(CASE, torch.float32)
    compiled = partial(torch.compile(mamba3.step, fullgraph=True), **step.keywords)
    indices = torch.tensor([2, -1, 0], device=DEVICE)
    got, want = (decode(f, problem, start(problem), state_indices=indices) for f in (compiled, step))
    assert_same_bits(got, want)


@needs_gpu
def test_replays_in_a_graph_with_other_slots(step):
    problem = draw(CASE, torch.bfloat16)
    state, want, indices = start(problem), start(problem), torch.full((3,), -1, device=DEVICE)
    call = partial(step, **token(problem, 0), state_indices=indices)
    call(state=state)  # all padding: a warm-up that changes nothing
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = call(state=state)
    for slots in ([2, -1, 0], [-1, 0, 1]):
        indices.copy_(torch.tensor(slots))
        graph.replay()
        assert_same_bits(results([y], state), results([call(state=want)], want))


@pytest.mark.parametrize(
    "change, error, message",
    [
        (lambda a: {"q": a["q"][:, None]}, ValueError, r"q must have the axes \(B, R, G, N\)"),
        (lambda a: {"dt": a["dt"].T}, ValueError, r"dt must have shape \(B, H\) = \(3, 4\)"),
        (lambda a: {"z": None}, ValueError, "mimo_z needs z"),
        (lambda a: {"state": None}, TypeError, "state must be a State"),
        (lambda a: {"state": [x[:2] for x in a["state"]]}, ValueError, r"state.angle must have shape \(n, H, Na\)"),
        (lambda a: {"state": [x[:1].expand_as(x) for x in a["state"]]}, ValueError, "must not be expanded"),
        (lambda a: {"state": a["state"]._replace(ssm=a["state"].ssm.half())}, TypeError, "state.ssm must be"),
        (lambda a: {"state": a["state"]._replace(angle=a["state"].angle.half())}, TypeError, "state.angle must be"),
        (lambda a: {"state_indices": a["dt"][:, 0]}, TypeError, "state_indices must be int32 or int64"),
        (lambda a: {"state_indices": a["dt"].long()}, ValueError, r"state_indices must have shape \(B,\)"),
    ],
)
def test_bad_input_changes_nothing(change, error, message):
    problem = draw(CASE, torch.float32)
    given = token(problem, 0) | {"state": start(problem)}
    with pytest.raises(error, match=message):
        mamba3.step(**given | change(given))
    assert_same_bits(given["state"]._asdict(), start(problem)._asdict())


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_refusals_give_their_reason(step):
    problem = draw(replace(CASE, P=24), torch.float32)
    with pytest.raises(RuntimeError, match="multiples of 16"):
        step(**token(problem, 0), state=start(problem))
    problem = draw(CASE, torch.float32)
    state = start(problem)
    with pytest.raises(RuntimeError, match=r"rows of state\.ssm"):
        step(**token(problem, 0), state=state._replace(ssm=state.ssm.mT))
    with pytest.raises(RuntimeError, match=r"rows of state\.k"):
        step(**token(problem, 0), state=state._replace(k=state.k.mT.contiguous().mT))
