"""The stages put together as their callers do, and the float64 truth of each chain."""

from functools import partial
from inspect import signature
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from harness import DEVICE, GPU, assert_close, mamba3, offsets, poisoned, widened
from ssd_recurrence import draw_scan, recurrence, with_gradients

ssd = mamba3.ssd
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
DIFFERENTIABLE = ["chunk_state", "state_passing", "chunk_scan"]
interpreter_only = pytest.mark.skipif(GPU, reason="a GPU would compile every kernel once more for this case")


def by_chunk(dt, A, L):
    """`_chunk_cumsum_fwd` with a gradient."""
    chunks = -(-dt.shape[1] // L)
    dt = F.pad(dt.mT, (0, chunks * L - dt.shape[1])).unflatten(-1, (chunks, L))
    return (dt * A[:, None, None]).cumsum(-1), dt


def scan(x, dt, A, B, C, D=None, z=None, initial=None, L=64):
    """The three differentiable stages."""
    dA_cumsum, dt = by_chunk(dt, A, L)
    states = ssd.chunk_state(B, x, dt, dA_cumsum)
    initial = None if initial is None else initial.flatten(2)
    entering, final = ssd.state_passing(states.flatten(3), dA_cumsum[..., -1], initial)
    y = ssd.chunk_scan(B, C, x, dt, dA_cumsum, entering.view_as(states), D, z)
    return {"y": y, "final": final.unflatten(2, states.shape[3:])}


def true_scan(**inputs):
    return dict(zip(("y", "final"), recurrence(**inputs), strict=True))


def check_scan(inputs, L=64):
    """Results and gradients against the recurrence."""
    with poisoned():
        got = with_gradients(partial(scan, L=L), inputs)
    assert got["y"].dtype == inputs["x"].dtype
    assert_close(got, with_gradients(true_scan, widened(inputs)), inputs["x"].dtype)
    return got


def draw_packed(dtype, lengths, **sizes):
    inputs = draw_scan(dtype, batch=1, S=sum(lengths), **sizes)
    return {name: inputs[name] for name in ("x", "dt", "A", "B")} | packing(lengths)


def packing(lengths):
    counts = torch.tensor(lengths)
    return {"cu_seqlens": offsets(lengths), "seq_idx": torch.repeat_interleave(counts).int()[None].to(DEVICE)}


def serve(x, dt, A, B, cu_seqlens, seq_idx, initial=None, L=64):
    """Each packed sequence's final state, (n, H, P, N)."""
    dA_cumsum, dt = ssd._chunk_cumsum_fwd(dt, A, L)
    states = ssd._chunk_state_fwd(B, x, dt, dA_cumsum, seq_idx=seq_idx)
    initial = None if initial is None else initial.flatten(2)
    entering, _ = ssd._state_passing_fwd(states.flatten(3), dA_cumsum[..., -1], initial, seq_idx, chunk_size=L)
    return ssd.chunk_state_varlen(B[0], x[0], dt[0], dA_cumsum[0], cu_seqlens, entering.view_as(states)[0])


def true_finals(x, dt, A, B, cu_seqlens, seq_idx, initial=None):
    finals = [
        recurrence(x[:, a:b], dt[:, a:b], A, B[:, a:b], initial=initial if a == 0 < b else None)[1]
        for a, b in pairwise(cu_seqlens.tolist())
    ]
    return torch.cat(finals)


def draw_stages(dtype, L=64, **sizes):
    """Arguments for every stage, by name. The default sizes are small, for the interpreter."""
    inputs = draw_scan(dtype, **{"batch": 1, "S": 70, "H": 2, "G": 1} | sizes)
    dA_cumsum, dt = by_chunk(inputs["dt"], inputs["A"], L)
    shape = (len(dt), dt.shape[2], *inputs["initial"].shape[1:])
    states = torch.randn(shape, generator=torch.Generator().manual_seed(2)).to(dt)
    return {name: inputs[name] for name in ("B", "C", "x", "D", "z")} | {
        "dt": dt.contiguous(),
        "dA_cumsum": dA_cumsum.contiguous(),
        "prev_states": states,
        "states": states.flatten(3),
        "dA_chunk_cumsum": dA_cumsum[..., -1],
        "initial_states": inputs["initial"].flatten(2),
    }


def differentiate(function, arguments):
    """The results and gradients of a stage or its reference, on those of the arguments that it takes."""

    def named(**inputs):
        results = function(**inputs)
        return dict(zip(("out", "final"), results if isinstance(results, tuple) else (results,), strict=False))

    return with_gradients(named, {name: x for name, x in arguments.items() if name in signature(function).parameters})


def check_stage(name, arguments):
    with poisoned():
        got = differentiate(getattr(ssd, name), arguments)
    want = differentiate(getattr(ssd, f"{name}_ref"), widened(arguments))
    assert_close(got, want, arguments["states" if name == "state_passing" else "x"].dtype)
    assert all(x.is_contiguous() for x in got.values())
    return got
