"""Random calls of Mamba-2's scan, the convolution and the gated norm against float64.

`properties.py` explains the measure.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from hypothesis import strategies as st

import mamba2_problems
from harness import DEVICE, GPU, backpropagate, floating, mamba3, poisoned, widened
from mamba2_problems import Case, recurrence, seq_idx_of, truth
from plain_mixer import DTYPES, plain_conv, plain_norm
from properties import (
    SCAN_DTYPES,
    Layouts,
    assert_accurate,
    divisions,
    for_all,
    layouts,
    lengths,
    packings,
    scan_widths,
    shards,
    some,
    widths,
    with_tail,
    without_tail,
)

ssd = mamba3.ssd
pytestmark = pytest.mark.filterwarnings("ignore:mamba3 takes a slower path")


def differentiate(function, arguments, names, cotangents, wrt):
    """The results, which are called `names`, and the gradients that `cotangents` give to the arguments in `wrt`."""
    leaves = {name: arguments[name].detach().requires_grad_() for name in wrt}
    results = function(**arguments | leaves)
    results = dict(zip(names, results if isinstance(results, tuple) else [results], strict=True))
    cotangents = {name: x for name, x in cotangents.items() if results[name].requires_grad}
    if not cotangents:
        return {name: x.detach() for name, x in results.items()} | {
            f"grad.{name}": torch.zeros_like(x) for name, x in leaves.items()
        }
    return backpropagate(results, leaves, cotangents, materialize_grads=True)


@dataclass(frozen=True)
class Scan:
    case: Case
    dtype: torch.dtype
    reads: tuple  # the results in the loss
    wrt: tuple  # the inputs that need gradients
    layouts: Layouts
    rows: tuple | None  # the lengths of each row's sequences, for seq_idx
    tail: int  # tokens of padding past the last offset
    dt_limit: tuple
    chunk_size: int


@st.composite
def scans(pick, backend, S, packed, **chosen):
    G = pick(st.integers(1, 3 if GPU else 2))
    strategies = {
        "batch": st.integers(1, 3 if GPU else 2),
        "S": S,
        "H": st.sampled_from([1, 2, 3, 4, 5, 24] if GPU else [1, 2]),
        "P": scan_widths(4),
        "N": scan_widths(16),
        "gate": st.booleans(),
        "skip": st.sampled_from(["", "head", "channel"]),
        "states": st.booleans(),
        "lengths": st.none() | packed.filter(any),
        "decay": st.sampled_from([1.0, 0.05, 8.0]),
    }
    case = Case(G=G, **{name: pick(strategy) for name, strategy in (strategies | chosen).items()})
    case = replace(case, H=G * case.H)
    names = mamba2_problems.draw(replace(case, S=1, H=G, P=1, N=1), torch.float32)
    return Scan(
        case,
        pick(SCAN_DTYPES),
        reads=pick(some(names.cotangents)),
        wrt=pick(some(names.inputs)),
        layouts=pick(layouts([*names.inputs, *names.cotangents, "cu_seqlens", "seq_idx"])),
        rows=None if case.lengths else pick(st.none() | st.tuples(*[divisions(case.S)] * case.batch)),
        tail=pick(st.just(0) | lengths(70)) if case.lengths else 0,
        dt_limit=pick(st.sampled_from([(0.0, math.inf), (0.05, 0.5)])),
        chunk_size=pick(st.sampled_from([64, 7, 256])),
    )


def token_axis(name):
    return 1 if name.removeprefix("grad.") in ("x", "z", "dt", "B", "C", "y") else None


def check_scan(backend, scan, truth=truth):
    def trial(seed):
        problem = mamba2_problems.draw(replace(scan.case, seed=seed), scan.dtype, DEVICE)
        problem = problem.with_options(dt_limit=scan.dt_limit, chunk_size=scan.chunk_size)
        if scan.rows:
            problem = problem.with_options(seq_idx=seq_idx_of(*scan.rows))
        names = list(problem.cotangents)
        problem = replace(problem, cotangents={name: problem.cotangents[name] for name in scan.reads})
        padded = problem.map(lambda name, x: with_tail(x, token_axis(name), scan.tail, 1 if name == "y" else math.nan))
        arguments, cotangents = map(scan.layouts.each, (padded.inputs | padded.options, padded.cotangents))
        with poisoned():
            function = partial(ssd.mamba_chunk_scan_combined, backend=backend)
            got = differentiate(function, arguments, names, cotangents, scan.wrt)
        return without_tail(got, token_axis, scan.tail), truth(problem)

    def ordinary(seed):
        return truth(mamba2_problems.draw(replace(scan.case, states=True, seed=seed), scan.dtype, DEVICE))

    assert_accurate(trial, scan.dtype, ordinary, limits={"grad.dt_bias": "grad.dt"})  # the one is the other's sum


@pytest.mark.slow
@shards
def test_scan(backend, shard):
    strategy = scans(backend, lengths(300 if GPU else 70, least=1), packings(130 if GPU else 40))
    for_all(strategy, check_scan, backend, shard, gpu=640, emulator=10, portable=40)


def token_by_token(problem):
    return mamba2_problems.evaluate(recurrence, problem.map(lambda _, x: x.double()))


@pytest.mark.slow
@shards
def test_long_scan_against_the_recurrence(backend, shard):
    """Past a checkpoint, with so few heads that the sequences are cut, and a state that outlives a cut."""
    long, one = st.integers(270, 600), st.just(1)
    strategy = scans(backend, long, st.tuples(lengths(40), long, lengths(40)), batch=one, H=one, decay=st.just(0.05))
    for_all(strategy, partial(check_scan, truth=token_by_token), backend, shard, gpu=32, emulator=2, portable=2)


@dataclass(frozen=True)
class Call:
    """A call of the convolution or the norm, whose tensors are standard normal. The first sets the precision."""

    tensors: dict  # the shape and dtype of each floating argument
    results: dict  # the shape of each
    options: dict
    reads: tuple
    wrt: tuple
    layouts: Layouts
    rows: tuple | None = None  # for seq_idx: each row's pairs of an index and a number of tokens


def pick_call(pick, tensors, results, options, rows=None):
    names = [*tensors, *results, "seq_idx"]
    return Call(tensors, results, options, pick(some(results)), pick(some(tensors)), pick(layouts(names)), rows)


def check_call(function, plain, backend, call):
    dtype = call.tensors["x"][1]

    def trial(seed):
        normal = partial(torch.randn, generator=torch.Generator(DEVICE).manual_seed(seed), device=DEVICE)
        arguments = {name: normal(shape).to(own) for name, (shape, own) in call.tensors.items()} | call.options
        cotangents = {name: normal(call.results[name]).to(dtype) for name in call.reads}
        if call.rows:
            arguments["seq_idx"] = torch.tensor([[i for i, n in row for _ in range(n)] for row in call.rows]).to(DEVICE)
        given, given_cotangents = call.layouts.each(arguments), call.layouts.each(cotangents)
        with poisoned():
            got = differentiate(partial(function, backend=backend), given, call.results, given_cotangents, call.wrt)
        assert all(
            got[f"grad.{name}"].dtype == x.dtype for name, x in given.items() if floating(x) and name in call.wrt
        )
        return got, differentiate(plain, widened(arguments), call.results, widened(cotangents), call.wrt)

    assert_accurate(trial, dtype)


@st.composite
def convolutions(pick):
    batch, C, W = pick(st.integers(1, 3)), pick(widths(8, 272) | st.integers(1, 140)), pick(st.integers(1, 4))
    S, dtype, others = pick(lengths(300 if GPU else 70, least=1)), *(pick(st.sampled_from(DTYPES)) for _ in range(2))
    tensors, results = {"x": ((batch, C, S), dtype), "weight": ((C, W), others)}, {"y": (batch, C, S)}
    options = {"activation": pick(st.sampled_from([None, "silu"])), "return_final_states": pick(st.booleans())}
    if pick(st.booleans()):
        tensors["bias"] = (C,), others
    if pick(st.booleans()):
        tensors["initial_states"] = (batch, C, W - 1), dtype
    if options["return_final_states"]:
        results["final"] = batch, C, W - 1
    index = st.sampled_from([0, 1, 2, -1])  # the last is padding
    row = divisions(S).flatmap(lambda counts: st.tuples(*(st.tuples(index, st.just(n)) for n in counts)))
    call = pick_call(pick, tensors, results, options, pick(st.none() | st.tuples(*[row] * batch)))
    if pick(st.booleans()):  # channel-last, whatever else the layout says
        last = dict(call.layouts.special).get("x", call.layouts.usual)._replace(inner=1)
        call = replace(call, layouts=call.layouts._replace(special=(*call.layouts.special, ("x", last))))
    return call


@shards
def test_convolution(backend, shard):
    check = partial(check_call, ssd.causal_conv1d_fn, plain_conv)
    for_all(convolutions(), check, backend, shard, gpu=800, emulator=40, portable=40)


@st.composite
def norms(pick):
    size, groups = pick(widths(8, 1024) | widths(8, 8192)), pick(st.integers(1, 5))
    shape = (*pick(st.lists(st.integers(1, 40 if GPU else 4), max_size=2)), groups * size)
    dtype, other = (pick(st.sampled_from(DTYPES)) for _ in range(2))
    tensors = {"x": (shape, dtype), "weight": (shape[-1:], other)} | (
        {"z": (shape, dtype)} if pick(st.booleans()) else {}
    )
    options = {"eps": pick(st.sampled_from([1e-6, 0.5])), "norm_before_gate": pick(st.booleans())}
    return pick_call(pick, tensors, {"y": shape}, options | {"group_size": size if groups > 1 else None})


@shards
def test_gated_norm(backend, shard):
    check = partial(check_call, ssd.rmsnorm_fn, plain_norm)
    for_all(norms(), check, backend, shard, gpu=640, emulator=30, portable=40)
