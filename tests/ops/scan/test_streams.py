"""Streams, graphs and devices: nothing may wait for the host, or run anywhere but where it was asked to."""

import math
from dataclasses import replace

import pytest
import torch

from harness import PACKED, STATEFUL, assert_close, assert_same_bits, draw, evaluate, needs_gpu, offsets, truth

pytestmark = needs_gpu
# The long ones are split into segments.
CASES = {
    "dense": STATEFUL,
    "packed": PACKED,
    "long": replace(STATEFUL, B=1, H=2, S=1500),
    "long-packed": replace(STATEFUL, H=2, lengths=(1200, 0, 7, 600)),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@every_case
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_host_synchronisation(case, target):
    problem = draw(case, target.dtype)
    want = evaluate(target.forward, problem)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = evaluate(target.forward, problem)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(got, want)


@every_case
def test_side_stream(case, target):
    problem = draw(case, target.dtype)
    want = evaluate(target.forward, problem)
    late = problem.map(lambda _, x: torch.full_like(x, math.nan))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would run now, and read NaN
        for name, x in (late.inputs | late.cotangents).items():
            x.copy_((problem.inputs | problem.cotangents)[name])
        got = evaluate(target.forward, late)
    torch.cuda.synchronize()
    assert_same_bits(got, want)


@pytest.mark.kernels_ci
@every_case
def test_graph_replays_on_new_values(case, target):
    static = draw(case, target.dtype)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        evaluate(target.forward, static)
    with torch.cuda.graph(graph, stream=stream):
        got = evaluate(target.forward, static)

    fresh = draw(replace(case, seed=1), target.dtype)
    for name, x in (static.inputs | static.cotangents).items():
        x.copy_((fresh.inputs | fresh.cotangents)[name])
    if case.lengths:
        static.options["cu_seqlens"].copy_(offsets(case.lengths[::-1]))
    for _ in range(2):
        graph.replay()
    torch.cuda.synchronize()
    assert_close(got, truth(static), target.dtype)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_device_that_is_not_the_current_one(target):
    problem = draw(PACKED, target.dtype)
    moved = problem.map(lambda _, x: x.to("cuda:1")).with_options(cu_seqlens=problem.options["cu_seqlens"].to("cuda:1"))
    got = evaluate(target.forward, moved)
    assert torch.cuda.current_device() == 0
    assert {x.device for x in got.values()} == {torch.device("cuda:1")}
    assert_close({name: x.to("cuda:0") for name, x in got.items()}, truth(problem), target.dtype)
