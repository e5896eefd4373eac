"""`rmsnorm_fn` against float64. Without a GPU its kernels run on the emulator."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from harness import DEVICE, assert_close, assert_same_bits, mamba3, needs_gpu
from plain_mixer import DTYPES, compare, differentiate, normal, plain_norm, with_gradients
from recording import replayed

norm = mamba3.ssd.rmsnorm_fn
check = partial(compare, norm, plain_norm)
orders = pytest.mark.parametrize("norm_before_gate", [False, True])


def draw(dtype=torch.float32, rows=5, groups=2, size=64, **others):
    torch.manual_seed(size)
    width = groups * size
    x, z = normal(1, rows, width, dtype=dtype), normal(1, rows, width + 24, dtype=dtype)[..., 8:-16]
    return {"x": x, "weight": normal(width), "z": z, "eps": 0.1, "group_size": size} | others


@orders
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sizes(dtype, norm_before_gate, backend):
    sizes = [(300, 3, 8), (70, 5, 72), (37, 1, 512), (9, 3, 520), (11, 2, 960), (3, 1, 5120), (3, 2, 8192)]
    for rows, groups, size in sizes:
        check(draw(dtype, rows, groups, size, norm_before_gate=norm_before_gate), backend)


@orders
def test_no_gate_and_other_dtypes(norm_before_gate, backend):
    given = draw(torch.bfloat16, norm_before_gate=norm_before_gate)
    check(given | {"z": None, "group_size": None, "eps": 0, "weight": given["weight"].bfloat16()}, backend)
    check(given | {"x": given["x"].float(), "weight": given["weight"].half()}, backend)


@orders
def test_large_gates_and_zeros(norm_before_gate, backend):
    given = draw(norm_before_gate=norm_before_gate)
    given["z"][0, 0, :2], given["x"][0, 1] = torch.tensor([-200.0, 200.0]), 0
    check(given, backend)


def test_a_nan_stays_in_its_group(backend):
    given = draw(torch.bfloat16, size=72, norm_before_gate=False, backend=backend)
    want = differentiate(norm, given, ["x", "z"])
    given["z"][0, 2, 72] = torch.nan
    got = differentiate(norm, given, ["x", "z"])
    for name in want:
        assert got[name][0, 2, 72:].isnan().all()
        got[name][0, 2, 72:] = want[name][0, 2, 72:]
    assert_same_bits(got, want)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_unaligned_rows_are_copied_with_a_warning(backend, unwarned):
    given = draw(z=normal(1, 5, 131)[..., 3:], x=normal(1, 128, 5).mT, weight=normal(128, 2)[:, 1])
    with pytest.warns(UserWarning, match="copies x and z"):
        check(given, backend)


def test_a_cotangent_without_strides(backend):
    given = draw(backend=backend)
    x = given["x"].requires_grad_()
    out = norm(**given)
    (want,) = torch.autograd.grad(out, x, torch.ones_like(out), retain_graph=True)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], want)


def test_no_rows(backend):
    got = differentiate(norm, draw(rows=0, backend=backend))
    assert got["y"].shape == (1, 0, 128) and not got["grad.weight"].any()


@orders
def test_what_the_kernels_do_not_take(norm_before_gate):
    for given in (draw(size=7), draw(size=8200), draw(bias=normal(128)), draw(torch.float64)):
        check(given | {"norm_before_gate": norm_before_gate}, "portable")
        with pytest.raises(RuntimeError, match="cannot serve"):
            norm(**given, backend="cuda")


def test_in_a_training_stack(backend, fresh_compiler):
    compiled = torch.compile(norm, fullgraph=True, dynamic=True, backend="aot_eager")
    for given in (draw(backend=backend), draw(rows=9, group_size=None, backend=backend)):
        want = differentiate(norm, given)
        assert_same_bits(differentiate(compiled, given), want)
    assert_same_bits(differentiate(partial(checkpoint, norm, use_reentrant=False), given), want)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_same_bits(differentiate(norm, given), want)
    tensors = [x.requires_grad_() for x in (normal(3, 16), normal(3, 16), normal(16))]
    results = torch.library.opcheck(
        mamba3._ops.ops.gated_norm_forward.default, (*tensors, None, 0.1, 8, False, backend)
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "name, spoil, error",
    [
        ("x", lambda x: x.sum(), ValueError),
        ("x", lambda x: x.long(), TypeError),
        ("z", lambda x: x[0], ValueError),
        ("weight", lambda x: x[1:], ValueError),
        ("weight", lambda x: x.to("meta"), ValueError),
        ("group_size", lambda x: 48, ValueError),
        ("group_size", lambda x: 64.0, TypeError),
        ("eps", lambda x: -1, ValueError),
    ],
)
def test_bad_input_is_named(name, spoil, error):
    given = draw()
    with pytest.raises(error, match=f"^{name} "):
        norm(**given | {name: spoil(given[name])})


@needs_gpu
@pytest.mark.parametrize("groups, size", [(1, 4096), (8, 960), (64, 64)])
def test_a_layer_in_a_cuda_graph(groups, size):
    given = draw(torch.bfloat16, 3001, groups, size, norm_before_gate=False, backend="cuda")
    replay = replayed(lambda: with_gradients(norm, given))
    given["x"].normal_()
    assert_same_bits(replay(), with_gradients(norm, given))
    assert_close(replay(), with_gradients(norm, given | {"backend": "portable"}), torch.bfloat16, limit=4e-3)


@needs_gpu
def test_offsets_past_32_bits():
    x, z = torch.randn(2**16 + 8, 2**15, dtype=torch.bfloat16, device=DEVICE)[:, :1024].chunk(2, dim=1)
    given = {"x": x, "weight": normal(512), "z": z, "backend": "cuda"}
    assert_same_bits(with_gradients(norm, given), with_gradients(norm, given | {"x": x.clone(), "z": z.clone()}))
