"""`mamba_split_conv1d_scan_combined` against the float64 recurrence. Without a GPU its kernels run on the emulator."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from harness import DEVICE, GPU, assert_close, assert_same_bits, mamba3, needs_gpu, poisoned, widened
from plain_mixer import differentiate, normal, numbered, plain_conv, plain_norm, with_gradients
from recording import replayed

split = mamba3.ssd.mamba_split_conv1d_scan_combined
pytestmark = pytest.mark.filterwarnings("ignore:mamba3 takes a slower path")


def plain_split(zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, headdim, ngroups, **options):
    (batch, S, columns), H, P, G, get = zxbcdt.shape, len(A), headdim or D.shape[1], ngroups, options.get
    C, seq_idx = len(conv1d_weight), get("seq_idx")
    N, M = (C - H * P) // (2 * G), (columns - H * P - C - H) // 2
    z0, x0, z, xBC, dt = zxbcdt.split([M, M, H * P, C, H], dim=2)
    xBC = plain_conv(xBC.mT, conv1d_weight, conv1d_bias, seq_idx, activation=get("activation", "silu")).mT
    x, B, C = xBC.split([H * P, G * N, G * N], dim=2)
    B, C = (keys.unflatten(2, (G, 1, N)).repeat_interleave(H // G, dim=2) for keys in (B, C))
    x, dt = x.unflatten(2, (H, P)), functional.softplus(dt + dt_bias).clamp(*get("dt_limit", (0, math.inf)))
    state, ys = get("initial_states", x.new_zeros(batch, H, P, N)), []
    for t in range(S):
        if seq_idx is not None and t > 0:
            state = state * (seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None, None]
        state = (dt[:, t] * A).exp()[..., None, None] * state + (dt[:, t, :, None] * x[:, t])[..., None] * B[:, t]
        ys.append((state * C[:, t]).sum(-1) + D.view(H, -1) * x[:, t])
    y = torch.stack(ys, dim=1).flatten(2)
    if get("rmsnorm_weight") is None:
        y = y * functional.silu(z)
    else:
        y = plain_norm(y, get("rmsnorm_weight"), None, z, get("rmsnorm_eps"), H * P // G, get("norm_before_gate", True))
    y = torch.cat((functional.silu(z0) * x0, y), dim=2)
    if get("outproj_weight") is not None:
        y = functional.linear(y, get("outproj_weight"), get("outproj_bias"))
    return (y, state) if get("return_final_states") else y


def draw(dtype, batch=2, S=37, H=8, P=16, G=2, N=16, M=0, norm=True, project=True, stateful=False, **others):
    torch.manual_seed(S)
    C = H * P + 2 * G * N
    given = {
        "zxbcdt": normal(batch, S, 2 * M + H * P + C + H, dtype=dtype),
        "conv1d_weight": normal(C, 4) / 2,
        "conv1d_bias": normal(C) / 2,
        "dt_bias": normal(H) - 2,
        "A": -normal(H).abs(),
        "D": normal(H),
        "chunk_size": 16,
        "headdim": P,
        "ngroups": G,
    }
    if norm:
        given |= {"rmsnorm_weight": normal(H * P), "rmsnorm_eps": 0.1, "norm_before_gate": False}
    if project:
        given |= {"outproj_weight": normal(24, M + H * P, dtype=dtype) / 8, "outproj_bias": normal(24, dtype=dtype)}
    if stateful:
        given |= {"initial_states": normal(batch, H, P, N), "return_final_states": True}
    return widened(given | others) if dtype == torch.float64 else given | others


CASES = {
    "layer": lambda: {},
    "bare": lambda: {"norm": False, "project": False, "conv1d_bias": None, "activation": None},
    "gate": lambda: {"norm": False, "stateful": True, "D": normal(8, 16), "headdim": None, "outproj_bias": None},
    "packed": lambda: {"stateful": True, "seq_idx": numbered([1, 2, 30, 4], [37]), "dt_limit": (0.05, 0.3)},
    "mlp": lambda: {"M": 8, "norm_before_gate": True, "G": 1, "state_dtype": torch.bfloat16},
    "mlp, gate": lambda: {"M": 3, "norm": False},
    "unaligned": lambda: {"M": 3, "H": 11, "G": 1, "project": False},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_dtypes(case, dtype):
    given = draw(dtype, **CASES[case]())
    got = differentiate(split, given | {"backend": "portable"})
    assert_close(got, differentiate(plain_split, widened(given)), dtype)


@pytest.mark.parametrize("case", CASES)
def test_narrow_dtypes(case, backend):
    dtype = torch.float16 if case in ("gate", "mlp") else torch.bfloat16
    given = draw(dtype, **CASES[case]())
    with nullcontext() if GPU and backend == "portable" else poisoned():
        got = differentiate(split, given | {"backend": backend})
    want = differentiate(plain_split, widened(given))
    assert got.keys() == want.keys() and got["y"].dtype == dtype
    # Those of A, D and dt_bias are a few sums of terms that cancel.
    few = {name: want.pop(name) for name in ("grad.A", "grad.D", "grad.dt_bias")}
    assert_close(got, want, dtype)
    assert_close(got, few, dtype, limit=0.02)
    with torch.no_grad():
        out = split(**given, backend=backend)
    assert torch.equal(out[0] if "final" in got else out, got["y"])


@pytest.mark.parametrize("norm", [False, True], ids=["gate", "norm"])
def test_negative_seq_idx_is_padding(norm, backend):
    seq_idx = torch.tensor([[0] * 20 + [-1] * 17, [-1] * 5 + [0] * 9 + [-1] * 2 + [1] * 21], device=DEVICE)
    given = draw(torch.bfloat16, norm=norm, project=False, seq_idx=seq_idx)
    got, want = differentiate(split, given | {"backend": backend}), differentiate(plain_split, widened(given))
    assert not got["y"][seq_idx < 0].any() and not got["grad.zxbcdt"][seq_idx < 0].any()
    few = {name: want.pop(name) for name in ("grad.A", "grad.D", "grad.dt_bias")}
    assert_close(got, want, torch.bfloat16)
    assert_close(got, few, torch.bfloat16, limit=0.02)


def test_the_reference_agrees():
    given = draw(torch.float64, dt_limit=(0.05, 0.3))
    reference = mamba3.ssd.reference.mamba_split_conv1d_scan_ref
    assert_close(differentiate(split, given), differentiate(reference, given), torch.float64)


def test_an_odd_state_size_and_a_transposed_projection():
    given = draw(torch.float64, S=5, N=3, P=5, stateful=True)
    given["zxbcdt"] = given["zxbcdt"].transpose(0, 2).contiguous().transpose(0, 2)
    assert_close(differentiate(split, given), differentiate(plain_split, given), torch.float64)


def test_only_the_final_states_are_used():
    given = draw(torch.float64, S=5, stateful=True)
    got, want = (differentiate(lambda f=f, **arguments: f(**arguments)[1], given) for f in (split, plain_split))
    assert_close(got, want, torch.float64)


@pytest.mark.parametrize("batch, S", [(0, 5), (2, 0)])
def test_nothing_to_do(batch, S, backend):
    given = draw(torch.bfloat16, batch, S, stateful=True, backend=backend)
    got = differentiate(split, given)
    assert got["y"].shape == (batch, S, 24) and torch.equal(got["final"], given["initial_states"])
    assert not any(got[f"grad.{name}"].any() for name in ("A", "conv1d_weight", "rmsnorm_weight", "outproj_weight"))


def test_a_nan_stays_in_its_sequence(backend):
    given = draw(torch.bfloat16, seq_idx=numbered([10, 20, 7], [37]), backend=backend)
    want = differentiate(split, given, ["zxbcdt"])
    given["zxbcdt"][0, 10:30] = torch.nan
    got = differentiate(split, given, ["zxbcdt"])
    assert got["y"][0, 10:30].isnan().all()
    for name in want:
        got[name][0, 10:30] = want[name][0, 10:30]
    assert_same_bits(got, want)


def test_it_keeps_only_the_scans_output_and_checkpoints(backend):
    given, kept = draw(torch.bfloat16, backend=backend), []
    given["zxbcdt"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x), lambda x: x):
        split(**given)
    inputs = {x.data_ptr() for x in given.values() if torch.is_tensor(x)}
    assert [x.shape for x in kept if x.data_ptr() not in inputs and x.dtype != torch.uint8] == [(2, 37, 128)]


def test_in_a_training_stack(backend):
    given = draw(torch.bfloat16, S=9, backend=backend)
    want = differentiate(split, given)
    assert_same_bits(differentiate(partial(checkpoint, split, use_reentrant=False), given), want)
    assert_same_bits(want, differentiate(split, given, ["zxbcdt", "A", "outproj_bias"]))
    wide = given | {name: given[name].float() for name in ("outproj_weight", "outproj_bias")}
    with torch.autocast(DEVICE, torch.bfloat16):
        got = differentiate(split, wide)
    assert got["grad.outproj_weight"].dtype == torch.float32
    assert_same_bits({name: x.to(want[name].dtype) if "outproj" in name else x for name, x in got.items()}, want)


def test_backward_under_autocast_keeps_float32():
    given = draw(torch.float32, S=9)
    zxbcdt = given["zxbcdt"].requires_grad_()
    out = split(**given)
    (want,) = torch.autograd.grad(out, zxbcdt, out.detach(), retain_graph=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        (got,) = torch.autograd.grad(out, zxbcdt, out.detach())
    assert torch.equal(got, want)


@pytest.mark.parametrize("absent", [(), ("outproj_weight", "outproj_bias", "rmsnorm_weight", "rmsnorm_eps")], ids=len)
def test_the_result_may_be_changed_in_place(absent):
    given = draw(torch.float32, S=9) | dict.fromkeys(absent)
    got = differentiate(lambda **arguments: split(**arguments).mul_(2), given)
    assert_same_bits(got, differentiate(lambda **arguments: 2 * split(**arguments), given))


def test_compiled_with_a_dynamic_length(backend, fresh_compiler):
    compiled = torch.compile(split, fullgraph=True, dynamic=True, backend="aot_eager")
    for S in (9, 20):
        given = draw(torch.bfloat16, S=S, stateful=True, seq_idx=numbered([S - 2, 2], [S]), backend=backend)
        assert_same_bits(differentiate(compiled, given), differentiate(split, given))


@pytest.mark.slow
def test_with_inductor(fresh_compiler):
    given = draw(torch.bfloat16, S=9)
    assert_same_bits(differentiate(torch.compile(split, fullgraph=True), given), differentiate(split, given))


@pytest.mark.parametrize("case", ["layer", "bare", "gate"])
def test_the_fakes_agree(case, backend):
    given = draw(torch.bfloat16, S=5, **CASES[case](), backend=backend)
    want = with_gradients(split, given | {"return_final_states": False})
    with FakeTensorMode() as mode:
        fakes = {name: mode.from_tensor(x) if torch.is_tensor(x) else x for name, x in given.items()}
        got = with_gradients(split, fakes | {"return_final_states": False})
    assert all(
        (got[name].shape, got[name].stride(), got[name].dtype) == (x.shape, x.stride(), x.dtype)
        for name, x in want.items()
    )


@needs_gpu
def test_in_a_cuda_graph():
    seq_idx = numbered([300, 400], [700])
    given = draw(torch.bfloat16, S=700, P=64, N=128, seq_idx=seq_idx, backend="cuda")
    replay = replayed(lambda: with_gradients(split, given))
    given["zxbcdt"].normal_()
    seq_idx.copy_(numbered([700], [1, 699]))
    assert_same_bits(replay(), with_gradients(split, given))


@pytest.mark.parametrize(
    "name, spoil, error",
    [
        ("zxbcdt", lambda x: x[0], ValueError),
        ("zxbcdt", lambda x: x[..., 1:], ValueError),
        ("conv1d_weight", lambda x: x[1:], ValueError),
        ("conv1d_bias", lambda x: x[1:], ValueError),
        ("dt_bias", lambda x: x.to("meta"), ValueError),
        ("A", lambda x: x.long(), TypeError),
        ("D", lambda x: x[:, None], ValueError),
        ("headdim", lambda x: None, TypeError),
        ("ngroups", lambda x: 3, ValueError),
        ("initial_states", lambda x: x[:1], ValueError),
        ("seq_idx", lambda x: x.float(), TypeError),
        ("dt_limit", lambda x: x[::-1], ValueError),
        ("rmsnorm_weight", lambda x: x[1:], ValueError),
        ("rmsnorm_eps", lambda x: None, TypeError),
        ("outproj_weight", lambda x: x.T, ValueError),
        ("outproj_bias", lambda x: x[1:], ValueError),
    ],
)
def test_bad_input_is_named(name, spoil, error):
    given = draw(torch.float32, **CASES["packed"]())
    with pytest.raises(error, match=f"^{name} "):
        split(**given | {name: spoil(given[name])})
