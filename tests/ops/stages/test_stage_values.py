"""Each stage against float64, and against what `mamba_ssm` gave."""

import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from harness import DEVICE, GPU, assert_close, assert_same_bits, mamba3, poisoned, widened
from ssd_recurrence import draw_scan, recorded, with_gradients
from stage_chains import (
    DIFFERENTIABLE,
    DTYPES,
    by_chunk,
    check_scan,
    check_stage,
    differentiate,
    draw_stages,
    interpreter_only,
    scan,
    ssd,
    true_scan,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_stages_together_are_the_recurrence(form, dtype):
    check_scan(draw_scan(dtype, S=70))


def test_float64_runs_in_float64():
    got = check_scan(draw_scan(torch.float64, S=23, H=6, G=3, P=5, N=3), L=7)
    assert got["final"].dtype == torch.float64


def test_the_pytorch_form_in_several_rounds(monkeypatch):
    monkeypatch.setattr(mamba3.ops.stages.portable, "MAX_ELEMENTS", 1000)
    check_scan(draw_scan(torch.float64, S=40, P=5, N=3), L=7)


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=interpreter_only), torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_odd_sizes_over_several_tiles(form, name, dtype):
    N = 35 if dtype == torch.float32 else 131
    check_stage(name, draw_stages(dtype, L=67, S=69, H=3 if GPU else 2, P=65, N=N))


@pytest.mark.parametrize(("S", "L"), [(1, 16), (2, 16), (15, 16), (17, 16), (32, 16), (255, 256), (257, 256)])
def test_lengths(form, S, L):
    inputs = draw_scan(torch.bfloat16, batch=1, S=S, H=2, G=1)
    check_scan(inputs, L)


@pytest.mark.parametrize(
    "sizes",
    [
        {"H": 1, "G": 1, "P": 16, "N": 16},
        {"H": 3, "G": 3, "P": 48, "N": 96},
        {"H": 6 if GPU else 2, "G": 2, "P": 80, "N": 256},
        {"H": 2, "G": 1, "P": 256, "N": 128},
    ],
    ids=lambda sizes: ",".join(f"{name}={size}" for name, size in sizes.items()),
)
def test_widths(form, sizes):
    check_stage("chunk_scan", draw_stages(torch.bfloat16, L=256 if GPU else 32, S=300 if GPU else 20, **sizes))


@pytest.mark.parametrize("name", ["chunk_state", "chunk_scan"])
def test_groups_of_more_heads_than_one_program_sums(form, name):
    """17 heads make a split of 9 and one of 8."""
    sizes = {"batch": 2, "S": 300, "L": 128} if GPU else {"S": 20, "L": 16}
    check_stage(name, draw_stages(torch.bfloat16, H=34, G=2, P=16, N=16, **sizes))


def test_the_pairs_of_a_chunk_cancel_in_the_gradient_of_its_sums(form):
    """Without an entering state, adding a constant to dA_cumsum changes nothing, however the products are rounded."""
    arguments = draw_stages(torch.bfloat16, S=128, L=128)
    grad = differentiate(ssd.chunk_scan, arguments | {"prev_states": 0 * arguments["prev_states"]})["grad.dA_cumsum"]
    assert (grad.double().sum(-1).abs() < 1e-5 * grad.norm(dim=-1)).all()


@interpreter_only
def test_chunks_of_one_token_and_one_channel(form):
    check_scan(draw_scan(torch.float32, batch=1, S=3, H=2, G=1, P=1, N=1), L=1)


def test_chunks_past_the_last_token_add_nothing(form):
    arguments = draw_stages(torch.bfloat16)
    arguments |= {name: arguments[name][:, :9] for name in ("B", "C", "x", "z")}
    assert not check_stage("chunk_state", arguments)["out"][:, 1].any()
    check_stage("chunk_scan", arguments)


@pytest.mark.parametrize("given", ["", "D", "z"])
def test_optional_arguments(form, given):
    inputs = draw_scan(torch.bfloat16, batch=1, S=20, H=2, G=1)
    inputs["D"] = inputs["D"][:, 0].contiguous()
    check_scan({name: x for name, x in inputs.items() if name not in ("D", "z", "initial") or name == given})


