"""`mamba_chunk_scan_combined` and its two relatives. Without a GPU, "cuda" is the kernels on the emulator."""

import inspect
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from harness import DEVICE, GPU, Problem, assert_close, assert_same_bits, needs_gpu, offsets
from mamba2_problems import Case, check, draw, evaluate, recurrence, run, seq_idx_of, ssd, truth
from ssd_recurrence import recorded

FULL = Case(gate=True, skip="channel", states=True)
PACKED = replace(FULL, lengths=(5, 66, 0, 7))
SIZES = [
    Case(N=128, P=64),
    *(replace(FULL, S=S) for S in (1, 2, 17, 257)),
    replace(FULL, H=6, G=2, P=80, N=96),
    replace(FULL, H=3, G=3, P=128, N=16, skip=""),
    replace(FULL, H=1, P=48, N=128, skip="head"),
    replace(FULL, lengths=(1, 15, 17, 65), N=128),
    replace(FULL, lengths=(0, 3, 0, 4, 0)),
    replace(FULL, batch=1, N=256),
    replace(FULL, lengths=(66, 0, 3), H=3, P=200, N=176),
]


def test_signatures():
    def spelt(function):
        parameters = [p for p in inspect.signature(function).parameters.values() if p.kind != p.KEYWORD_ONLY]
        return " ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters)

    assert spelt(ssd.mamba_chunk_scan_combined) == (
        "x dt A B C chunk_size D=None z=None dt_bias=None initial_states=None seq_idx=None cu_seqlens=None "
        "dt_softplus=False dt_limit=(0.0, inf) return_final_states=False return_varlen_states=False state_dtype=None"
    )
    assert spelt(ssd.mamba_chunk_scan) == "x dt A B C chunk_size D=None z=None dt_bias=None dt_softplus=False"
    assert (
        spelt(ssd.ssd_selective_scan) == "x dt A B C D=None z=None dt_bias=None dt_softplus=False dt_limit=(0.0, inf)"
    )
    assert spelt(ssd.selective_state_update) == (
        "state x dt A B C D=None z=None dt_bias=None dt_softplus=False state_batch_indices=None"
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("case", SIZES, ids=str)
def test_sizes(case, dtype, backend):
    got = check(backend, draw(case, dtype))
    assert got["y"].dtype == dtype and got["y"].is_contiguous()
    assert not case.states or got["final"].dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("case", [FULL, PACKED, replace(FULL, S=9, P=7, N=5), Case(S=9, P=256, N=256)], ids=str)
def test_the_portable_backend_is_the_recurrence(case, dtype):
    problem = draw(case, dtype)
    check("portable", problem.map(lambda _, x: x.to(dtype)))


@pytest.mark.parametrize("processors", [1, 5])
@pytest.mark.parametrize(
    "case",
    [
        replace(FULL, batch=1, S=4000 if GPU else 1100, H=6, N=128, decay=0.02),
        replace(FULL, lengths=(700, 0, 3, 256, 300), H=5, decay=0.02),
        Case(batch=3, S=512, H=10, G=2, P=16, N=16, decay=0.1),
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_segments_and_slices(case, processors, backend, monkeypatch):
    monkeypatch.setenv("EMULATED_PROCESSORS", str(processors))
    check(backend, draw(case, torch.bfloat16))


@needs_gpu
@pytest.mark.parametrize(
    "case",
    [
        Case(batch=2, S=2048, H=64, P=64, N=128),
        Case(batch=1, S=8192, H=32, P=64, N=128),
        Case(lengths=(1, 3) * 1025, H=32),
    ],
    ids=str,
)
def test_large(case):
    # Over many tokens the slowest head's one number outweighs the rest of A's gradient, and is small by chance now and
    # then. The gradient of log(−A), which is what models train, weighs the heads more evenly.
    problem = draw(case, torch.bfloat16)
    got, want = run("cuda", problem), truth(problem)
    for results in (got, want):
        results["grad.A"] *= problem.inputs["A"]
    assert_close(got, want, torch.bfloat16)


def test_the_gradient_of_A_where_heads_forget_fast(backend):
    problem = draw(Case(batch=1, S=512, H=12, P=16, N=16, decay=16), torch.bfloat16)
    got, want = run(backend, problem)["grad.A"], truth(problem)["grad.A"]
    assert (got / want - 1).abs().median() < 0.004


def test_a_faint_memory_keeps_its_gradient(backend):
    """One input, and a loss 190 tokens later, after a decay of 1e-11."""
    problem = draw(Case(batch=1, S=200, H=2, skip=""), torch.bfloat16)
    problem.inputs["x"][:, 1:], problem.cotangents["y"][:, :190], problem.inputs["A"][:] = 0, 0, -0.8
    check(backend, problem)


def test_seq_idx_at_any_batch(backend):
    problem = draw(replace(FULL, batch=3), torch.bfloat16)
    check(backend, problem.with_options(seq_idx=seq_idx_of((1, 64, 5), (70,), (69, 1))))


@pytest.mark.parametrize("lengths", [(5, 60, 7), (0, 0, 9, 4, 0)], ids=str)
def test_one_initial_state_for_a_packed_row(lengths, backend):
    problem = draw(replace(FULL, lengths=lengths), torch.bfloat16)
    problem = problem.with_inputs({"initial_states": problem.inputs["initial_states"][:1]})
    got = check(backend, problem.with_options(seq_idx=seq_idx_of(lengths)))
    assert got["varlen"].dtype == torch.bfloat16
    assert run(backend, problem.with_options(state_dtype=torch.float32), False)["varlen"].dtype == torch.float32


@pytest.mark.parametrize(
    "options",
    [{"dt_limit": (0.1, 0.2)}, {"dt_softplus": False}, {"dt_softplus": False, "dt_limit": (0.01, 0.5)}],
    ids=str,
)
def test_steps(options, backend):
    check(backend, draw(Case(), torch.bfloat16).with_options(**options))


@pytest.mark.parametrize("name, value", [("A", 0), ("A", -1e-8), ("A", -1e3), ("A", -1e5), ("dt", -1e4)])
def test_extreme_values(name, value, backend):
    ordinary = draw(FULL, torch.bfloat16)
    changed = ordinary.inputs[name].clone()
    changed[..., 1:3] = value
    check(backend, ordinary.with_inputs({name: changed}), ordinary)


def test_float16_with_a_state_past_its_range(backend):
    problem = draw(Case(states=True, skip=""), torch.float16)
    problem = problem.with_inputs({name: problem.inputs[name] * k for name, k in (("x", 400), ("B", 400), ("C", 1e-3))})
    got = run(backend, problem, gradients=False)
    assert got["final"].abs().max() > 65504
    assert_close(got, truth(problem, gradients=False), torch.float16)


def test_nan_stays_in_its_sequence(backend):
    problem = draw(PACKED, torch.bfloat16)
    want = run(backend, problem)
    for name in ("x", "B", "C", "dt"):
        problem.inputs[name][0, 5] = torch.nan
    got = run(backend, problem)
    assert got["y"][0, 70].isnan().all()
    for results in (got, want):
        for name in ("y", "grad.x", "grad.B", "grad.C", "grad.dt", "grad.z"):
            results[name][0, 5:71] = 0
        for name in ("varlen", "grad.initial_states"):
            results[name][1] = 0
    assert_same_bits(got, {name: x for name, x in want.items() if name not in ("grad.A", "grad.D", "grad.dt_bias")})


@pytest.mark.parametrize("shift", [0, 1, 8])
def test_slices_of_one_projection(shift, backend):
    problem = draw(FULL, torch.bfloat16)
    parts = {name: problem.inputs[name] for name in ("z", "x", "B", "C", "dt")}
    nan = parts["dt"].new_full((2, 70, shift), torch.nan)
    joined = torch.cat([nan, *(x.flatten(2) for x in parts.values()), nan, parts["dt"]], dim=2)
    slices = joined[..., shift:].split_with_sizes([*(x[0, 0].numel() for x in parts.values()), shift + 4], dim=2)
    sliced = {name: part.view(x.shape) for (name, x), part in zip(parts.items(), slices, strict=False)}
    assert_close(run(backend, problem.with_inputs(sliced)), run(backend, problem), torch.bfloat16, limit=1e-3)


@pytest.mark.parametrize("case", [replace(FULL, S=0), replace(FULL, batch=0), replace(FULL, lengths=(0, 0))], ids=str)
def test_no_tokens(case, backend):
    problem = draw(case, torch.bfloat16)
    got = run(backend, problem)
    assert got["y"].shape == problem.inputs["x"].shape and not got["grad.A"].any()
    assert torch.equal(got["final"], problem.inputs["initial_states"][: len(got["final"])])


def test_pieces_give_the_uncut_result(backend):
    problem = draw(FULL, torch.bfloat16)
    state, ys = problem.inputs["initial_states"], []
    for piece in (slice(0, 1), slice(1, 66), slice(66, 70)):
        own = {name: problem.inputs[name][:, piece] for name in ("x", "dt", "B", "C", "z")}
        y, state = run(backend, problem.with_inputs(own | {"initial_states": state}), gradients=False).values()
        ys.append(y)
    assert_close({"y": torch.cat(ys, dim=1), "final": state}, truth(problem, gradients=False), torch.bfloat16)


@pytest.mark.parametrize("boundaries", [("seq_idx",), ("cu_seqlens",), ("seq_idx", "cu_seqlens")], ids="+".join)
def test_recorded_scan(boundaries, backend):
    saved = recorded()
    inputs = {name: saved[name] for name in ("x", "dt", "A", "B", "C", "D", "z", "dt_bias")}
    want = {name: x for name, x in saved.items() if name == "y" or name.startswith("grad.")}
    want["final"] = saved["final_states"]
    options = {"chunk_size": 64, "dt_softplus": True, "return_final_states": True}
    if "cu_seqlens" in boundaries:
        options["return_varlen_states"], want["varlen"] = True, saved["varlen_states"]
    problem = Problem(inputs, {"y": saved["dy"]}, options | {name: saved[name] for name in boundaries})
    assert_close(run(backend, problem), want, torch.bfloat16)


@pytest.mark.kernels_ci
def test_repeats_its_bits_under_checkpointing_and_autocast():
    problem, scan = (
        draw(PACKED, torch.bfloat16),
        partial(ssd.mamba_chunk_scan_combined, backend="cuda" if GPU else "auto"),
    )
    want = check(scan.keywords["backend"], problem)
    assert_same_bits(evaluate(partial(checkpoint, scan, use_reentrant=False), problem), want)
    assert_same_bits(evaluate(torch.autocast(DEVICE, torch.bfloat16)(scan), problem), want)
    with torch.inference_mode():
        assert_same_bits(want, evaluate(scan, problem, gradients=False))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_compiles_once_for_every_length(dtype, fresh_compiler):
    compiled = torch.compile(
        ssd.mamba_chunk_scan_combined, fullgraph=True, dynamic=True, backend="inductor" if GPU else "aot_eager"
    )
    for i, lengths in enumerate([(20, 1, 6, 0, 7, 3), (50, 0, 14)]):
        problem = draw(replace(FULL, lengths=lengths), dtype)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            got = evaluate(compiled, problem)
        assert_close(got, run("auto", problem), dtype, limit=1e-5 if dtype == torch.float32 else None)


def test_fakes_describe_the_real_results():
    def describe(results):
        return {name: (x.shape, x.dtype, x.device) for name, x in results.items()}

    problem = draw(FULL, torch.bfloat16)
    with FakeTensorMode() as mode:
        got = evaluate(ssd.mamba_chunk_scan_combined, problem.map(lambda _, x: mode.from_tensor(x)))
    assert describe(got) == describe(run("auto", problem))


@needs_gpu
def test_replays_in_a_graph_with_other_offsets():
    problem = draw(PACKED, torch.bfloat16)
    call = partial(evaluate, ssd.mamba_chunk_scan_combined, problem, False, backend="cuda")
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = call()
    problem.options["cu_seqlens"].copy_(offsets((70, 1, 7, 0)))
    graph.replay()
    assert_same_bits(got, call())


@pytest.mark.parametrize("softplus", [False, True])
def test_the_relatives_do_not_clamp(softplus):
    problem = draw(replace(FULL, S=20, states=False, decay=0.01), torch.float32).with_options(dt_softplus=softplus)
    want = truth(problem.with_options(dt_limit=(-math.inf, math.inf)))
    assert_close(evaluate(ssd.mamba_chunk_scan, problem), want, torch.float32)
    del problem.options["chunk_size"]
    assert_close(evaluate(ssd.ssd_selective_scan, problem), want, torch.float32)
    limited = problem.with_options(dt_limit=(0.1, 0.2))
    assert_close(evaluate(ssd.ssd_selective_scan, limited), truth(limited), torch.float32)


@pytest.mark.filterwarnings("ignore:mamba3 falls back")
def test_selective_scan_with_a_step_a_channel_and_a_decay_an_element():
    H, P, N = 2, 3, 4
    given = draw(Case(S=6, H=H * P, G=H * P, P=1, N=N, gate=True), torch.float64).map(lambda _, x: x.double()).inputs
    B, C = given.pop("B")[:, :, ::P], given.pop("C")[:, :, ::P]
    A, D, z = given.pop("A")[:, None] * torch.arange(1, N + 1, device=DEVICE), given.pop("D"), given.pop("z")
    # Each element of the state alone is a Mamba-2 head with P = N = 1.
    keys = [x.repeat_interleave(P, dim=2).split(1, dim=3) for x in (B, C)]
    y = sum(recurrence(**given, A=a, B=b, C=c, dt_softplus=True) for a, b, c in zip(A.T, *keys, strict=True))
    want = (y + D[:, None] * given["x"]) * torch.nn.functional.silu(z)
    x, dt, z = (t.view(2, 6, H, P) for t in (given["x"], given["dt"], z))
    got = ssd.ssd_selective_scan(x, dt, A, B, C, D.view(H, P), z, given["dt_bias"].view(H, P), True)
    assert_close({"y": got}, {"y": want.view(got.shape)}, torch.float64)


@pytest.mark.parametrize("name", ["x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_states"])
def test_each_bad_tensor(name):
    problem = draw(replace(FULL, S=3), torch.bfloat16)
    x = problem.inputs[name]
    bad = [(x[None, None], ValueError), (x.int(), TypeError), (1.0, TypeError)]
    bad += [(x.to("meta"), ValueError), (torch.cat((x, x)), ValueError)] * (name != "x")
    for wrong, error in bad:
        with pytest.raises(error, match=f"^{name} must"):
            ssd.mamba_chunk_scan_combined(**problem.inputs | {name: wrong}, **problem.options)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"chunk_size": 0}, ValueError, "chunk_size must be positive"),
        ({"dt_limit": 0.1}, TypeError, "dt_limit must be a pair of numbers"),
        ({"dt_limit": (1, 0)}, ValueError, r"dt_limit must be \(lowest, highest\)"),
        ({"return_varlen_states": True}, ValueError, "return_varlen_states needs cu_seqlens"),
        ({"state_dtype": torch.int32}, TypeError, "state_dtype must be a floating"),
        ({"seq_idx": seq_idx_of((3,))}, ValueError, "seq_idx must have shape"),
        ({"cu_seqlens": offsets((3,))}, ValueError, "cu_seqlens needs B = 1"),
        (dict.fromkeys("BC", torch.ones(2, 3, 3, 64, device=DEVICE)), ValueError, "must divide the heads of x"),
    ],
)
def test_bad_options(options, error, message):
    problem = draw(Case(S=3), torch.bfloat16)
    with pytest.raises(error, match=message):
        ssd.mamba_chunk_scan_combined(**problem.inputs | problem.options | options)


@needs_gpu
def test_a_size_that_is_not_compiled_warns_on_a_gpu(unwarned):
    with pytest.warns(UserWarning, match="portable backend: .*N ≤ 256"):
        run("auto", draw(Case(S=3, N=272), torch.float32), gradients=False)
