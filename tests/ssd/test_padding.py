"""Padding in Mamba-2's functions: the tokens past the last offset of `cu_seqlens`, and a negative `seq_idx`."""

import math
from dataclasses import replace

import pytest
import torch

from harness import DEVICE, assert_close, assert_same_bits, needs_gpu, offsets, poisoned
from mamba2_problems import Case, draw, evaluate, run, ssd, truth
from stage_chains import draw_packed, packing, serve, true_finals

FULL = Case(H=2, N=32, gate=True, skip="channel", states=True)
PER_TOKEN = ("x", "dt", "B", "C", "z", "y")


def cut(tensors, index):
    return {name: x[:, index] if name.removeprefix("grad.") in PER_TOKEN else x for name, x in tensors.items()}


def padded(lengths, tail):
    """A problem whose tail holds NaN, in every input and in dy."""
    problem = draw(replace(FULL, lengths=(*lengths[:-1], lengths[-1] + tail)), torch.bfloat16)
    for name in PER_TOKEN:
        (problem.inputs | problem.cotangents)[name][:, sum(lengths) :] = math.nan
    return problem.with_options(cu_seqlens=offsets(lengths))


def without_tail(problem):
    real = slice(int(problem.options["cu_seqlens"][-1]))
    return replace(problem, inputs=cut(problem.inputs, real), cotangents=cut(problem.cotangents, real))


def assert_zero_from(end, got):
    for name in ("y", "grad.x", "grad.dt", "grad.B", "grad.C", "grad.z"):
        assert not got[name][:, end:].any(), name


@pytest.mark.parametrize("rows", ["sequences", "batch"])
@pytest.mark.parametrize("lengths, tail", [((3, 5, 0), 4), ((0, 20, 47, 0, 0), 150)], ids=str)
def test_tail_of_the_combined_scan(lengths, tail, rows, backend):
    problem = padded(lengths, tail)
    if rows == "batch":
        problem = problem.with_inputs({"initial_states": problem.inputs["initial_states"][:1]})
    got, want = run(backend, problem), truth(without_tail(problem))
    assert_zero_from(sum(lengths), got)
    assert_close(cut(got, slice(sum(lengths))), want, torch.bfloat16)


@pytest.mark.parametrize("n", [1, 3])
def test_a_row_of_padding_hands_its_state_on(n, backend):
    problem = padded((0,) * n, 9).with_options(return_varlen_states=False)
    initial, dfinal = problem.inputs["initial_states"][:1], problem.cotangents["final"]
    problem = replace(problem, cotangents={"y": problem.cotangents["y"], "final": dfinal})
    got = run(backend, problem.with_inputs({"initial_states": initial}))
    assert_zero_from(0, got)
    assert not any(got[name].any() for name in ("grad.A", "grad.D", "grad.dt_bias"))
    assert_same_bits(got, {"final": initial, "grad.initial_states": dfinal})


@needs_gpu
def test_graph_replays_with_another_tail(backend):
    static = padded((30, 40, 30), 0)
    evaluate(ssd.mamba_chunk_scan_combined, static, False, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = evaluate(ssd.mamba_chunk_scan_combined, static, False, backend=backend)
    fresh = padded((20, 47, 0), 33)
    for name, x in static.inputs.items():
        x.copy_(fresh.inputs[name])
    static.options["cu_seqlens"].copy_(fresh.options["cu_seqlens"])
    graph.replay()
    assert not got["y"][:, 67:].any()
    assert_close(cut(got, slice(67)), truth(without_tail(fresh), gradients=False), torch.bfloat16)


def test_negative_seq_idx_is_a_sequence_of_its_own_in_the_combined_scan(backend):
    problem = draw(replace(FULL, batch=1, S=30), torch.bfloat16)
    seq_idx = torch.tensor([[0] * 9 + [-1] * 5 + [1] * 10 + [-1] * 6], device=DEVICE)
    got = run(backend, problem.with_options(seq_idx=seq_idx), gradients=False)
    assert_close(got, truth(problem.with_options(seq_idx=seq_idx + 5), gradients=False), torch.bfloat16)


@pytest.mark.parametrize("index", [-1, 2], ids=["negative", "the last sequence's"])
@pytest.mark.parametrize("lengths", [(3, 5, 0), (5, 70, 30), (0, 0, 0)], ids=str)
def test_tail_in_the_stages(lengths, index, form):
    end = sum(lengths)
    inputs = draw_packed(torch.float32, [end + 70], H=2, G=1) | packing(lengths)
    inputs["seq_idx"] = torch.nn.functional.pad(inputs["seq_idx"], (0, 70), value=index)
    for name in ("x", "dt", "B"):
        inputs[name][:, end:] = math.nan
    with poisoned():
        got = serve(**inputs)
    assert_close({"finals": got}, {"finals": true_finals(**inputs)}, torch.float32)
