"""mHC's results and gradients, over sizes, dtypes, layouts and values."""

import importlib
import itertools
import math

import pytest
import torch

from harness import DEVICE, GPU, assert_same_bits, error, mamba3, needs_gpu
from mhc_problems import BF16, NAMES, assert_near, check, cotangent, draw, each_tensor, mhc, named, with_gradients


@pytest.mark.kernels_ci
@pytest.mark.parametrize("name", NAMES)
def test_each_function_matches_its_reference(form, name):
    arguments = draw(name, (3, 301) if GPU else (2, 3), h=1280 if GPU else 48, weighted=True)
    got = check(name, arguments)
    assert all(x.is_contiguous() for x in got.values())
    assert got["out"].dtype == (torch.float32 if name == "sinkhorn_normalize" else BF16)
    assert_same_bits(with_gradients(getattr(mhc, name), arguments), got)
    with torch.inference_mode():
        assert_same_bits(got, named(getattr(mhc, name)(**arguments)))


def test_the_references_follow_the_definitions():
    n, h, eps = 2, 3, 0.01
    arguments = draw("mhc_pre", (), n, h, torch.float64, weighted=True)
    options = {"norm_eps": 0.1, "pre_eps": 0.2, "post_mult_value": 3.0, "sinkhorn_eps": eps, "sinkhorn_repeat": 2}
    layer_input, (post, comb) = mhc.mhc_pre_ref(**arguments, **options)
    stream, fn, scale, base, weight = (
        arguments[k].tolist() for k in ["residual", "fn", "scale", "base", "norm_weight"]
    )
    r = sum(stream, [])
    m = [sum(map(math.prod, zip(row, weight, r, strict=True))) for row in fn]
    z = [m[k] / math.sqrt(sum(x * x for x in r) / (n * h) + 0.1) * scale[min(k // n, 2)] + base[k] for k in range(8)]
    gates = [1 / (1 + math.exp(-x)) for x in z]
    want = [[math.exp(x) / sum(map(math.exp, row)) + eps for x in row] for row in (z[4:6], z[6:])]
    for _ in range(3):  # columns, rows, columns
        want = [[x / (sum(column) + eps) for x in column] for column in zip(*want, strict=True)]
    assert comb.T.flatten().tolist() == pytest.approx(sum(want, []))
    assert post.flatten().tolist() == pytest.approx([3 * x for x in gates[2:4]])
    mixed = [sum((gates[i] + 0.2) * stream[i][c] for i in range(n)) for c in range(h)]
    assert layer_input.tolist() == pytest.approx(mixed)

    first = {key: arguments[key][:size] for key, size in (("fn", n), ("scale", 1), ("base", n))}
    assert mhc.mhc_head_ref(**arguments | first, norm_eps=0.1, pre_eps=0.2).tolist() == pytest.approx(mixed)
    out = mhc.mhc_post_ref(layer_input, arguments["residual"], post, comb)
    for j, c in itertools.product(range(n), range(h)):
        value = 3 * gates[n + j] * mixed[c] + sum(want[j][i] * stream[i][c] for i in range(n))
        assert out[j, c].item() == pytest.approx(value)


@needs_gpu
@pytest.mark.parametrize("h", [1280, 2560, 7168])
def test_post_at_full_size(h):
    for batch in (1, 2):
        arguments = draw("mhc_post", (batch, 4096), h=h)
        got, want = (with_gradients(function, arguments) for function in (mhc.mhc_post, mhc.mhc_post_ref))
        for key in want:
            limits = {"atol": 1e-4, "rtol": 1e-4} if key.endswith("_mix") else {}
            torch.testing.assert_close(got[key], want[key], **limits)


@needs_gpu
def test_pre_at_full_size():
    check("mhc_pre", draw("mhc_pre", (2, 1024), h=7168, weighted=True))


@pytest.mark.parametrize(("n", "h", "M"), [(4, 256, 24), (4, 208, 4), (6, 144, 48), *[(4, 7168, 24)] * GPU])
def test_the_projection_with_paired_terms_keeps_float32s_accuracy(n, h, M, triton_kernels, monkeypatch):
    projection = importlib.import_module(f"{mamba3.__name__}.ops.mhc.kernels.projection")
    monkeypatch.setattr(projection, "FORWARD", projection.FORWARD._replace(paired=True))  # as a wide stream's is
    torch.manual_seed(0)
    stream, fn = torch.randn(2000 if GPU else 5, n, h, device=DEVICE).to(BF16), torch.randn(M, n * h, device=DEVICE)
    products, squares = projection.project(mamba3.ops.mhc.args.Pre(stream, fn, fn[0, :3], fn[:, 0], 1e-6, 1e-6))
    rows = stream.flatten(1).double()
    assert error(products.sum(0), rows @ fn.double().T) < 1e-6
    assert error(squares.sum(0), rows.square().sum(1)) < 1e-6


@pytest.mark.parametrize("name", ["mhc_post", "mhc_pre"])
@pytest.mark.parametrize(
    ("lead", "n", "h", "dtype"),
    [
        ((), 2, 1, BF16),
        ((2, 1, 2), 3, 100, torch.float16),
        ((3,), 5, 130, torch.float32),
        ((3,), 8, 16, BF16),
        # Each n compiles kernels of its own, and these two have the tiles of 5 and 8.
        *([] if GPU else [((2,), 6, 7, BF16), ((2,), 7, 9, BF16)]),
    ],
    ids=str,
)
def test_sizes_and_dtypes(form, name, lead, n, h, dtype):
    check(name, draw(name, lead, n, h, dtype))


@pytest.mark.parametrize("name", ["mhc_head", "sinkhorn_normalize", "expand_to_mhc"])
def test_an_odd_size_of_the_others(form, name):
    check(name, draw(name, (5,), 3, 21, torch.float32))


def test_sums_that_are_split_among_programs(triton_kernels, monkeypatch):
    monkeypatch.setattr(importlib.import_module(f"{mamba3.__name__}.ops.mhc.kernels.projection"), "MIN_STEPS", 1)
    check("mhc_head", draw("mhc_head", (131,), n=2, h=144))


@pytest.mark.parametrize("name", NAMES)
def test_float64(name):
    check(name, draw(name, n=3, dtype=torch.float64, weighted=True))


@pytest.mark.parametrize("repeat", [1, 3, 20])
def test_the_options(form, repeat):
    options = {"norm_eps": 0.5, "pre_eps": 0.1, "post_mult_value": 2, "sinkhorn_eps": 0.01, "sinkhorn_repeat": repeat}
    check("mhc_pre", draw("mhc_pre", (3,)) | options)
    check("sinkhorn_normalize", draw("sinkhorn_normalize", (3,), n=3) | {"repeat": repeat, "eps": 0})


def test_sinkhorn_converges_and_takes_huge_logits(form):
    x = draw("sinkhorn_normalize", (4,))["x"]
    y = mhc.sinkhorn_normalize(x, 40)
    torch.testing.assert_close(torch.stack((y.sum(-1), y.sum(-2))), x.new_ones(2, 4, 4))
    check("sinkhorn_normalize", {"x": 8 * x + 1000})


def test_a_stream_of_zeros(form):
    arguments = draw("mhc_pre", (3,))
    arguments["residual"][1] = 0
    check("mhc_pre", arguments)


def test_mixed_dtypes(form):
    post = draw("mhc_post", (3,), dtype=torch.float32)
    assert check("mhc_post", post | {"x": post["x"].to(BF16)})["out"].dtype == torch.float32
    got = check("mhc_pre", each_tensor(lambda x: x.to(BF16), draw("mhc_pre", (3,), weighted=True)))
    assert (got["comb"].dtype, got["grad.fn"].dtype) == (torch.float32, BF16)


def among_nans(x):
    """The same values with the axes reversed in memory, a gap after each, and an odd offset."""
    room = x.new_full((*x.shape[::-1], 2), math.nan)
    return room[..., 1].permute(*range(x.dim())[::-1]).copy_(x)


@pytest.mark.parametrize("name", ["mhc_post", "mhc_pre", "sinkhorn_normalize", "expand_to_mhc"])
def test_strided_inputs_and_the_gradient_of_a_sum(form, name):
    def broadcast(x):
        square = x.shape[-2:] == (4, 4)  # comb's entries have a constant sum, whose gradient vanishes
        return (cotangent(x[0]) if square else x.new_ones(())).expand(x.shape)

    check(name, each_tensor(among_nans, draw(name, (5,))), broadcast)


@pytest.mark.parametrize("name", NAMES)
def test_no_tokens(name):
    arguments = draw(name, (2, 0))
    got = with_gradients(getattr(mhc, name), arguments)
    assert got["out"].shape[:2] == (2, 0)
    for key, x in arguments.items():
        if isinstance(x, torch.Tensor):
            assert torch.equal(got[f"grad.{key}"], torch.zeros_like(x))


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_a_token_keeps_its_bits_beside_any_others(triton_kernels):
    arguments = draw("mhc_pre", (300 if GPU else 5,))
    alone = named(mhc.mhc_pre(**arguments | {"residual": arguments["residual"][3]}))
    arguments["residual"][2], arguments["residual"][4] = math.nan, math.inf
    assert_same_bits({key: x[3] for key, x in named(mhc.mhc_pre(**arguments)).items()}, alone)


@pytest.mark.parametrize("place", ["fresh", "strided", "residual", "overlapping"])
def test_out(form, place):
    arguments = draw("mhc_post", (5,))
    want, room = mhc.mhc_post(**arguments), torch.cat([arguments["residual"]] * 2)
    out = {"fresh": want * 0, "strided": among_nans(want * 0), "residual": room[:5], "overlapping": room[4:9]}[place]
    version = out._version
    assert mhc.mhc_post(**arguments | {"residual": room[:5]}, out=out) is out
    assert torch.equal(out, want) and out._version > version


def test_out_has_gradients():
    def in_place(residual, **others):
        stream = residual.clone()
        return mhc.mhc_post(residual=stream, **others, out=stream)

    arguments = draw("mhc_post")
    assert_same_bits(with_gradients(in_place, arguments), with_gradients(mhc.mhc_post, arguments))


def test_gradients_from_one_result_alone():
    arguments = draw("mhc_pre")
    got = with_gradients(lambda **x: mhc.mhc_pre(**x)[1][1], arguments)
    wide = each_tensor(torch.Tensor.double, arguments)
    assert_near(got, with_gradients(lambda **x: mhc.mhc_pre_ref(**x)[1][1], wide))


@needs_gpu
def test_offsets_past_32_bits():
    T, h = 2**31 // (4 * 1280) + 100, 1280
    if torch.cuda.mem_get_info()[0] < 28 * 2**30:
        pytest.skip("needs 28 GiB")
    arguments = draw("mhc_pre", (8,), h=h)

    def last_tokens(stream):
        layer_input, mixes = mhc.mhc_pre(**arguments | {"residual": stream.requires_grad_()})
        out = mhc.mhc_post(layer_input, stream, *mixes)
        return {"out": out[-8:].detach(), "grad": torch.autograd.grad(out, stream, out)[0][-8:]}

    stream = torch.zeros(T, 4, h, dtype=BF16, device=DEVICE)
    stream[-8:] = arguments["residual"]
    assert_same_bits(last_tokens(stream), last_tokens(arguments["residual"]))
