"""The layer's parameters, its values and gradients, and its place in a training stack."""

import copy
import inspect
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from harness import DEVICE, GPU, assert_close, assert_same_bits, mamba3, offsets
from plain_layer import KINDS, differentiate, exact, make_input, make_layer

# bfloat16 projections round the scan's inputs too, which the scan's own table leaves out.
LAYER_BFLOAT16 = 0.03
FLOAT32_NAMES = ["dt_bias", "B_bias", "C_bias", "mimo_x", "mimo_z", "mimo_o", "D"]


def test_constructor():
    parameters = inspect.signature(mamba3.Mamba3).parameters.values()
    assert " ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters) == (
        "d_model d_state=128 expand=2 headdim=64 ngroups=1 rope_fraction=0.5 dt_min=0.001 dt_max=0.1 "
        "dt_init_floor=0.0001 A_floor=0.0001 is_outproj_norm=False is_mimo=False mimo_rank=4 "
        "fuse_pregate_headwise_norm=True chunk_size=64 dropout=0.0 layer_idx=None n_layer=None device=None dtype=None "
        "kwargs"
    )


def test_parameters_and_their_first_values():
    torch.manual_seed(0)
    layer = mamba3.Mamba3(512, 18, 2, 2, 2, is_mimo=True, is_outproj_norm=True, dtype=torch.bfloat16, unknown=1)
    H, P, R, N, Na = 512, 2, 4, 18, 4
    assert {name: tuple(x.shape) for name, x in layer.state_dict().items()} == {
        "in_proj.weight": (2 * H * P + 2 * R * 2 * N + 3 * H + Na, 512),
        "out_proj.weight": (512, H * P),
        "norm.weight": (H * P,),
        **dict.fromkeys(("dt_bias", "D"), (H,)),
        **dict.fromkeys(("B_bias", "C_bias"), (H, R, N)),
        **dict.fromkeys(("B_norm.weight", "C_norm.weight"), (N,)),
        **dict.fromkeys(("mimo_x", "mimo_z", "mimo_o"), (H, R, P)),
    }
    for name, x in layer.named_parameters():
        assert x.dtype == (torch.float32 if name in FLOAT32_NAMES else torch.bfloat16), name
        if "proj" not in name and name != "dt_bias":
            assert (x == (0.25 if name in ("mimo_x", "mimo_o") else 1)).all(), name
    spread = (torch.nn.functional.softplus(layer.dt_bias) / 0.001).log() / math.log(100)
    assert (spread.sort().values - torch.linspace(0, 1, H)).abs().max() < 0.07
    siso = mamba3.Mamba3(64)
    assert siso.B_bias.shape == (2, 1, 128) and not any("mimo" in name for name in siso.state_dict())


def test_no_weight_decay_survives_what_makes_new_parameters():
    def marked(layer):
        return [name for name, x in layer.named_parameters() if getattr(x, "_no_weight_decay", False)]

    layer, assigned = make_layer(), mamba3.Mamba3(32, 32, headdim=32, is_mimo=True, device="meta")
    assigned.load_state_dict(layer.state_dict(), assign=True)
    others = [copy.deepcopy(layer), assigned, mamba3.Mamba3(64, device="meta").to_empty(device="cpu")]
    assert [marked(x) for x in (layer, *others)] == [["dt_bias", "D"]] * 4


@pytest.mark.kernels_ci
@pytest.mark.parametrize("kind", KINDS)
def test_float32(kind):
    layer, u = make_layer(kind, A_floor=0.7), make_input(2, 21)
    assert_close(differentiate(layer, u), exact(layer, u), torch.float32)


@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16(kind, backend):
    layer, u = make_layer(kind, torch.bfloat16, backend=backend), make_input(2, 40, torch.bfloat16)
    want = exact(layer, u)
    assert_close(differentiate(layer, u), want, torch.bfloat16, limit=LAYER_BFLOAT16)
    with torch.inference_mode():
        assert_close({"y": layer(u)}, {"y": want["y"]}, torch.bfloat16, limit=0.015)


def test_boundaries_of_both_kinds():
    layer, u, lengths = make_layer(), make_input(1, 24), (3, 9, 1, 11)
    seq_idx = torch.tensor([0] * 3 + [1] * 9 + [0] * 1 + [1] * 11, device=DEVICE)
    want = exact(layer, u, cu_seqlens=offsets(lengths))
    assert_close(differentiate(layer, u, cu_seqlens=offsets(lengths)), want, torch.float32)
    assert_close(differentiate(layer, u, cu_seqlens=offsets(lengths), seq_idx=seq_idx[None]), want, torch.float32)
    assert_close(differentiate(layer, u, seq_idx=seq_idx[None]), want, torch.float32)
    assert_close({"y": layer(u.view(2, 12, -1), seq_idx.view(2, 12)).view(u.shape)}, {"y": want["y"]}, torch.float32)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)], ids=str)
def test_no_tokens(shape):
    layer, u = make_layer(), make_input(*shape)
    got = differentiate(layer, u, seq_idx=torch.zeros(shape, dtype=torch.int32, device=DEVICE))
    assert got["y"].shape == u.shape and not got["grad.in_proj.weight"].any()


