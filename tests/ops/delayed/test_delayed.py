"""Pools with delayed writes on both backends. Without a GPU, "cuda" is the kernels on the emulator."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import mamba2_problems
from harness import (
    DEVICE,
    GPU,
    STATEFUL,
    assert_close,
    assert_same_bits,
    draw,
    error,
    keywords,
    mamba3,
    named,
    needs_gpu,
    offsets,
    start,
    tokens,
    truth,
)
from recording import Recorder, opcheck

CASE = replace(STATEFUL, B=2, S=7, H=2, P=32, N=32, Na=8)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def pool_of(problem, backend, **options):
    """It holds the problem's initial state."""
    state = start(problem)
    (n, H, P, N), R, Na = state.ssm.shape, state.k.shape[1], state.angle.shape[2]
    pool = mamba3.DelayedPool.zeros(n, H=H, P=P, N=N, R=R, Na=Na, dtype=state.v.dtype, device=DEVICE, **options)
    pool.pages.fill_(-1)  # NaN wherever nothing is written
    pool.write(state, backend=backend)
    return pool


def part(problem, index):
    given = keywords(problem)
    del given["return_state"], given["initial_state"]
    return tokens(given, index)


def decode(problem, pool, backend, length=1, **options):
    pieces = [part(problem, slice(t, t + length)) for t in range(0, problem.inputs["v"].shape[1], length)]
    y = torch.cat([mamba3.draft(**piece, pool=pool, backend=backend, **options) for piece in pieces], dim=1)
    return named((y, pool.read(backend=backend)))


def ints(*values):
    return torch.tensor(values, device=DEVICE)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "case, window, length",
    [
        (replace(CASE, B=1, S=11, P=64, N=128, Na=32), None, 1),
        (replace(CASE, B=1, S=21, P=64, N=128, Na=64, norm=True), None, 8),
        (replace(CASE, B=1, S=19, R=1, P=64, N=128, Na=32, rotary="interleaved", mimo=False), None, 1),
        (replace(CASE, B=1, S=37, R=1, P=64, N=128, Na=30, norm=True, mimo=False), None, 7),
        (replace(CASE, R=8, P=16, N=64, norm=True), 3, 3),
        (replace(CASE, R=5, P=144, N=16, Na=3, rotary="interleaved", G=2), 2, 1),
        (replace(CASE, R=2, P=16, N=256, Na=127, gate=False, skip=False), 5, 5),
        (replace(CASE, R=3, P=48, N=80, Na=0, norm=True), 1, 1),
    ],
    ids=str,
)
def test_matches_the_recurrence(case, window, length, dtype, backend):
    problem = draw(case, dtype)
    got = decode(problem, pool_of(problem, backend, window=window), backend, length)
    assert_close(got, truth(problem, gradients=False), dtype)


@pytest.mark.parametrize("case", [replace(CASE, R=4), replace(CASE, R=1, mimo=False, gate=False)], ids=str)
def test_parameters_in_bfloat16_at_the_usual_sizes(case, backend):
    problem = draw(replace(case, B=1, P=64, N=128, Na=32), torch.bfloat16)
    problem = problem.map(lambda name, x: x.bfloat16() if name.endswith("bias") or name[0] in "mD" else x)
    got = decode(problem, pool_of(problem, backend, window=3), backend, 2)
    assert_close(got, truth(problem, gradients=False), torch.bfloat16)


def test_sizes_that_only_the_portable_backend_takes():
    problem = draw(replace(CASE, P=5, N=6, R=9, Na=3), torch.float32)
    got = decode(problem, pool_of(problem, "portable", window=2), "portable", 2)
    assert_close(got, truth(problem, gradients=False), torch.float32)


@pytest.mark.parametrize(
    "name, value", [("adt", 0), ("adt", -1e4), ("dt", 0), ("trap", 30), ("trap", -200), ("z", -200)]
)
def test_extreme_values(name, value, backend):
    problem = draw(CASE, torch.float32)
    problem.inputs[name][1, 0] = value
    problem.inputs[name][0, :, 1] = value
    got = decode(problem, pool_of(problem, backend, window=4), backend, 2)
    assert_close(got, truth(problem, gradients=False), torch.float32)


