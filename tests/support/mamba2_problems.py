"""Random Mamba-2 problems, and the recurrence token by token."""

import math
from dataclasses import dataclass, fields
from itertools import accumulate

import torch
from torch.nn.functional import silu, softplus

from harness import DEVICE, Problem, assert_close, backpropagate, mamba3, offsets, poisoned, tolerance

ssd = mamba3.ssd
RECURRENCE_TOKENS = 80  # past it the truth is the portable backend in float64, which test_combined.py holds to this


@dataclass(frozen=True)
class Case:
    batch: int = 2
    S: int = 70
    H: int = 4
    G: int = 1
    P: int = 32
    N: int = 64
    gate: bool = False
    skip: str = "head"  # or "channel", or ""
    states: bool = False
    lengths: tuple | None = None  # packed by cu_seqlens
    decay: float = 1.0
    seed: int = 0

    def __str__(self):
        changed = {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}
        return ",".join(f"{name}={str(value)[:24]}" for name, value in changed.items()) or "plain"


def draw(case, dtype, source="cpu"):
    generator = torch.Generator(source).manual_seed(case.seed)
    H, G, P, N = case.H, case.G, case.P, case.N
    batch, S, n = (1, sum(case.lengths), len(case.lengths)) if case.lengths else (case.batch, case.S, case.batch)

    def normal(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator, device=source).to(DEVICE, dtype)

    inputs = {name: normal(batch, S, G, N, dtype=dtype) for name in "BC"}
    inputs |= {"x": normal(batch, S, H, P, dtype=dtype), "dt": normal(batch, S, H, dtype=dtype)}
    inputs["dt_bias"] = 0.3 * normal(H) - 2
    inputs["A"] = -case.decay * torch.rand(H, generator=generator, device=source).to(DEVICE)
    cotangents, options = {"y": normal(batch, S, H, P, dtype=dtype)}, {"chunk_size": 64, "dt_softplus": True}
    if case.gate:
        inputs["z"] = normal(batch, S, H, P, dtype=dtype)
    if case.skip:
        inputs["D"] = normal(H, P) if case.skip == "channel" else normal(H)
    if case.lengths:
        options["cu_seqlens"] = offsets(case.lengths)
    if case.states:
        inputs["initial_states"], cotangents["final"] = normal(n, H, P, N), normal(batch, H, P, N)
        options["return_final_states"] = True
    if case.states and case.lengths:
        cotangents["varlen"] = normal(n, H, P, N, dtype=dtype)
        options["return_varlen_states"] = True
    return Problem(inputs, cotangents, options)


def seq_idx_of(*rows):
    return torch.tensor([[i for i, n in enumerate(row) for _ in range(n)] for row in rows], device=DEVICE).int()


def recurrence(x, dt, A, B, C, D=None, z=None, dt_bias=None, initial_states=None, **options):
    batch, S, H, P = x.shape
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (softplus(dt) if options.get("dt_softplus") else dt).clamp(*options.get("dt_limit", (0, math.inf)))
    B, C = (keys.repeat_interleave(H // keys.shape[2], dim=2) for keys in (B, C))
    if options.get("cu_seqlens") is not None:
        rows = [options["cu_seqlens"].diff().tolist()]
    elif options.get("seq_idx") is not None:
        rows = [row.unique_consecutive(return_counts=True)[1].tolist() for row in options["seq_idx"]]
    else:
        rows = [[S]] * batch
    ys, finals, ends = [], [], []
    for b, lengths in enumerate(rows):
        for i, (length, stop) in enumerate(zip(lengths, accumulate(lengths), strict=True)):
            h = x.new_zeros(H, P, B.shape[3])
            if initial_states is not None and len(initial_states) > batch:
                h = initial_states[i]
            elif initial_states is not None and length == stop > 0:
                h = initial_states[b]
            for t in range(stop - length, stop):
                step = dt[b, t, :, None, None]
                h = torch.exp(step * A[:, None, None]) * h + step * x[b, t, :, :, None] * B[b, t, :, None]
                ys.append((h * C[b, t, :, None]).sum(-1))
            ends.append(h)
            finals += [h] * (length > 0 and stop == S)
    y = torch.stack(ys).view(x.shape)
    y = y if D is None else y + D.view(H, -1) * x
    results = [y if z is None else y * silu(z)]
    results += [torch.stack(finals)] * options.get("return_final_states", False)
    results += [torch.stack(ends)] * options.get("return_varlen_states", False)
    return results[0] if len(results) == 1 else tuple(results)


def evaluate(function, problem, gradients=True, **options):
    leaves = {name: x.detach().requires_grad_(gradients) for name, x in problem.inputs.items()}
    given = problem.options | options
    result = function(**leaves, **given)
    names = ["y", *["final"] * given.get("return_final_states", 0), *["varlen"] * given.get("return_varlen_states", 0)]
    results = dict(zip(names, result if isinstance(result, tuple) else [result], strict=True))
    if gradients:
        return backpropagate(results, leaves, problem.cotangents, materialize_grads=True)
    return {name: x.detach() for name, x in results.items()}


def run(backend, problem, gradients=True):
    if backend == "portable":
        return evaluate(ssd.mamba_chunk_scan_combined, problem, gradients, backend=backend)
    with poisoned():
        return evaluate(ssd.mamba_chunk_scan_combined, problem, gradients, backend=backend)


def truth(problem, gradients=True):
    wide = problem.map(lambda _, x: x.double())
    if 0 < wide.inputs["x"].shape[1] <= RECURRENCE_TOKENS:
        return evaluate(recurrence, wide, gradients)
    return run("portable", wide, gradients)


def check(backend, problem, ordinary=None):
    got, want = run(backend, problem), truth(problem)
    assert got.keys() == want.keys()
    for name, x in problem.inputs.items():
        assert got[f"grad.{name}"].dtype == x.dtype, name
    dtype, ordinary = problem.inputs["x"].dtype, ordinary and truth(ordinary)
    bias = {"grad.dt_bias": want.pop("grad.dt_bias")}  # dt's gradient, summed over the tokens
    assert_close(got, want, dtype, ordinary)
    assert_close(got, bias, dtype, ordinary, limit=tolerance("grad.dt", dtype))
    return got
