"""The stages' signatures, and what they refuse."""

import inspect

import pytest
import torch

from harness import DEVICE
from stage_chains import draw_stages, packing, ssd

pytestmark = pytest.mark.kernels_ci

SIGNATURES = {
    "_chunk_cumsum_fwd": "dt A chunk_size dt_bias=None dt_softplus=False dt_limit=(0.0,inf)",
    "_chunk_state_fwd": "B x dt dA_cumsum seq_idx=None states=None states_in_fp32=True",
    "_state_passing_fwd": "states dA_chunk_cumsum initial_states=None seq_idx=None chunk_size=None out_dtype=None",
    "chunk_state_varlen": "B x dt dA_cumsum cu_seqlens chunk_states",
    "chunk_state": "B x dt dA_cumsum states_in_fp32=True",
    "state_passing": "states dA_chunk_cumsum initial_states=None",
    "chunk_scan": "B C x dt dA_cumsum prev_states D=None z=None",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(getattr(ssd, name)).parameters.values()
    assert [str(p.replace(annotation=p.empty)).replace(" ", "") for p in parameters] == SIGNATURES[name].split()


def good_arguments(name):
    given = draw_stages(torch.float32, H=4, G=2) | packing([5, 65]) | {"chunk_size": 64}
    if name == "_chunk_cumsum_fwd":
        given |= {"dt": given["x"][..., 0], "A": given["D"][:, 0], "dt_bias": given["D"][:, 1]}
    elif name == "_chunk_state_fwd":
        given["states"] = given["prev_states"]
    elif name == "chunk_state_varlen":
        given |= {key: given[key][0] for key in ("B", "x", "dt", "dA_cumsum")}
        given["chunk_states"] = given["prev_states"][0]
    return {key: x for key, x in given.items() if key in inspect.signature(getattr(ssd, name)).parameters}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_wrong_rank_dtype_type_or_device_is_named(name):
    function, arguments = getattr(ssd, name), good_arguments(name)
    for key, x in arguments.items():
        if not isinstance(x, torch.Tensor):
            continue
        wrong_dtype = x.int() if x.is_floating_point() else x.float()
        for wrong, error in ((x[None], ValueError), (wrong_dtype, TypeError), (x.tolist(), TypeError)):
            with pytest.raises(error, match=f"^{key} must"):
                function(**arguments | {key: wrong})
        with pytest.raises(ValueError, match="must be on .*meta|must be on meta"):
            function(**arguments | {key: x.to("meta")})


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("_chunk_cumsum_fwd", "A", lambda x: x[1:], r"A must have shape \(H,\) = \(4,\), got \(3,\)"),
        ("_chunk_cumsum_fwd", "dt_bias", lambda x: x[1:], "dt_bias must have shape"),
        ("_chunk_cumsum_fwd", "chunk_size", lambda x: 0, "chunk_size must be positive"),
        ("_chunk_cumsum_fwd", "chunk_size", float, "chunk_size must be an int"),
        ("_chunk_cumsum_fwd", "dt_limit", lambda x: (1.0, 0.0), "dt_limit must be .lowest, highest."),
        ("_chunk_cumsum_fwd", "dt_limit", lambda x: 1.0, "dt_limit must be a pair"),
        ("_chunk_state_fwd", "B", lambda x: x[:, 1:], "B must have shape"),
        ("_chunk_state_fwd", "B", lambda x: x[:, :, [0, 0, 0]], "G = 3 and H = 4"),
        ("_chunk_state_fwd", "x", lambda x: x[..., :0], "x must have H ≥ 1 and P ≥ 1"),
        ("_chunk_state_fwd", "dt", lambda x: x[:, 1:], "dt must have shape"),
        ("_chunk_state_fwd", "dA_cumsum", lambda x: x[..., 1:], "dA_cumsum must have shape"),
        ("_chunk_state_fwd", "seq_idx", lambda x: x[:, 1:], "seq_idx must have shape"),
        ("_chunk_state_fwd", "states", lambda x: x[:, 1:], "states must have shape"),
        ("_state_passing_fwd", "dA_chunk_cumsum", lambda x: x.mT, "dA_chunk_cumsum must have shape"),
        ("_state_passing_fwd", "initial_states", lambda x: x[..., 1:], "initial_states must have shape"),
        ("_state_passing_fwd", "chunk_size", lambda x: None, "seq_idx needs chunk_size"),
        ("_state_passing_fwd", "chunk_size", lambda x: 32, "seq_idx must have 1 rows with the tokens of 2 chunks"),
        ("_state_passing_fwd", "out_dtype", lambda x: torch.int32, "out_dtype must be"),
        ("chunk_state_varlen", "cu_seqlens", lambda x: x[:1], "cu_seqlens must have shape"),
        ("chunk_state_varlen", "chunk_states", lambda x: x[1:], "chunk_states must have shape"),
        ("chunk_scan", "C", lambda x: x[:, :, :1], "C must have shape"),
        ("chunk_scan", "prev_states", lambda x: x[..., 1:], "prev_states must have shape"),
        ("chunk_scan", "D", lambda x: x[0], r"D must have shape \(H,\) = \(4,\) or \(H, P\)"),
        ("chunk_scan", "z", lambda x: x[:, 1:], "z must have shape"),
    ],
)
def test_a_wrong_size_or_option_is_named(name, key, change, message):
    arguments = good_arguments(name)
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(ssd, name)(**arguments | {key: change(arguments.get(key))})


def test_too_few_chunks_leave_the_callers_states_alone():
    arguments = good_arguments("_chunk_state_fwd")
    states = torch.ones(1, 1, 4, 32, 32, device=DEVICE)
    short = {name: arguments[name][:, :, :1] for name in ("dt", "dA_cumsum")}
    with pytest.raises(ValueError, match="dt must have chunks that hold the 70 tokens"):
        ssd._chunk_state_fwd(**arguments | short | {"states": states})
    assert (states == 1).all()