def test_mixed_dtypes_get_float32_products(form):
    arguments = draw_stages(torch.float32)
    arguments["B"] = arguments["B"].bfloat16()
    inputs = [arguments[name] for name in ("B", "x", "dt", "dA_cumsum")]
    want = ssd.chunk_state_ref(*(x.double() for x in inputs))
    assert_close({"out": ssd.chunk_state(*inputs)}, {"out": want}, torch.float32)


def test_states_in_16_bits(form):
    arguments = draw_stages(torch.bfloat16)
    inputs = [arguments[name] for name in ("B", "x", "dt", "dA_cumsum")]
    wide, narrow = ssd.chunk_state(*inputs), ssd.chunk_state(*inputs, states_in_fp32=False)
    assert (wide.dtype, narrow.dtype) == (torch.float32, torch.bfloat16)
    assert_close({"out": narrow}, {"out": wide}, torch.bfloat16, limit=2**-8)
    got = check_stage("state_passing", arguments | {"states": narrow.flatten(3)})
    assert (got["out"].dtype, got["final"].dtype) == (torch.bfloat16, torch.float32)
    entering, final = ssd._state_passing_fwd(
        narrow.flatten(3), arguments["dA_chunk_cumsum"], arguments["initial_states"], out_dtype=torch.float32
    )
    assert_same_bits({"out": entering.bfloat16(), "final": final}, {name: got[name] for name in ("out", "final")})


@pytest.mark.parametrize("contiguous", [True, False])
def test_chunk_states_into_the_callers_tensor(form, contiguous):
    arguments = draw_stages(torch.bfloat16)
    inputs = [arguments[name] for name in ("B", "x", "dt", "dA_cumsum")]
    want = ssd._chunk_state_fwd(*inputs)
    pool = torch.full((3, *want.shape), 7.0, device=DEVICE)
    states = pool[1] if contiguous else pool[1].mT
    assert ssd._chunk_state_fwd(*inputs, states=states) is states
    assert torch.equal(states, want) and (pool[::2] == 7).all() and states._version > 0


