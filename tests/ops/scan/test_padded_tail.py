"""The tokens past the last offset of `cu_seqlens` are padding, whatever they hold."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from harness import (
    DEVICE,
    FIELDS,
    FLOAT64,
    STATEFUL,
    Target,
    assert_close,
    assert_same_bits,
    draw,
    evaluate,
    keywords,
    mamba3,
    needs_gpu,
    offsets,
    run,
    start,
    token_axis,
    tokens,
    truth,
)

SMALL = replace(STATEFUL, H=2, P=32, N=32, Na=8)
# The sequences' lengths, and the tail's.
PACKINGS = [((3, 5, 0), 4), ((20, 0, 47), 150), ((0,), 9), ((0, 0), 70)]
every_packing = pytest.mark.parametrize("lengths, tail", PACKINGS, ids=str)


def padded(case, lengths, tail, dtype):
    """A problem whose tail holds NaN, in every input and in dy."""
    problem = draw(replace(case, lengths=(*lengths[:-1], lengths[-1] + tail)), dtype)
    where = torch.arange(sum(lengths), sum(lengths) + tail, device=DEVICE)
    problem = problem.map(lambda name, x: x.index_fill(axis, where, math.nan) if (axis := token_axis(name)) else x)
    return problem.with_options(cu_seqlens=offsets(lengths))


def without_tail(problem):
    real = slice(0, int(problem.options["cu_seqlens"][-1]))
    return replace(problem, inputs=tokens(problem.inputs, real), cotangents=tokens(problem.cotangents, real))


def assert_tail_is_padding(got, want, dtype):
    """`want` comes from the call without the tail."""
    end = want["y"].shape[1]
    for name, x in tokens(got, slice(end, None)).items():
        assert token_axis(name) is None or (x.numel() > 0 and not x.any()), name
    assert_close(tokens(got, slice(0, end)), want, dtype)


@every_packing
@pytest.mark.parametrize(
    "case",
    [SMALL, replace(SMALL, norm=True), replace(SMALL, R=1, mimo=False, initial=False, final=False)],
    ids=["stateful", "norm", "siso"],
)
def test_tail(case, lengths, tail, backend):
    problem = padded(case, lengths, tail, torch.bfloat16)
    got = run(Target(backend, torch.bfloat16), problem)
    assert_tail_is_padding(got, truth(without_tail(problem)), torch.bfloat16)


@every_packing
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_tail_without_gradients(batch_invariant, lengths, tail, backend):
    problem = padded(replace(SMALL, initial=False, final=False), lengths, tail, torch.bfloat16)
    got = run(Target(backend, torch.bfloat16), problem.with_options(batch_invariant=batch_invariant), gradients=False)
    assert_tail_is_padding(got, truth(without_tail(problem), gradients=False), torch.bfloat16)


@pytest.mark.parametrize("lengths", [(3, 5, 0), (0,)], ids=str)
def test_reference(lengths):
    problem = padded(replace(SMALL, norm=True), lengths, 4, torch.float64)
    want = evaluate(FLOAT64.forward, without_tail(problem))
    assert_tail_is_padding(evaluate(mamba3.reference.forward, problem), want, torch.float64)


@every_packing
def test_spare_chunks_of_the_portable_backend(lengths, tail, monkeypatch):
    """Off the CPU it runs as many chunks as any offsets could need."""
    monkeypatch.setattr(mamba3.ops.scan.portable.blocks, "_count_chunks", lambda ends, S, C: int(ends[-1]) + 3)
    problem = padded(replace(SMALL, norm=True), lengths, tail, torch.float64).with_options(norm_eps=0.0)
    want = evaluate(mamba3.reference.forward, without_tail(problem)) if sum(lengths) else truth(without_tail(problem))
    assert_tail_is_padding(run(FLOAT64, problem), want, torch.float64)


@pytest.mark.parametrize("lengths, slots", [((3, 5, 0), (2, 0, -1)), ((3, 5, 2), (2, -1, 0)), ((0, 0, 0), (1, -1, 0))])
def test_pools(lengths, slots, backend):
    problem = padded(SMALL, lengths, 70, torch.bfloat16)
    indices = torch.tensor(slots, device=DEVICE)

    def prefill(problem, backend):
        pool = start(problem)
        pools = {"initial_state": pool, "out_state": pool, "state_indices": indices, "return_state": False}
        y = mamba3.forward(**keywords(problem) | pools, backend=backend)
        return {"y": y} | {f"state.{name}": x for name, x in pool._asdict().items()}

    got = prefill(problem, backend)
    assert_tail_is_padding(got, prefill(without_tail(problem).map(lambda _, x: x.double()), "portable"), torch.bfloat16)
    idle = [slot for slot in range(3) if slot not in slots or lengths[slots.index(slot)] == 0]
    assert_same_bits(
        {name: got[f"state.{name}"][idle] for name in FIELDS},
        {name: problem.inputs[f"initial.{name}"][idle] for name in FIELDS},
    )


def mimo_by_rank(q, k, v, q_bias, k_bias, mimo_v, angles, adt, dt, trap, D, cu_seqlens, z=None, mimo_z=None, **_):
    tensors = (q, k, v, adt, dt, trap, q_bias, k_bias, mimo_v, mimo_z, None, angles, D, z)
    return mamba3.mamba3_mimo(*tensors, 16, 4, v.dtype, cu_seqlens=cu_seqlens)


def siso(q, k, v, q_bias, k_bias, angles, adt, dt, trap, D, z, cu_seqlens, **_):
    tensors = (q[:, :, 0], k[:, :, 0], v, adt, dt, trap, q_bias[:, 0], k_bias[:, 0], angles, D, z)
    return mamba3.mamba3_siso_combined(*tensors, cu_seqlens=cu_seqlens)


@pytest.fixture
def chosen_backend(backend, monkeypatch):
    """For the functions that take no `backend`."""
    if backend == "portable":
        monkeypatch.setattr(mamba3.ops.scan.backends, "uses_cuda", lambda *_, **__: False)
        monkeypatch.setattr(mamba3.ops.scan.cuda, "attempt", lambda _: None)


@pytest.mark.parametrize("lengths", [(3, 15, 0), (0,)], ids=str)
@pytest.mark.parametrize("gate", [False, True], ids=["plain", "gate"])
def test_mamba3_mimo_by_rank(gate, lengths, chosen_backend):
    problem = padded(replace(SMALL, gate=gate, initial=False, final=False), lengths, 20, torch.bfloat16)
    problem = replace(problem, cotangents={"y": problem.cotangents["y"][:, :, None].repeat(1, 1, SMALL.R, 1, 1)})
    want = evaluate(mimo_by_rank, without_tail(problem).map(lambda _, x: x.double()))
    assert_tail_is_padding(evaluate(mimo_by_rank, problem), want, torch.bfloat16)


def test_mamba3_siso_combined(chosen_backend):
    case = replace(SMALL, R=1, mimo=False, initial=False, final=False, rotary="interleaved")
    problem = padded(case, (3, 15, 0), 20, torch.bfloat16)
    assert_tail_is_padding(evaluate(siso, problem), truth(without_tail(problem)), torch.bfloat16)


@needs_gpu
def test_graph_replays_with_another_tail(backend):
    forward = partial(mamba3.forward, backend=backend)
    static = draw(replace(SMALL, lengths=(100, 150, 50)), torch.bfloat16)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        evaluate(forward, static)
    with torch.cuda.graph(graph, stream=stream):
        got = evaluate(forward, static)

    for lengths in (90, 170, 39), (20, 47, 0), (0, 0, 0), (1, 140, 64):
        fresh = padded(SMALL, lengths, 300 - sum(lengths), torch.bfloat16)
        for name, x in (static.inputs | static.cotangents).items():
            x.copy_((fresh.inputs | fresh.cotangents)[name])
        static.options["cu_seqlens"].copy_(fresh.options["cu_seqlens"])
        graph.replay()
        assert_tail_is_padding(got, truth(without_tail(fresh)), torch.bfloat16)
