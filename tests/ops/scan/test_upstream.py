"""`mamba3_mimo` and `mamba3_siso_combined`. test_fixtures.py holds them to upstream's recorded results."""

import inspect
from dataclasses import replace

import pytest
import torch

from forms import as_mimo, as_siso
from harness import (
    FLOAT64,
    GPU,
    Case,
    assert_close,
    assert_same_bits,
    draw,
    evaluate,
    keywords,
    mamba3,
    outputs,
    truth,
)

MIMO = Case(S=37, H=2, P=32, N=32, Na=8, final=True)
SISO = replace(MIMO, R=1, mimo=False, rotary="interleaved", initial=True)


@pytest.fixture(params=["kernels"] if GPU else ["emulated", "portable"])
def each_backend(request):
    if request.param == "emulated":
        request.getfixturevalue("emulator")


def test_signatures():
    def spelt(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters)

    assert spelt(mamba3.mamba3_mimo) == (
        "Q K V ADT DT Trap Q_bias K_bias MIMO_V MIMO_Z MIMO_Out Angles D Z chunk_size rotary_dim_divisor dtype "
        "return_state=False cu_seqlens=None fuse_pregate_headwise_rms_norm=False outproj_norm_weight=None "
        "outproj_norm_eps=1e-05"
    )
    assert spelt(mamba3.mamba3_siso_combined) == (
        "Q K V ADT DT Trap Q_bias K_bias Angles D=None Z=None Input_States=None chunk_size=64 "
        "return_final_states=False cu_seqlens=None"
    )


@pytest.mark.parametrize(
    "form, case",
    [
        (as_mimo, MIMO),
        (as_mimo, replace(MIMO, lengths=(5, 20, 1), norm=True, Na=16)),
        (as_mimo, replace(MIMO, gate=False, skip=False, final=False)),
        (as_siso, SISO),
        (as_siso, replace(SISO, lengths=(5, 70, 1), G=2)),
        (as_siso, replace(SISO, gate=False, skip=False, initial=False, final=False)),
    ],
    ids=lambda x: getattr(x, "__name__", None) or str(x),
)
def test_they_are_forward(form, case, each_backend):
    problem = draw(case, torch.bfloat16)
    assert_same_bits(evaluate(form, problem), evaluate(mamba3.forward, problem))


def ranks_one_by_one(**given):
    """Each rank's y, through a `mimo_o` that picks it."""
    H, R, _ = given["q_bias"].shape
    picks = torch.eye(R).to(given["v"])[:, None, :, None].expand(R, H, R, given["v"].shape[3])
    results = [FLOAT64.forward(**given | {"mimo_o": pick, "return_state": True}) for pick in picks]
    return torch.stack([y for y, _ in results], dim=2), results[0][1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "case", [MIMO, replace(MIMO, R=3, P=80, gate=False), replace(MIMO, R=1, lengths=(70, 0, 3))], ids=str
)
def test_ranks_come_back_unsummed(case, dtype, each_backend):
    problem = draw(case, dtype)
    del problem.inputs["mimo_o"]
    B, S, H, P = problem.inputs["v"].shape
    problem.cotangents["y"] = torch.randn(B, S, case.R, H, P, generator=torch.Generator().manual_seed(0)).to(
        problem.inputs["v"]
    )
    got = evaluate(as_mimo, problem)
    assert got["y"].dtype == dtype and got["y"].is_contiguous()
    assert_close(got, evaluate(ranks_one_by_one, problem.map(lambda _, x: x.double())), dtype)


def test_unsummed_ranks_compile(fresh_compiler):
    problem = draw(replace(MIMO, gate=False), torch.bfloat16)
    del problem.inputs["mimo_o"], problem.cotangents["y"]
    compiled = torch.compile(as_mimo, fullgraph=True, backend="aot_eager")
    assert_same_bits(evaluate(compiled, problem), evaluate(as_mimo, problem))


def test_siso_runs_in_bfloat16():
    problem = draw(SISO, torch.float32)
    got = outputs(as_siso, problem)
    assert got["y"].dtype == torch.bfloat16
    assert_close(got, truth(problem, gradients=False), torch.bfloat16)


def test_what_upstream_lets_pass():
    given = keywords(draw(replace(MIMO, norm=True, final=False), torch.bfloat16))
    assert torch.equal(as_mimo(**given | {"z": None}), as_mimo(**given | {"z": None, "mimo_z": None}))
    assert torch.equal(as_mimo(**given | {"norm_weight": given["norm_weight"].flatten()}), as_mimo(**given))
    ones = as_mimo(**given | {"norm_weight": torch.ones_like(given["norm_weight"])})
    assert torch.equal(as_mimo(**given | {"norm_weight": None}, fuse_pregate_headwise_rms_norm=True), ones)
    assert torch.equal(as_mimo(**given, fuse_pregate_headwise_rms_norm=False), as_mimo(**given | {"norm_weight": None}))


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"rotary_dim_divisor": 2}, ValueError, "Angles must have N // rotary_dim_divisor = 32 // 2 angles, got 8"),
        ({"dtype": "bfloat16"}, TypeError, "dtype must be a floating torch.dtype"),
        ({"mimo_o": None}, ValueError, "fuse_pregate_headwise_rms_norm needs MIMO_Out"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        as_mimo(**keywords(draw(replace(MIMO, norm=True), torch.bfloat16)) | change)


def test_siso_refuses_a_rank_axis():
    x = draw(SISO, torch.bfloat16).inputs
    with pytest.raises(ValueError, match=r"Q must have the axes \(B, S, G, N\)"):
        mamba3.mamba3_siso_combined(
            *(x[name] for name in ["q", "k", "v", "adt", "dt", "trap", "q_bias", "k_bias", "angles"])
        )
