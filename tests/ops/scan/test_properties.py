"""Random calls of `forward` and `step` against float64. `properties.py` explains the measure."""

import math
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from hypothesis import strategies as st

from harness import (
    DEVICE,
    FIELDS,
    GPU,
    STATEFUL,
    Case,
    assert_same_bits,
    draw,
    evaluate,
    keywords,
    mamba3,
    named,
    poisoned,
    token_axis,
    tokens,
    truth,
)
from properties import (
    SCAN_DTYPES,
    Layout,
    Layouts,
    assert_accurate,
    for_all,
    layouts,
    lengths,
    packings,
    scan_widths,
    shards,
    some,
    with_tail,
    without_tail,
)

PARAMETERS = ("q_bias", "k_bias", "mimo_v", "mimo_o", "mimo_z", "D", "norm_weight")


@dataclass(frozen=True)
class Example:
    case: Case
    dtype: torch.dtype = torch.bfloat16
    reads: tuple = ("y",)  # the results in the loss
    wrt: tuple | None = None  # the inputs that need gradients, by default all
    layouts: Layouts = Layouts()
    tail: int = 0  # tokens of padding past the last offset
    absent: tuple = ()  # of the three MIMO weights
    broadcast: tuple = ()  # of the angles, over the heads, and of y's gradient, as from a sum
    parameter_dtype: torch.dtype = torch.float32
    offset_dtype: torch.dtype = torch.int32
    chunk_size: int | None = None
    batch_invariant: bool = False