@pytest.mark.parametrize("skip", ["head", "channel"])
def test_mamba2_with_a_clamp(skip, backend):
    problem = mamba2_problems.draw(
        mamba2_problems.Case(S=12, G=2, N=32, gate=True, skip=skip, states=True), torch.float32
    )
    inputs, options = dict(problem.inputs), {"dt_softplus": True, "dt_limit": (0.05, 0.2)}
    exact = {name: x.double() for name, x in inputs.items()}
    want = mamba3.ssd.mamba_chunk_scan_combined(**exact, chunk_size=64, return_final_states=True, **options)
    pool = mamba3.DelayedPool.zeros(2, H=4, P=32, N=32, dtype=torch.float32, window=4, device=DEVICE)
    pool.write(inputs.pop("initial_states"), backend=backend)
    pieces = [{name: x[:, t : t + 3] if x.dim() > 2 else x for name, x in inputs.items()} for t in range(0, 12, 3)]
    y = torch.cat([mamba3.ssd.selective_state_draft(pool, **x, **options, backend=backend) for x in pieces], dim=1)
    assert_close({"y": y, "ssm": pool.read(backend=backend).ssm}, {"y": want[0], "ssm": want[1]}, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reader", ["same", "portable"])
def test_a_state_comes_back_with_its_bits(reader, dtype, backend):
    problem = draw(replace(CASE, R=3, Na=5), dtype)
    problem.inputs["initial.ssm"][0, 0, 0, :4] = torch.tensor([torch.inf, -3.4e38, 1e-30, 1 - 2**-24])
    state = pool_of(problem, backend).read(backend=backend if reader == "same" else reader)
    assert_same_bits(state._asdict(), start(problem)._asdict())


def test_the_state_is_written_once_in_a_window(backend):
    problem = draw(replace(CASE, S=10), torch.bfloat16)
    pool, written = pool_of(problem, backend, window=3), []
    for t in range(10):
        before = pool.pages[..., : 32 * 32].clone()
        mamba3.step(**part(problem, t), state=pool, backend=backend)
        written += [t] * (not torch.equal(pool.pages[..., : 32 * 32], before))
    assert written == [3, 6, 9]


def test_a_rejected_draft_leaves_no_trace(backend):
    problem = draw(CASE, torch.bfloat16)
    pool, untouched = pool_of(problem, backend), pool_of(problem, backend)
    wrong = part(problem, slice(4))
    mamba3.draft(**wrong | {"v": torch.full_like(wrong["v"], torch.nan)}, pool=pool, backend=backend)
    pool.accept(ints(0, 0))
    assert_same_bits(pool.read(backend=backend)._asdict(), start(problem)._asdict())
    assert_same_bits(decode(problem, pool, backend), decode(problem, untouched, backend))


def test_an_acceptance_is_final(backend):
    problem = draw(CASE, torch.float32)
    pool = pool_of(problem, backend)
    mamba3.draft(**part(problem, slice(4)), pool=pool, backend=backend)
    pool.accept(ints(2, 4))
    pool.accept(ints(0, 1))
    assert torch.equal(pool.read(backend=backend).v, problem.inputs["v"][[0, 1], [1, 3]])


@pytest.mark.parametrize("ssm_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_nan_stays_in_its_sequence_and_in_its_state(ssm_dtype, backend):
    problem = draw(CASE, torch.bfloat16)
    want = decode(problem, pool_of(problem, backend, window=2, ssm_dtype=ssm_dtype), backend)
    problem.inputs["v"][0, 0] = torch.nan
    got = decode(problem, pool_of(problem, backend, window=2, ssm_dtype=ssm_dtype), backend)
    assert got["y"][0].isnan().all() and got["state.ssm"][0].isnan().all()
    assert_same_bits(*({name: x[1] for name, x in results.items()} for results in (got, want)))


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("ssm_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_sequence_alone_has_the_same_bits(ssm_dtype, backend):
    problem = draw(replace(CASE, B=700 if GPU else 3, norm=True), torch.bfloat16)
    last = problem.map(lambda name, x: x[-1:] if len(x) == len(problem.inputs["v"]) else x)
    alone, together = (
        decode(x, pool_of(x, backend, window=3, ssm_dtype=ssm_dtype), backend, 2) for x in (last, problem)
    )
    assert_same_bits(alone, {name: x[-1:] for name, x in together.items()})


def test_a_seed_repeats_the_rounding(backend):
    problem = draw(CASE, torch.bfloat16)
    first, again, other = (
        decode(problem, pool_of(problem, backend, window=2, ssm_dtype=torch.bfloat16, seed=seed), backend)
        for seed in (2**32 - 1, 2**32 - 1, 1)
    )
    assert_same_bits(again, first)
    assert not torch.equal(other["state.ssm"], first["state.ssm"])
    assert_close(first, truth(problem, gradients=False), torch.bfloat16)


def test_a_decay_below_the_rounding_still_counts(backend):
    """Each write takes a quarter of the last bit from a state of ones, which rounding to nearest would give back."""
    pool = mamba3.DelayedPool.zeros(
        1, H=1, P=32, N=32, dtype=torch.bfloat16, ssm_dtype=torch.bfloat16, window=1, device=DEVICE
    )
    pool.write(torch.ones(1, 1, 32, 32, device=DEVICE), backend=backend)
    x, dt = torch.zeros(1, 1, 1, 32, device=DEVICE).bfloat16(), torch.ones(1, 1, 1, device=DEVICE)
    for _ in range(64):
        mamba3.ssd.selective_state_draft(pool, x, dt, -dt[0, 0] / 1024, x, x, backend=backend)
    assert pool.read(backend=backend).ssm.mean().item() == pytest.approx(torch.tensor(-1 / 16).exp().item(), abs=0.002)


def test_a_bfloat16_state_does_not_drift(backend):
    problem = draw(replace(CASE, B=1, S=4096, H=2 if GPU else 1, R=1, P=16, N=32), torch.bfloat16)
    problem.inputs["adt"] = -1e-3 * (0.5 + torch.rand(problem.inputs["adt"].shape, generator=torch.manual_seed(0))).to(
        DEVICE
    )
    got = decode(problem, pool_of(problem, backend, ssm_dtype=torch.bfloat16), backend, 8)
    want = truth(problem, gradients=False)
    assert error(got["y"][:, -64:], want["y"][:, -64:]) < 0.015


def test_compiles_with_its_update(backend, fresh_compiler):
    def serve(given, pool, slots, kept):
        y = mamba3.draft(**given, pool=pool, state_indices=slots, backend=backend)
        pool.accept(kept, slots)
        return y, pool.read(backend=backend)

    problem = draw(CASE, torch.float32)
    calls = torch.compile(serve, fullgraph=True, backend="aot_eager"), serve
    got, want = (named(f(part(problem, slice(4)), pool_of(problem, backend), ints(1, -1), ints(2, 0))) for f in calls)
    assert_same_bits(got, want)


def test_the_operators_describe_themselves(backend):
    problem = draw(CASE, torch.float32)
    with Recorder() as recorder:
        pool = pool_of(problem, backend)
        decode(problem, pool, backend, 7)
        pool.accept(ints(1, 2))
    names = [op.name().partition("::")[2] for op, _ in recorder.calls]
    assert names == ["put_delayed", "delayed_step", "take_delayed", "accept_draft"]
    for op, arguments in recorder.calls:
        opcheck(op, arguments, False)


@needs_gpu
def test_replays_in_a_graph_with_other_slots_and_lengths(backend):
    problem = draw(replace(CASE, lengths=(3, 0, 4)), torch.bfloat16)
    pool, want, slots, kept = pool_of(problem, backend), pool_of(problem, backend), ints(-1, -1, -1), ints(0, 0, 0)
    call = partial(mamba3.draft, **part(problem, slice(None)), state_indices=slots, num_accepted=kept, backend=backend)
    call(pool=pool)  # all padding: a warm-up that changes nothing
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = call(pool=pool)
    for order, lengths, accepted in [((2, -1, 0), (3, 1, 3), (9, 9, 9)), ((0, 1, 2), (1, 0, 5), (2, 0, 1))] * 3:
        slots.copy_(ints(*order)), kept.copy_(ints(*accepted)), problem.options["cu_seqlens"].copy_(offsets(lengths))
        graph.replay()
        assert_same_bits(named((y, pool.read(backend=backend))), named((call(pool=want), want.read(backend=backend))))


def test_values_that_a_gpu_does_not_check_stay_in_bounds(backend, monkeypatch):
    """Tokens past the longest draft get zeros, and marks of any bits name entries of the ring."""
    monkeypatch.setattr(mamba3.ops.delayed.api, "check_values", lambda *_: None)
    problem = draw(replace(CASE, lengths=(7, 2, 1)), torch.float32)
    pool, given = pool_of(problem, backend, window=4), part(problem, slice(None))
    pool.marks[1] = 2**31 - 1
    y = mamba3.draft(
        **given, pool=pool, state_indices=ints(0, 1, 2**40), num_accepted=ints(-5, 2**40, 0), backend=backend
    )
    assert_close({"y": y[:, :4]}, {"y": truth(problem, gradients=False)["y"][:, :4]}, torch.float32)
    assert not y[:, 4:7].any() and not y[:, 9:].any()
    assert_same_bits({"ssm": pool.read(ints(2), backend=backend).ssm}, {"ssm": start(problem).ssm[2:]})


@pytest.mark.parametrize(
    "change, kind, message",
    [
        (lambda a: {"pool": a["pool"].read()}, TypeError, "pool must be a DelayedPool, got State"),
        (lambda a: {"v": a["v"].float()}, TypeError, "made for v in torch.bfloat16, got torch.float32"),
        (lambda a: {"angles": a["angles"][..., :3]}, ValueError, "made with Na = 8, but the call has Na = 3"),
        (lambda a: {"pool": a["pool"]._replace(pages=a["pool"].pages[..., 4:])}, ValueError, "the pool's pages must"),
        (lambda a: {"pool": a["pool"]._replace(marks=a["pool"].marks[:1])}, ValueError, "the pool's marks must"),
        (lambda a: {"state_indices": ints([0, 1], [2, 3])}, ValueError, "a draft may have 2 tokens"),
        (lambda a: {"state_indices": ints(0)}, ValueError, "state_indices must have shape"),
        (lambda a: {"num_accepted": ints(1, 1).float()}, TypeError, "num_accepted must be int32 or int64"),
        (lambda a: {"null_index": ints(0)}, TypeError, "null_index must be an int or None"),
        *[(lambda a: {"state_indices": ints(1, 1)}, ValueError, "each slot at most once")] * (not GPU),
        *[(lambda a: {"num_accepted": ints(1, -1)}, ValueError, "must not be negative")] * (not GPU),
    ],
)
def test_bad_input_changes_nothing(change, kind, message):
    problem = draw(CASE, torch.bfloat16)
    given = part(problem, slice(3)) | {"pool": pool_of(problem, "portable")}
    with pytest.raises(kind, match=message):
        mamba3.draft(**given | change(given))
    assert_same_bits(given["pool"].read()._asdict(), start(problem)._asdict())


@pytest.mark.parametrize(
    "change, kind, message",
    [
        ({"window": 17}, ValueError, "window must be at most 16"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"dtype": torch.float64}, TypeError, "dtype must be float32, bfloat16 or float16"),
        ({"ssm_dtype": torch.float16}, TypeError, "ssm_dtype must be float32 or bfloat16"),
        ({"Na": 9}, ValueError, "Na must be from 0 to 8"),
        ({"seed": -1}, ValueError, "seed must be from 0"),
    ],
)
def test_bad_pools(change, kind, message):
    with pytest.raises(kind, match=message):
        mamba3.DelayedPool.zeros(1, **{"H": 1, "P": 16, "N": 16, "dtype": torch.float32} | change)


def test_mamba2_needs_one_step_a_head():
    pool = mamba3.DelayedPool.zeros(1, H=1, P=16, N=16, dtype=torch.float32)
    x, A = torch.ones(1, 16), torch.tensor(-1.0).expand(16, 16)
    with pytest.raises(ValueError, match="needs one dt a head"):
        mamba3.ssd.selective_state_update(pool, x, x, A, x, x)
    assert torch.equal(mamba3.ssd.selective_state_update(pool, x, x[:, :1].expand(1, 16), A, x, x), 16 * x)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_refusals_give_their_reason(backend):
    for case, reason in ((replace(CASE, P=24), "multiples of 16"), (replace(CASE, P=256, N=256), "99 KiB")):
        problem = draw(case, torch.float32)
        with pytest.raises(RuntimeError, match=reason):
            mamba3.step(**part(problem, 0), state=pool_of(problem, "portable"), backend=backend)