@pytest.mark.parametrize(
    ("dtype", "S", "H", "L", "options"),
    [
        pytest.param(torch.float32, 150, 3, 64, {}, marks=pytest.mark.kernels_ci),
        (torch.bfloat16, 300, 17, 256, {"dt_softplus": True}),
        (torch.float16, 150, 1, 67, {"dt_softplus": True, "dt_limit": (0.01, 0.5)}),
        (torch.float64, 9, 3, 4, {"dt_softplus": True}),
    ],
)
def test_cumsum(form, dtype, S, H, L, options):
    generator = torch.Generator().manual_seed(0)
    dt = (15 * torch.randn(2, S, H, generator=generator)).clamp(-50, 50).to(dtype).to(DEVICE)
    A, bias = -torch.rand(2, H, generator=generator).to(DEVICE)
    bias = bias if options else None
    with poisoned():
        sums, steps = ssd._chunk_cumsum_fwd(dt, A, L, bias, **options)

    want = F.softplus(dt.double() + bias, threshold=50) if options else dt.double()
    want_sums, want = by_chunk(want.clamp(*options.get("dt_limit", (0, math.inf))), A.double(), L)
    assert sums.dtype == steps.dtype == torch.promote_types(dtype, torch.float32)
    rtol = 1e-11 if dtype == torch.float64 else 1e-5
    torch.testing.assert_close(steps.double(), want, rtol=rtol, atol=0)  # small steps keep their digits
    torch.testing.assert_close(sums.double(), want_sums, rtol=rtol, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_extreme_decays_and_zero_steps(form, name, dtype):
    arguments = draw_stages(dtype, S=30, L=16, H=4)
    dt = arguments["dt"] = arguments["dt"].clone()
    dt[..., 3:6] = 0
    sums = (dt * dt.new_tensor([0, -1e-8, -100, -1e4])[:, None, None]).cpu().cumsum(-1).to(DEVICE)
    check_stage(name, arguments | {"dA_cumsum": sums, "dA_chunk_cumsum": sums[..., -1]})


def test_a_float16_state_past_65504(form):
    inputs = draw_scan(torch.float16, batch=1, S=70, H=2, G=1)
    inputs |= {"x": inputs["x"] * 8192, "dt": inputs["dt"] * 64, "A": inputs["A"] / 64, "C": inputs["C"] / 2048}
    inputs["D"] = inputs["D"] / 64
    got, want = scan(**inputs), true_scan(**inputs)
    assert want["final"].abs().max() > 65504 and (inputs["x"] * inputs["dt"][..., None]).abs().max() > 65504
    assert_close(got, want, torch.float16)


def test_float16_entering_states_that_overflow_spoil_no_gradient(form):
    arguments = draw_stages(torch.float16, S=40, L=16)
    states, sums = torch.full_like(arguments["states"], 6e4).half(), arguments["dA_chunk_cumsum"] / 100
    got = differentiate(ssd.state_passing, arguments | {"states": states, "dA_chunk_cumsum": sums})
    want = differentiate(ssd.state_passing_ref, widened(arguments | {"states": states, "dA_chunk_cumsum": sums}))
    assert got["out"].isinf().any()
    assert_close(got, {name: x for name, x in want.items() if name != "out"}, torch.float16)


def test_a_nan_stays_in_its_batch_row(form):
    inputs = draw_scan(torch.bfloat16, S=20, H=2, G=1)
    spoiled = {name: x.clone() for name, x in inputs.items()}
    for name in ("x", "dt", "B", "C", "z", "initial"):
        spoiled[name][1] = math.nan
    got, want = with_gradients(scan, spoiled), with_gradients(scan, inputs)
    assert got["y"][1].isnan().all()
    rows = [name for name in want if name not in ("grad.A", "grad.D")]
    assert_same_bits({name: got[name][0] for name in rows}, {name: want[name][0] for name in rows})


@pytest.mark.parametrize(("batch", "S"), [(0, 20), (2, 0)])
def test_nothing_to_scan(form, batch, S):
    inputs = draw_scan(torch.bfloat16, batch=batch, S=S)
    got = with_gradients(scan, inputs)
    assert got["y"].shape == inputs["x"].shape and torch.equal(got["final"], inputs["initial"])
    assert not got["grad.D"].any() and got["grad.initial"].any() == bool(batch)
    assert [x.shape for x in ssd._chunk_cumsum_fwd(inputs["dt"], inputs["A"], 16)] == [(batch, 4, -(-S // 16), 16)] * 2


def test_each_stage_matches_the_recording(form):
    saved = recorded()
    B, x, seq_idx, dt, sums = (saved[name] for name in ("B", "x", "seq_idx", "stage.dt", "stage.dA_cumsum"))
    states, entering = saved["stage.chunk_states"], saved["stage.entering_states"]

    exact = {}
    exact["stage.dA_cumsum"], exact["stage.dt"] = ssd._chunk_cumsum_fwd(
        saved["dt"], saved["A"], 64, saved["dt_bias"], dt_softplus=True
    )
    exact["stage.entering_states"], _ = ssd._state_passing_fwd(states.flatten(3), sums[..., -1], None, seq_idx, 64)
    assert_close(exact, {name: saved[name] for name in exact}, torch.float32)

    _, final = ssd._state_passing_fwd(states.flatten(3), sums[..., -1], None, seq_idx, 64)
    narrow = entering.view_as(states)[0].bfloat16()
    rounded = {
        "stage.chunk_states": ssd._chunk_state_fwd(B, x, dt, sums, seq_idx),
        "final_states": final.view(1, 4, 32, 32),
        "varlen_states": ssd.chunk_state_varlen(B[0], x[0], dt[0], sums[0], saved["cu_seqlens"], narrow),
    }
    assert all(result.dtype == saved[name].dtype for name, result in rounded.items())
    assert_close(rounded, {name: saved[name] for name in rounded}, torch.bfloat16, limit=2**-8)


def test_the_differentiable_stages_match_the_recording(form):
    saved = recorded()
    leaves = {name: saved[name].requires_grad_() for name in ("x", "dt", "A", "B", "C", "D", "z", "dt_bias")}
    tokens = {name: leaves[name] for name in ("x", "B", "C", "z")}
    tokens["dt"] = F.softplus(leaves["dt"] + leaves["dt_bias"])
    pieces = [{name: x[:, a:b] for name, x in tokens.items()} for a, b in pairwise(saved["cu_seqlens"].tolist())]
    y = torch.cat([scan(**piece, A=leaves["A"], D=leaves["D"])["y"] for piece in pieces], dim=1)
    y.backward(saved["dy"])
    got = {"y": y.detach()} | {f"grad.{name}": x.grad for name, x in leaves.items()}
    assert_close(got, {name: saved[name] for name in got}, torch.bfloat16)
