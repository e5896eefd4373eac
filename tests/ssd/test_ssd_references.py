from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from harness import DEVICE, assert_close, mamba3, widened
from ssd_recurrence import draw_scan, recorded, recurrence, with_gradients
from stage_chains import by_chunk, true_scan

ssd = mamba3.ssd
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("S", "chunk_size", "G"), [(1, 8, 1), (16, 8, 2), (23, 5, 4)])
def test_the_combined_reference_is_the_recurrence(dtype, S, chunk_size, G):
    inputs = draw_scan(dtype, S=S, G=G, P=5, N=3)
    inputs["dt_bias"] = inputs.pop("initial")[0, :, 0, 0]

    def ours(**inputs):
        return {"y": ssd.ssd_chunk_scan_combined_ref(**inputs, chunk_size=chunk_size, dt_softplus=True)}

    def truth(dt, dt_bias, **rest):
        return {"y": recurrence(dt=F.softplus(dt + dt_bias), **rest)[0]}

    got, want = with_gradients(ours, inputs), with_gradients(truth, widened(inputs))
    assert got["y"].dtype == dtype
    if S == 1:  # a zero state has nothing to decay
        assert got["grad.A"].abs().max() < 1e-4
        del want["grad.A"]
    assert_close(got, want, dtype)


@pytest.mark.kernels_ci
def test_the_stage_references_carry_a_state():
    inputs = draw_scan(torch.float64, S=21, P=5, N=3)
    inputs["D"] = inputs["D"][:, 0]

    def ours(x, dt, A, B, C, D, z, initial):
        dA_cumsum, dt = by_chunk(dt, A, 8)
        states = ssd.chunk_state_ref(B, x, dt, dA_cumsum)
        entering, final = ssd.state_passing_ref(states.flatten(3), dA_cumsum[..., -1], initial.flatten(2))
        y = ssd.chunk_scan_ref(B, C, x, dt, dA_cumsum, entering.view_as(states), D, z)
        return {"y": y, "final": final.view_as(initial)}

    assert_close(with_gradients(ours, inputs), with_gradients(true_scan, inputs), torch.float64)


def test_strong_decay_leaves_the_gradients_finite():
    inputs = draw_scan(torch.float64, S=20, P=5, N=3)
    del inputs["initial"]
    inputs["A"] = inputs["A"].new_tensor([0, -1e-8, -100, -1e4])
    got = with_gradients(lambda **kw: {"y": ssd.ssd_chunk_scan_combined_ref(**kw, chunk_size=8)}, inputs)
    assert_close(got, with_gradients(lambda **kw: {"y": recurrence(**kw)[0]}, inputs), torch.float64, limit=1e-9)


@pytest.mark.parametrize(("batch", "S"), [(0, 9), (2, 0)])
def test_nothing_to_scan(batch, S):
    inputs = draw_scan(torch.float32, batch=batch, S=S)
    del inputs["initial"]
    assert ssd.ssd_chunk_scan_combined_ref(**inputs, chunk_size=8).shape == (batch, S, 4, 32)


def test_autocast_changes_nothing():
    inputs = draw_scan(torch.float32)
    del inputs["initial"]
    with torch.autocast(DEVICE, torch.bfloat16):
        got = ssd.ssd_chunk_scan_combined_ref(**inputs, chunk_size=16)
    assert torch.equal(got, ssd.ssd_chunk_scan_combined_ref(**inputs, chunk_size=16))


def test_the_combined_reference_matches_the_recording():
    saved = recorded()

    def each_sequence(A, D, dt_bias, **tokens):
        options = {"A": A, "D": D, "dt_bias": dt_bias, "chunk_size": 64, "dt_softplus": True}
        pieces = [{name: x[:, a:b] for name, x in tokens.items()} for a, b in pairwise(saved["cu_seqlens"].tolist())]
        return torch.cat([ssd.ssd_chunk_scan_combined_ref(**piece, **options) for piece in pieces], dim=1)

    leaves = {name: saved[name].double().requires_grad_() for name in ("x", "dt", "A", "B", "C", "D", "z", "dt_bias")}
    y = each_sequence(**leaves)
    y.backward(saved["dy"].double())
    want = {"y": y.detach()} | {f"grad.{name}": x.grad for name, x in leaves.items()}
    assert_close(saved, want, torch.bfloat16)


@pytest.mark.parametrize(
    ("norm", "before", "project", "activation", "M", "S"),
    [(False, True, False, None, 0, 2), (True, True, True, "silu", 0, 19), (True, False, True, "swish", 3, 19)],
)
def test_the_layer_reference_is_its_parts(norm, before, project, activation, M, S):
    H, P, G, N, width = 4, 3, 2, 5, 4
    channels = H * P + 2 * G * N
    shapes = {"zxbcdt": (2, S, 2 * M + H * P + channels + H), "conv1d_weight": (channels, width)}
    shapes |= {"conv1d_bias": (channels,), "dt_bias": (H,), "A": (H,), "D": (H, P) if norm else (H,)}
    shapes |= {"rmsnorm_weight": (H * P,)} if norm else {}
    shapes |= {"outproj_weight": (7, M + H * P), "outproj_bias": (7,)} if project else {}
    generator = torch.Generator().manual_seed(0)
    inputs = {name: torch.randn(shape, generator=generator).double().to(DEVICE) for name, shape in shapes.items()}
    inputs["A"] = -inputs["A"].abs()
    options = {"chunk_size": 8, "dt_limit": (0.2, 1.5), "activation": activation, "rmsnorm_eps": 1e-3, "headdim": P}

    def ours(**inputs):
        return {"y": ssd.mamba_split_conv1d_scan_ref(**inputs, **options, ngroups=G, norm_before_gate=before)}

    def truth(zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, rmsnorm_weight=None, **projection):
        z0, x0, z, xBC, dt = zxbcdt.split([M, M, H * P, channels, H], dim=-1)
        xBC = F.conv1d(F.pad(xBC.mT, (width - 1, 0)), conv1d_weight[:, None], conv1d_bias, groups=channels).mT
        x, B, C = (F.silu(xBC) if activation else xBC).split([H * P, G * N, G * N], dim=-1)
        dt = F.softplus(dt + dt_bias).clamp(0.2, 1.5)
        y = recurrence(x.reshape(2, S, H, P), dt, A, B.reshape(2, S, G, N), C.reshape(2, S, G, N), D)[0].flatten(2)
        y = y if before else y * F.silu(z)
        if norm:
            y = F.rms_norm(y.view(2, S, G, -1), (H * P // G,), eps=1e-3).flatten(2) * rmsnorm_weight
        y = torch.cat((F.silu(z0) * x0, y * F.silu(z) if before else y), dim=-1)
        return {"y": F.linear(y, projection["outproj_weight"], projection["outproj_bias"]) if project else y}

    assert_close(with_gradients(ours, inputs), with_gradients(truth, inputs), torch.float64)
    narrow = {name: x.bfloat16() for name, x in inputs.items()}
    assert ours(**narrow)["y"].dtype == torch.bfloat16
    assert_close(ours(**narrow), truth(**widened(narrow)), torch.bfloat16)