def cases(**chosen):
    @st.composite
    def build(pick):
        G, N = pick(st.integers(1, 3 if GPU else 2)), pick(scan_widths(16))
        strategies = {
            "B": st.integers(1, 3 if GPU else 2),
            "H": st.sampled_from([1, 2, 3, 4, 5, 24] if GPU else [1, 2]).map(lambda heads: G * heads),
            "P": scan_widths(4),
            "R": st.integers(1, 4) | st.integers(1, 8),
            "Na": st.sampled_from([N // 4, N // 2]) | st.integers(0, N // 2),
            "rotary": st.sampled_from(["half", "interleaved"]),
            "decay": st.sampled_from([1.0, 0.05, 8.0]),
        } | dict.fromkeys(("mimo", "gate", "skip", "norm", "initial", "final"), st.booleans())
        return Case(G=G, N=N, **{name: pick(strategy) for name, strategy in (strategies | chosen).items()})

    return build()


@st.composite
def examples(pick, backend, cases):
    case = pick(cases)
    names = draw(replace(case, B=0, lengths=None), torch.float32)
    absent = pick(st.lists(st.sampled_from(["mimo_v", "mimo_o", "mimo_z"]), max_size=2, unique=True))
    inputs = [name for name in names.inputs if name not in absent]
    return Example(
        case,
        pick(SCAN_DTYPES),
        reads=pick(some(names.cotangents)),
        wrt=pick(some(inputs)),
        layouts=pick(layouts([*inputs, *names.cotangents, "cu_seqlens"])),
        tail=pick(st.just(0) | lengths(70)) if case.lengths else 0,
        absent=tuple(absent),
        broadcast=tuple(pick(st.lists(st.sampled_from(["angles", "y"]), max_size=2, unique=True))),
        parameter_dtype=pick(st.sampled_from([torch.float32, torch.bfloat16, torch.float64])),
        offset_dtype=pick(st.sampled_from([torch.int32, torch.int64])),
        chunk_size=pick(st.none() | st.sampled_from([7, 16, 64])),
        batch_invariant=pick(st.booleans()),
    )


def problem_of(example, seed):
    """The values of the call, before the padding and the layouts."""
    case = replace(example.case, seed=seed)
    problem = draw(case, example.dtype, DEVICE)
    inputs = {name: x for name, x in problem.inputs.items() if name not in example.absent}
    inputs |= {name: x.to(example.parameter_dtype) for name, x in inputs.items() if name in PARAMETERS}
    problem = replace(problem, inputs=inputs, cotangents={name: problem.cotangents[name] for name in example.reads})
    # The documented eps for shapes whose outputs may be near zero before the norm.
    return problem.with_options(norm_eps=case.N * case.R / 16).map(partial(broadcast, example))


def broadcast(example, name, x):
    if name not in example.broadcast:
        return x
    return (x[:, :, :1] if name == "angles" else x[:1, :1, :1, :1]).expand(x.shape)


def as_given(example, problem):
    def arrange(name, x):
        x = with_tail(x, token_axis(name), example.tail, 1 if name == "y" else math.nan)
        return broadcast(example, name, example.layouts.apply(name, x))

    problem = problem.map(arrange).with_options(chunk_size=example.chunk_size, batch_invariant=example.batch_invariant)
    if example.case.lengths:
        offsets = problem.options["cu_seqlens"].to(example.offset_dtype)
        problem = problem.with_options(cu_seqlens=example.layouts.apply("cu_seqlens", offsets))
    return problem


def check(backend, example, truth=truth, forward=mamba3.forward):
    def trial(seed):
        problem = problem_of(example, seed)
        given = as_given(example, problem)
        with poisoned():
            got = evaluate(partial(forward, backend=backend), given, example.wrt)
        return without_tail(got, token_axis, example.tail), truth(problem)

    def ordinary(seed):
        case = replace(example.case, initial=True, final=True)
        return truth(problem_of(replace(example, case=case, reads=("y", *(f"state.{x}" for x in FIELDS))), seed))

    assert_accurate(trial, example.dtype, ordinary)


@pytest.mark.slow
@shards
def test_dense(backend, shard):
    strategy = examples(backend, cases(S=lengths(300 if GPU else 70, least=1)))
    for_all(strategy, check, backend, shard, gpu=640, emulator=8, portable=30)


@pytest.mark.slow
@shards
def test_packed(backend, shard):
    strategy = examples(backend, cases(lengths=packings(130 if GPU else 40)))
    for_all(strategy, check, backend, shard, gpu=480, emulator=6, portable=30)


def token_by_token(problem):
    return evaluate(mamba3.reference.forward, problem.map(lambda _, x: x.double()))


@pytest.mark.slow
@shards
def test_long_against_the_recurrence(backend, shard):
    """Past a checkpoint at every rank, with so few heads that sequences are cut, and a state that outlives a cut."""
    long = st.integers(270, 400)
    packed = st.tuples(lengths(40), long, lengths(40))
    sizes = {"B": st.just(1), "S": long, "lengths": st.none() | packed, "decay": st.just(0.05)}
    strategy = examples(backend, cases(**sizes).map(lambda case: replace(case, H=case.G)))
    for_all(strategy, partial(check, truth=token_by_token), backend, shard, gpu=24, emulator=2, portable=2)


def check_steps(backend, drawn):
    """A prefill into some slots of a pool, then steps on it, against one call on all the tokens."""
    example, steps, slots, pooled = drawn
    case, slots = example.case, torch.tensor(slots, dtype=example.offset_dtype, device=DEVICE)
    used, spare = slots[: case.B], slots[case.B :]

    def trial(seed):
        problem = problem_of(example, seed)
        given = keywords(as_given(example, problem))
        state = given.pop("initial_state", None)
        prefill = {name: given.pop(name) for name in ("return_state", "chunk_size", "batch_invariant")}
        y, state = mamba3.forward(**tokens(given, slice(-steps)), initial_state=state, **prefill, backend=backend)
        pool = mamba3.State(*(x.new_ones(len(slots), *x.shape[1:]).index_copy(0, used.long(), x) for x in state))
        state, indices = (pool, used) if pooled else (state, None)
        with poisoned():
            step = partial(mamba3.step, state=state, state_indices=indices, backend=backend)
            y = torch.stack([step(**tokens(given, t)) for t in range(-steps, 0)], dim=1)
        if pooled:
            others = {name: x[spare] for name, x in pool._asdict().items()}
            assert_same_bits(others, {name: torch.ones_like(x) for name, x in others.items()})
            state = mamba3.State(*(x[used] for x in pool))
        want = truth(problem, gradients=False)
        return named((y, state)), want | {"y": want["y"][:, -steps:]}

    assert_accurate(trial, example.dtype)


@shards
def test_steps_after_a_prefill(backend, shard):
    strategy = examples(backend, cases(S=lengths(70, least=4), P=scan_widths(16), final=st.just(True)))
    strategy = st.tuples(strategy, st.integers(1, 4), st.permutations(range(5)), st.booleans())
    for_all(strategy, check_steps, backend, shard, gpu=480, emulator=6, portable=30)


SMALLEST = Example(replace(STATEFUL, B=1, S=2, H=1, P=4, N=16, R=1, Na=1))


def scaled_gradient(x, factor):
    return x * factor - x.detach() * (factor - 1)


def slightly_large(**given):
    y, state = mamba3.forward(**given)
    return y * 1.02, state


def wrong_in_one_number(**given):
    return mamba3.forward(**given | {"D": scaled_gradient(given["D"], 1.04)})


def blind_to_an_offset(**given):
    return mamba3.forward(**given | {"v": given["v"].as_strided(given["v"].shape, given["v"].stride(), 0)})


def leaking_into_the_padding(**given):
    y, state = mamba3.forward(**given)
    return y + 1e-30, state


@pytest.mark.parametrize(
    "forward, changes, message",
    [
        (slightly_large, {"wrt": ("D",)}, r"\ny +\S+ of 8.0e-03"),
        (wrong_in_one_number, {}, r"draws:\ngrad.D +\S+ of 2.0e-02$"),
        (blind_to_an_offset, {"layouts": Layouts(Layout(offset=1)), "wrt": ("q",)}, "y is not finite"),
        (leaking_into_the_padding, {"case": replace(SMALLEST.case, lengths=(2,)), "tail": 1}, "y is not zero"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_a_planted_fault_is_found(forward, changes, message):
    example = replace(SMALLEST, **changes)
    check("portable", example)
    with pytest.raises(AssertionError, match=message):
        check("portable", example, forward=forward)


def test_one_bad_draw_is_not_forgotten():
    want = {"y": torch.ones(4, dtype=torch.float64)}
    with pytest.raises(AssertionError, match="1.25e-02 of 8.0e-03"):
        assert_accurate(lambda seed: ({"y": want["y"] + 0.1 * (seed == 0)}, want), torch.bfloat16)
