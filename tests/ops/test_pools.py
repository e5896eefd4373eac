"""`forward` from a pool of states and into one."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from harness import (
    DEVICE,
    GPU,
    STATEFUL,
    assert_close,
    assert_same_bits,
    draw,
    evaluate,
    keywords,
    mamba3,
    named,
    needs_gpu,
    start,
    tokens,
    truth,
)

DENSE = replace(STATEFUL, B=3, S=19, H=2, P=32, N=32, Na=8)
PACKED = replace(DENSE, lengths=(20, 0, 5))
both_layouts = pytest.mark.parametrize("case", [DENSE, PACKED], ids=["dense", "packed"])


@pytest.fixture
def forward(backend):
    return partial(mamba3.forward, backend=backend)


def stateless(problem):
    return keywords(problem) | {"initial_state": None, "return_state": False}


def pool_of(slots, dtype=torch.bfloat16):
    return start(draw(replace(DENSE, B=slots, S=1, seed=1), dtype))


def expected(forward, problem, pool, indices, continues=True):
    """y and the pool after a prefill, from a call without a pool."""
    live = indices >= 0
    initial = mamba3.State(*(x[indices.clamp(min=0)] for x in pool)) if continues else None
    y, state = forward(**keywords(problem) | {"initial_state": initial})
    cu_seqlens = problem.options.get("cu_seqlens")
    y[~live if cu_seqlens is None else (~live).repeat_interleave(cu_seqlens.diff())[None]] = 0
    after = (x.index_copy(0, indices[live].long(), new[live].to(x.dtype)) for x, new in zip(pool, state, strict=True))
    return named((y, mamba3.State(*after)))


@both_layouts
@pytest.mark.parametrize("indices", [(4, 0, 2), None], ids=str)
def test_a_null_index_and_sequences_without_a_state(indices, case, forward):
    problem, pool = draw(case, torch.bfloat16), pool_of(5 if indices else 3)
    slots, has_state = (
        torch.tensor(indices or (0, 1, 2), device=DEVICE),
        torch.tensor([True, True, False], device=DEVICE),
    )
    for field in pool:
        field[2] = 0
    want = expected(forward, problem, pool, torch.where(slots == 0, -1, slots))
    for field in pool:
        field[2] = torch.nan
    pools = {"initial_state": pool, "out_state": pool, "state_indices": slots if indices else None}
    y = forward(**stateless(problem) | pools, has_initial_state=has_state, null_index=0)
    assert_same_bits(named((y, pool)), want)
    with pytest.raises(ValueError, match="has_initial_state needs initial_state"):
        forward(**stateless(problem), has_initial_state=has_state)


@both_layouts
@pytest.mark.parametrize("continues", [False, True], ids=["fresh", "in place"])
@pytest.mark.parametrize("indices", [(4, 0, 2), (-1, 3, -7), (1, -1, 0), (-1, -1, -1)], ids=str)
def test_slots_and_padding(indices, continues, case, forward):
    problem, pool = draw(case, torch.bfloat16), pool_of(5)
    indices = torch.tensor(indices, dtype=torch.int32 if continues else torch.int64, device=DEVICE)
    want = expected(forward, problem, pool, indices, continues)
    given = stateless(problem) | {"initial_state": pool if continues else None}
    assert_same_bits(named((forward(**given, out_state=pool, state_indices=indices), pool)), want)


def test_the_reference_takes_pools_too():
    problem, pool = draw(PACKED, torch.float32), pool_of(5, torch.float32)
    indices = torch.tensor([3, 1, -1], device=DEVICE)
    want = expected(mamba3.forward, problem, pool, indices)
    y = mamba3.reference.forward(**stateless(problem) | {"initial_state": pool}, out_state=pool, state_indices=indices)
    assert_close(named((y, pool)), want, torch.float32)


def test_nan_in_padding_goes_nowhere(forward):
    problem, pool, indices = draw(PACKED, torch.bfloat16), pool_of(3), torch.tensor([-1, 0, 2], device=DEVICE)
    want = expected(forward, problem, pool, indices)
    problem.inputs["v"][:, :20] = torch.nan
    y = forward(**stateless(problem) | {"initial_state": pool}, out_state=pool, state_indices=indices)
    assert_same_bits(named((y, pool)), want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_strided_pool_of_another_dtype(dtype, forward):
    problem, indices = draw(DENSE, torch.bfloat16), torch.tensor([1, -1, 3], device=DEVICE)
    angle, *others = pool_of(4)
    pool = mamba3.State(angle, *(x.to(dtype).mT.contiguous().mT for x in others))
    want = expected(forward, problem, pool, indices)
    y = forward(**stateless(problem) | {"initial_state": pool}, out_state=pool, state_indices=indices)
    assert_same_bits(named((y, pool)), want)


def test_pieces_in_place_give_the_uncut_result(forward):
    problem = draw(replace(DENSE, B=1, S=400 if GPU else 40), torch.bfloat16)
    state = start(problem)
    given = stateless(problem) | {"initial_state": state, "out_state": state}
    ys = [forward(**tokens(given, piece)) for piece in (slice(0, 1), slice(1, 1), slice(1, 18), slice(18, None))]
    assert_close(named((torch.cat(ys, dim=1), state)), truth(problem, gradients=False), torch.bfloat16)


def test_a_draft_leaves_its_start_and_two_accepted_tokens_go_on_from_it(forward):
    problem, pool = draw(replace(DENSE, S=4), torch.bfloat16), pool_of(5)
    indices = torch.tensor([4, 0, 2], device=DEVICE)
    given = stateless(problem) | {"initial_state": pool, "state_indices": indices}
    draft, state = forward(**given | {"return_state": True})
    assert state.ssm.shape[0] == 3
    assert_same_bits(pool._asdict(), pool_of(5)._asdict())

    accepted = problem.with_inputs(tokens(problem.inputs, slice(0, 2)))
    want = expected(forward, accepted, pool, indices)
    assert_same_bits(named((forward(**tokens(given, slice(0, 2)), out_state=pool), pool)), want)
    assert_close({"y": draft[:, :2]}, {"y": want["y"]}, torch.bfloat16)


def test_from_one_pool_into_another(forward):
    problem, source, target = draw(DENSE, torch.bfloat16), pool_of(4), pool_of(6)
    indices = torch.tensor([3, 0, 1], device=DEVICE)
    want = expected(forward, problem, source, indices)
    forward(**stateless(problem) | {"initial_state": source}, out_state=target, state_indices=indices)
    assert torch.equal(target.ssm[indices], want["state.ssm"][indices])
    assert torch.equal(target.ssm[[2, 4, 5]], pool_of(6).ssm[[2, 4, 5]])
    assert torch.equal(source.ssm, pool_of(4).ssm)


@both_layouts
def test_gradients_reach_the_chosen_slots(case, forward):
    problem = draw(replace(case, final=False), torch.bfloat16)
    problem = problem.with_inputs({f"initial.{name}": x for name, x in pool_of(4)._asdict().items()})
    problem = problem.with_options(state_indices=torch.tensor([3, 0, -1], device=DEVICE))
    got = evaluate(forward, problem)
    assert_close(got, truth(problem), torch.bfloat16)
    assert got["grad.initial.ssm"][3].any() and not got["grad.initial.ssm"][1:3].any()
    assert not got["grad.v"].flatten(0, 1)[-5:].any()


@pytest.mark.slow
@both_layouts
def test_compiles_with_its_update(case, forward, fresh_compiler):
    problem, pool, indices = draw(case, torch.bfloat16), pool_of(5), torch.tensor([2, 4, -1], device=DEVICE)
    want = expected(forward, problem, pool, indices)
    compiled = torch.compile(mamba3.forward, fullgraph=True, backend="inductor" if GPU else "aot_eager")
    y = compiled(
        **stateless(problem) | forward.keywords | {"initial_state": pool}, out_state=pool, state_indices=indices
    )
    assert_same_bits(named((y, pool)), want)


@needs_gpu
@both_layouts
def test_replays_in_a_graph_with_other_slots(case, forward):
    problem, pool, indices = draw(case, torch.bfloat16), pool_of(5), torch.full((3,), -1, device=DEVICE)
    call = partial(forward, **stateless(problem) | {"initial_state": pool}, out_state=pool, state_indices=indices)
    call()  # all padding: a warm-up that changes nothing
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = call()
    for slots in ([2, -1, 0], [-1, 0, 4]):
        indices.copy_(torch.tensor(slots))
        want = expected(forward, problem, pool, indices)
        graph.replay()
        assert_same_bits(named((y, pool)), want)


def test_a_slot_past_the_pool(forward):
    problem, pool = draw(DENSE, torch.bfloat16), pool_of(3)
    indices = torch.tensor([3, 2**40, -1], device=DEVICE)
    call = partial(forward, **stateless(problem) | {"initial_state": pool}, out_state=pool, state_indices=indices)
    if GPU:  # never read back, so treated as padding
        assert not call().any()
    else:
        with pytest.raises(ValueError, match="state_indices must be below the pool's 3 slots"):
            call()
    assert_same_bits(pool._asdict(), pool_of(3)._asdict())


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_repeated_slot_on_the_cpu(compiled, fresh_compiler):
    given = stateless(draw(DENSE, torch.float32).map(lambda _, x: x.cpu()))
    pool, indices = mamba3.State(*(x.cpu() for x in pool_of(3))), torch.tensor([1, 0, 1])
    forward = torch.compile(mamba3.forward, fullgraph=True, backend="aot_eager") if compiled else mamba3.forward
    assert forward(**given | {"initial_state": pool}, state_indices=indices).isfinite().all()  # reading is harmless
    with pytest.raises(ValueError, match="each slot at most once"):
        forward(**given, out_state=pool, state_indices=indices)


def test_writing_invalidates_a_saved_state(forward):
    pool, weight = pool_of(3), torch.ones((), device=DEVICE, requires_grad=True)
    loss = (pool.ssm * weight).sum()
    forward(**stateless(draw(DENSE, torch.bfloat16)), out_state=pool)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "change, error, message",
    [
        (lambda a: {"q": a["q"].requires_grad_()}, ValueError, "out_state is for calls without gradients"),
        (lambda a: {"dt": a["dt"].mT}, ValueError, "dt must have shape"),
        (lambda a: {"out_state": a["out_state"].ssm}, TypeError, "out_state must be a State"),
        (lambda a: {"out_state": None}, ValueError, "state_indices needs initial_state or out_state"),
        (lambda a: {"state_indices": None}, ValueError, r"out_state.angle must have shape \(n, H, Na\) = \(3, 2, 8\)"),
        (lambda a: {"state_indices": a["state_indices"][:2]}, ValueError, r"state_indices must have shape \(n,\)"),
        (lambda a: {"state_indices": a["state_indices"].float()}, TypeError, "state_indices must be int32 or int64"),
        (lambda a: {"out_state": a["out_state"]._replace(v=a["out_state"].v[:4])}, ValueError, "out_state.v must"),
        (lambda a: {"out_state": [x[:1].expand_as(x) for x in a["out_state"]]}, ValueError, "must not be expanded"),
        (lambda a: {"out_state": [x.half() for x in a["out_state"]]}, TypeError, "out_state.angle must be float32"),
        (lambda a: {"initial_state": [x[..., 1:] for x in a["out_state"]]}, ValueError, "initial_state.angle must"),
    ],
)
def test_bad_input_changes_nothing(change, error, message):
    pool = pool_of(5)
    given = stateless(draw(DENSE, torch.bfloat16)) | {
        "out_state": pool,
        "state_indices": torch.arange(3, device=DEVICE),
    }
    with pytest.raises(error, match=message):
        mamba3.forward(**given | change(given))
    assert_same_bits(pool._asdict(), pool_of(5)._asdict())