def test_autocast_with_float32_parameters(backend):
    layer, u = make_layer(backend=backend), make_input(2, 40)
    got = differentiate(layer, u, torch.autocast(DEVICE, torch.bfloat16)(layer.forward))
    assert got["y"].dtype == torch.bfloat16 and got["grad.in_proj.weight"].dtype == torch.float32
    assert_close(got, exact(layer, u), torch.bfloat16, limit=LAYER_BFLOAT16)


def test_moved_to_bfloat16(backend):
    layer, u = make_layer(backend=backend).to(torch.bfloat16), make_input(2, 40, torch.bfloat16)
    got = differentiate(layer, u)
    assert {x.dtype for x in got.values()} == {torch.bfloat16}
    assert_close(got, exact(layer, u), torch.bfloat16, limit=LAYER_BFLOAT16)


def test_built_on_the_meta_device():
    with torch.device("meta"):
        layer = mamba3.Mamba3(32, is_mimo=True, is_outproj_norm=True)
        assert layer(torch.empty(2, 9, 32)).shape == (2, 9, 32)
    layer.to_empty(device="cpu")
    torch.manual_seed(0)
    for module in (layer.in_proj, layer, layer.B_norm, layer.C_norm, layer.norm, layer.out_proj):
        module.reset_parameters()
    torch.manual_seed(0)
    assert_same_bits(layer.state_dict(), mamba3.Mamba3(32, is_mimo=True, is_outproj_norm=True).state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    layer, u = make_layer(dtype=torch.bfloat16), make_input(2, 40, torch.bfloat16)
    got = differentiate(layer, u, lambda u: checkpoint(layer, u, use_reentrant=reentrant))
    if reentrant:  # its first pass has no gradients, and so runs the fused kernels
        assert_close({"y": got.pop("y")}, {"y": layer(u)}, torch.bfloat16)
    want = differentiate(layer, u)
    assert_same_bits(got, {name: want[name] for name in got})


@pytest.mark.slow
def test_compiles_once_for_every_length(fresh_compiler):
    layer = make_layer("mimo with the norm")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="inductor" if GPU else "aot_eager")
    for i, S in enumerate((21, 50)):
        u, seq_idx = make_input(3, S), (torch.arange(3 * S, device=DEVICE) // 13).view(3, S).clone()
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            got = differentiate(layer, u, compiled, seq_idx=seq_idx)
        assert_close(got, differentiate(layer, u, seq_idx=seq_idx), torch.float32, limit=1e-5)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"headdim": 48}, ValueError, "headdim must divide expand · d_model = 64, got 48"),
        ({"ngroups": 3}, ValueError, "ngroups must divide the 2 heads, got 3"),
        ({"d_state": 31}, ValueError, "d_state must be even"),
        ({"d_state": 32.0}, TypeError, "d_state must be an int"),
        ({"mimo_rank": 0}, ValueError, "mimo_rank must be positive"),
        ({"rope_fraction": 2}, ValueError, "rope_fraction must be from 0 to 1"),
        ({"dt_min": 0}, ValueError, "dt_min must be above 0"),
        ({"A_floor": -1}, ValueError, "A_floor must be at least 0"),
        ({"backend": "triton"}, ValueError, "backend must be"),
    ],
)
def test_bad_sizes(options, error, message):
    with pytest.raises(error, match=message):
        make_layer(**options)


def test_bad_input():
    layer, u = make_layer(), make_input(2, 5)
    with pytest.raises(ValueError, match=r"u must have shape \(B, S, d_model\) with d_model = 32, got \(5, 32\)"):
        layer(u[0])
    with pytest.raises(ValueError, match=r"seq_idx must have shape \(B, S\) = \(2, 5\), got \(5,\)"):
        layer(u, seq_idx=torch.zeros(5, dtype=torch.int32, device=DEVICE))
    with pytest.raises(TypeError, match="seq_idx must be int32 or int64"):
        layer(u, seq_idx=u[..., 0])
    with pytest.raises(ValueError, match="cu_seqlens needs B = 1"):
        layer(u, cu_seqlens=offsets((2, 3)))


def test_an_unknown_keyword_gets_a_warning_at_the_callers_line():
    with pytest.warns(UserWarning, match="unknown keyword") as caught:
        layer = mamba3.Mamba3(32, headdim=16, bakend="cuda", backend="portable", batch_invariant=False)
        state = layer.allocate_inference_cache(1, ssm_type=torch.bfloat16)
        layer.step(torch.ones(1, 32), *state, state_index=None, state_indices=None)
        mamba3.Mamba3Config(32, 1, 8, ssm_cfg={"d_stat": 16, "mimo": True, "dropout": 0.0, "headdim": 16})
    assert [str(warning.message) for warning in caught] == [
        "Mamba3 ignores the unknown keyword 'bakend'",
        "Mamba3.allocate_inference_cache ignores the unknown keyword 'ssm_type'",
        "Mamba3.step ignores the unknown keyword 'state_index'",
        "ssm_cfg ignores the unknown keywords 'd_stat', 'mimo'",
    ]
    assert {warning.filename for warning in caught} == {__file__}
