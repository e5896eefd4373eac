"""Bad input raises before anything runs, and the message names the argument, what it got and what it needs."""

import math
import re
from dataclasses import replace

import pytest
import torch

from harness import DEVICE, STATEFUL, assert_same_bits, draw, keywords, mamba3, outputs

pytestmark = pytest.mark.kernels_ci

CASE = replace(STATEFUL, B=1, S=9, H=6, G=2, P=32, N=64, R=4, Na=5, norm=True)
TENSORS = [
    *("q", "k", "v", "q_bias", "k_bias", "mimo_v", "mimo_o", "angles", "adt", "dt", "trap", "z", "mimo_z", "D"),
    *("norm_weight", "initial.angle", "initial.ssm", "initial.k", "initial.v"),
]


@pytest.fixture(autouse=True)
def compiled_checks(request):
    if DEVICE == "cpu" and "on_the_cpu" not in request.node.name:
        request.getfixturevalue("emulator")


@pytest.fixture
def problem():
    return draw(CASE, torch.bfloat16)


def refused(problem, error, *parts):
    # Without return_state a call on a GPU meets the compiled operator's checks first.
    for forward in (mamba3.forward, mamba3.reference.forward):
        for return_state in (False, True):
            with pytest.raises(error, match=".*".join(map(re.escape, parts))):
                outputs(forward, problem.with_options(return_state=return_state))


def spelt(name):
    return name.replace("initial.", "initial_state.") + " must"


@pytest.mark.parametrize("name", TENSORS)
def test_each_tensor(name, problem):
    x = problem.inputs[name]
    refused(problem.with_inputs({name: x[None]}), ValueError, spelt(name), f"{(1, *x.shape)}")
    refused(problem.with_inputs({name: x.int()}), TypeError, spelt(name), "float32", "got torch.int32")
    refused(problem.with_inputs({name: x.to(torch.complex64)}), TypeError, spelt(name), "got torch.complex64")
    refused(problem.with_inputs({name: 1.0}), TypeError, spelt(name), "a tensor, got float")
    if name != "v":
        refused(problem.with_inputs({name: x.to("meta")}), ValueError, spelt(name), DEVICE, "got meta")


@pytest.mark.parametrize("name", [name for name in TENSORS if name not in ("q", "v")])
def test_each_axis(name, problem):
    x = problem.inputs[name]
    for axis in range(x.dim() - (name == "angles")):  # the last axis of angles is what sets Na
        wrong = torch.cat((x, x), dim=axis)
        parts = spelt(name), f"= {tuple(x.shape)}", f"got {tuple(wrong.shape)}"
        refused(problem.with_inputs({name: wrong}), ValueError, *parts)


@pytest.mark.parametrize("name", ["q", "k", "v", "q_bias", "k_bias", "angles", "adt", "dt", "trap", "initial.k"])
def test_required_tensor_is_none(name, problem):
    refused(problem.with_inputs({name: None}), TypeError, spelt(name), "a tensor, got None")


@pytest.mark.parametrize(
    "size, message",
    [
        ({"G": 4}, "must divide the heads of v, got G = 4 and H = 6"),
        ({"Na": 33}, "angles must have Na ≤ N/2 = 32, got Na = 33"),
        ({"N": 63}, "an even N"),
        ({"G": 0}, "G ≥ 1"),
        ({"R": 0}, "R ≥ 1"),
        ({"H": 0}, "H ≥ 1"),
        ({"P": 0}, "P ≥ 1"),
    ],
)
def test_sizes_that_do_not_fit(size, message):
    refused(draw(replace(CASE, **size), torch.bfloat16), ValueError, message)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"z": None}, ValueError, "mimo_z needs z"),
        ({"rotary": "full"}, ValueError, "rotary must be 'half' or 'interleaved', got 'full'"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be positive, got 0"),
        ({"chunk_size": 16.0}, TypeError, "chunk_size must be an int, got float"),
        ({"norm_eps": -1.0}, ValueError, "norm_eps must be at least 0, got -1.0"),
        ({"norm_eps": math.nan}, ValueError, "norm_eps must be at least 0, got nan"),
        ({"norm_eps": None}, TypeError, "norm_eps must be a number, got NoneType"),
        ({"initial_state": {}}, TypeError, "initial_state must be a State (angle, ssm, k, v), got dict"),
        ({"initial_state": ()}, ValueError, "initial_state must have 4 fields (angle, ssm, k, v), got 0"),
        ({"cu_seqlens": [0, 9]}, TypeError, "cu_seqlens must be a tensor, got list"),
    ],
)
def test_options(options, error, message, problem):
    refused(problem.with_options(**options), error, message)


def test_unknown_backend(problem):
    with pytest.raises(ValueError, match="backend must be 'auto', 'cuda' or 'portable', got 'triton'"):
        mamba3.forward(**keywords(problem), backend="triton")


def test_form_of_the_offsets(problem):
    good = torch.tensor([0, 9], device=DEVICE)
    refused(problem.with_options(cu_seqlens=good.float()), TypeError, "cu_seqlens must be int32 or int64, got")
    refused(problem.with_options(cu_seqlens=good.to("meta")), ValueError, "cu_seqlens must be on", "got meta")
    refused(problem.with_options(cu_seqlens=good[None]), ValueError, "cu_seqlens must have shape", "got (1, 2)")
    refused(problem.with_options(cu_seqlens=good[:1]), ValueError, "cu_seqlens must have shape", "got (1,)")
    refused(problem.with_options(cu_seqlens=good[[0, 0, 1]]), ValueError, "initial_state.angle", "= (2, 6, 5)")
    batch = draw(replace(CASE, B=2), torch.bfloat16)
    refused(batch.with_options(cu_seqlens=good), ValueError, "cu_seqlens needs B = 1, got B = 2")


@pytest.mark.parametrize(
    "values, message",
    [
        ([1, 4, 6, 9], "must run from 0 to at most S = 9, got 1 to 9"),
        ([0, 4, 6, 10], "must run from 0 to at most S = 9, got 0 to 10"),
        ([0, 6, 4, 9], "must not decrease, got 4 after 6 at index 2"),
        ([0, -1, 4, 9], "must not decrease, got -1 after 0 at index 1"),
    ],
)
def test_values_of_offsets_on_the_cpu(values, message):
    problem = draw(replace(CASE, lengths=(4, 2, 3)), torch.bfloat16).map(lambda _, x: x.cpu())
    before = problem.map(lambda _, x: x.clone())
    refused(problem.with_options(cu_seqlens=torch.tensor(values)), ValueError, f"cu_seqlens {message}")
    assert_same_bits(problem.inputs, before.inputs)
