"""`causal_conv1d_fn` against float64. Without a GPU its kernels run on the emulator."""

import warnings
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from harness import DEVICE, assert_close, assert_same_bits, mamba3, needs_gpu
from plain_mixer import DTYPES, compare, differentiate, normal, numbered, plain_conv, with_gradients
from recording import replayed

conv = mamba3.ssd.causal_conv1d_fn
check = partial(compare, conv, plain_conv)
pytestmark = pytest.mark.filterwarnings("ignore:mamba3 takes a slower path")
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)
layouts = pytest.mark.parametrize("layout", ["last", "first"])

LAYOUTS = {
    "last": lambda B, C, S, dtype: normal(B, S, C, dtype=dtype).mT,
    "first": lambda B, C, S, dtype: normal(B, C, S, dtype=dtype),
    "projection": lambda B, C, S, dtype: normal(B, S, C + 24, dtype=dtype)[..., 16 : 16 + C].mT,
    "odd projection": lambda B, C, S, dtype: normal(B, S, C + 3, dtype=dtype)[..., 1 : 1 + C].mT,
    "some channels": lambda B, C, S, dtype: normal(2 * C, B, S, dtype=dtype)[C:].transpose(0, 1),
    "some tokens": lambda B, C, S, dtype: normal(B, C, S + 3, dtype=dtype)[..., 1 : 1 + S],
    "strided": lambda B, C, S, dtype: normal(B, C, S, 2, dtype=dtype)[..., 0],
}


def draw(layout="last", dtype=torch.float32, B=2, C=16, S=70, W=4, initial=False, **others):
    torch.manual_seed(S)
    given = {"x": LAYOUTS[layout](B, C, S, dtype), "weight": normal(C, W), "bias": normal(C), "activation": "silu"}
    return given | ({"initial_states": normal(B, C, W - 1, dtype=dtype)} if initial else {}) | others


@dtypes
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, dtype, backend):
    for C, S in ((136, 64), (7, 131)):
        got = check(draw(layout, dtype, C=C, S=S), backend)
        first = layout in ("first", "some channels", "some tokens")
        assert (got["y"] if first else got["y"].mT).is_contiguous()


@layouts
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_lengths_with_states(layout, dtype, backend):
    for S in (1, 2, 3, 4, 8, 9, 15, 32, 33, 60, 61, 62, 63, 123, 257):
        check(draw(layout, dtype, C=8, S=S, initial=True, return_final_states=True), backend)
    for S in (4096, 4101):
        check(draw(layout, dtype, B=1, C=8, S=S, initial=True), backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("S", [8, 16, 40, 136, 776, 1600, 2048, 2053, 9000])
def test_rows_of_each_grouping(dtype, S, backend):
    """From one lane for a row to several warps, whose last tile is short."""
    for W in (2, 4):
        check(draw("first", dtype, C=3, S=S, W=W), backend)
    check(draw("first", dtype, C=3, S=S, seq_idx=numbered([5, S - 5], [S - 1, 1])), backend)


@layouts
@pytest.mark.parametrize("W", [1, 2, 3, 4])
@pytest.mark.parametrize("activation", [None, "swish"])
def test_widths_and_parameters(layout, W, activation, backend):
    given = draw(layout, torch.float16, C=264, S=11, W=W, initial=True, activation=activation, return_final_states=True)
    check(given | {"weight": normal(W, 264, dtype=torch.bfloat16).T, "bias": None}, backend)
    check(given | {"bias": normal(264, 2, dtype=torch.float16)[:, 1], "initial_states": None}, backend)


@layouts
@pytest.mark.parametrize("W", [2, 4])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_each_sequence_is_as_if_alone(layout, W, dtype, backend):
    seq_idx = numbered([1, 15, 16, 29, 1, 1, 2, 3, 65], [2, 29, 31, 69, 2], [133], [1] * 133)
    for ids, initial in ((seq_idx, False), (seq_idx.long().T.contiguous().T, True)):
        check(draw(layout, dtype, 4, 8, 133, W, initial, seq_idx=ids, return_final_states=True), backend)
    check(draw(layout, dtype, 2, 8, 2, W, True, seq_idx=numbered([1, 1], [2]), return_final_states=True), backend)


def with_padding(*rows):
    """seq_idx from each row's lengths, of which the negative ones are padding."""
    ids = [[i if n > 0 else -1 - i for i, n in enumerate(row) for _ in range(abs(n))] for row in rows]
    return torch.tensor(ids, device=DEVICE).int()


PADDED = ([5, -128], [-2, 29, -1, 1, -31, -3, 64, -2], [-133], [60, -1, 1, -2, 69], [-1, 130, -1, 1])


@layouts
def test_padding_is_zero(layout, backend):
    given = draw(layout, B=1, S=8, seq_idx=torch.tensor([[0, 0, 0, 0, 0, -1, -1, -1]], device=DEVICE))
    got = check(given, backend)
    for name in ("y", "grad.x"):
        assert got[name][..., :5].all() and not got[name][..., 5:].any()


@pytest.mark.parametrize("layout", ["last", "first", "odd projection", "some tokens"])
@pytest.mark.parametrize("dtype, W", [(torch.bfloat16, 4), (torch.float32, 4), (torch.float16, 1)], ids=str)
def test_a_nan_in_the_padding_reaches_nothing(layout, dtype, W, backend):
    given = draw(layout, dtype, 5, 8, 133, W, W > 1, seq_idx=with_padding(*PADDED), return_final_states=W > 1)
    want, padding = check(given, backend), given["seq_idx"][:, None] < 0
    given["x"].masked_fill_(padding, torch.nan)
    if W > 1:
        given["initial_states"].masked_fill_(padding[..., :1], torch.nan)

    def with_nan_in_dout(**arguments):
        results = conv(**arguments, backend=backend)
        (results[0] if W > 1 else results).register_hook(lambda dout: dout.masked_fill(padding, torch.nan))
        return results

    assert_same_bits(differentiate(with_nan_in_dout, given), want)


@layouts
def test_a_nan_stays_in_its_sequence(layout, backend):
    given = draw(layout, torch.bfloat16, S=72, seq_idx=numbered([30, 32, 10], [72]), backend=backend)
    want = differentiate(conv, given, ["x"])
    given["x"][0, :, 30:62] = torch.nan
    got = differentiate(conv, given, ["x"])
    for name in want:
        assert got[name][0, :, 30:62].isnan().all()
        got[name][0, :, 30:62] = want[name][0, :, 30:62]
    assert_same_bits(got, want)


@pytest.mark.parametrize("layout", ["last", "first"])
def test_a_nan_beside_the_input_or_beyond_the_width_is_not_seen(layout, backend):
    wide = draw(layout, torch.bfloat16, C=32, S=45)["x"]
    x = wide[:, 8:24, 8:37]
    kept = x.clone()
    wide.fill_(torch.nan)
    x.copy_(kept)
    check(draw(W=2) | {"x": x}, backend)
    x[..., 10] = torch.nan
    out = conv(x, normal(16, 2), backend=backend)
    assert out.isnan().any(1).any(0).nonzero().flatten().tolist() == [10, 11]


@layouts
def test_pieces_give_the_uncut_bits(layout, backend):
    given = draw(layout, torch.bfloat16, activation=None, backend=backend)
    state = torch.zeros(2, 16, 3, dtype=torch.bfloat16, device=DEVICE)
    states = {"initial_states": state, "final_states_out": state, "return_final_states": True}
    pieces = [conv(**given | states | {"x": x}) for x in given["x"].split([1, 0, 2, 40, 1, 26], dim=2)]
    assert all(final is state for _, final in pieces)
    assert torch.equal(torch.cat([out for out, _ in pieces], dim=2), conv(**given))
    assert torch.equal(state, given["x"][..., -3:])


@layouts
def test_cotangents_in_any_strides(layout, backend):
    given = draw(layout, backend=backend)
    x = given["x"].requires_grad_()
    out, dout = conv(**given), normal(1, 1, 70).expand(2, 16, 70)
    grads = [
        torch.autograd.grad(out, x, cotangent, retain_graph=True)[0]
        for cotangent in (dout, dout.contiguous(), dout.mT.contiguous().mT)
    ]
    assert torch.equal(grads[0], grads[1]) and torch.equal(grads[0], grads[2])


@pytest.mark.parametrize("B, S", [(0, 5), (2, 0)])
def test_nothing_to_do(B, S, backend):
    seq_idx = torch.zeros(B, S, dtype=torch.int32, device=DEVICE)
    given = draw(B=B, S=S, initial=True, return_final_states=True, seq_idx=seq_idx, backend=backend)
    got = differentiate(conv, given)
    assert got["y"].shape == (B, 16, S) and torch.equal(got["final"], given["initial_states"])
    assert not got["grad.weight"].any() and not got["grad.bias"].any()


def test_what_the_kernels_do_not_take():
    check(draw(W=7, initial=True, seq_idx=numbered([4, 66], [66, 4]), return_final_states=True), "portable")
    check(draw(dtype=torch.float64, weight=normal(16, 4).double(), bias=None), "auto")
    with pytest.raises(RuntimeError, match="cannot serve"):
        conv(**draw(W=7), backend="cuda")


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_only_a_slower_path_warns(backend, unwarned):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for layout, S in (("last", 7), ("first", 7), ("projection", 7), ("some channels", 8)):
            conv(**draw(layout, S=S), backend=backend)
    with pytest.warns(UserWarning, match="by the element"):
        conv(**draw("odd projection"), backend=backend)


@needs_gpu
def test_the_portable_fallback_warns(unwarned):
    with pytest.warns(UserWarning, match="W ≤ 4"):
        conv(**draw(W=5))


@layouts
def test_compiled_with_a_dynamic_length(layout, backend, fresh_compiler):
    compiled = torch.compile(conv, fullgraph=True, dynamic=True, backend="aot_eager")
    for S in (9, 20):
        seq_idx = numbered([S - 2, 2], [S])
        given = draw(layout, S=S, initial=True, seq_idx=seq_idx, return_final_states=True, backend=backend)
        assert_same_bits(differentiate(compiled, given), differentiate(conv, given))


@layouts
def test_opcheck(layout, backend):
    given = draw(layout, S=9, initial=True)
    tensors = [given[name].requires_grad_() for name in ("x", "weight", "bias", "initial_states")]
    arguments = (*tensors, numbered([4, 5], [9]), True, layout == "last", backend)
    results = torch.library.opcheck(mamba3._ops.ops.conv_forward.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_in_a_training_stack(backend):
    given = draw(backend=backend)
    want = differentiate(conv, given)
    assert_same_bits(differentiate(partial(checkpoint, conv, use_reentrant=False), given), want)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_same_bits(differentiate(conv, given), want)
    assert torch.equal(differentiate(conv, given, ["bias"])["grad.bias"], want["grad.bias"])
    with torch.inference_mode():
        assert torch.equal(conv(**given), want["y"])


def test_other_derivatives_are_refused():
    x, weight = normal(1, 8, 5).requires_grad_(), normal(8, 4)
    (dx,) = torch.autograd.grad(conv(x, weight, activation="silu").sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        dx.sum().backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode"):
        conv(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()), weight)


@pytest.mark.parametrize(
    "name, spoil, error",
    [
        ("x", lambda x: x[0], ValueError),
        ("x", lambda x: x.int(), TypeError),
        ("weight", lambda x: x[:, None], ValueError),
        ("weight", lambda x: x[1:], ValueError),
        ("weight", lambda x: x[:, :0], ValueError),
        ("weight", lambda x: x.to("meta"), ValueError),
        ("bias", lambda x: x.tolist(), TypeError),
        ("seq_idx", lambda x: x.float(), TypeError),
        ("seq_idx", lambda x: x[:1], ValueError),
        ("initial_states", lambda x: x[..., 1:], ValueError),
        ("final_states_out", lambda x: x[:1].expand(2, -1, -1), ValueError),
        ("activation", lambda x: "relu", ValueError),
    ],
)
def test_bad_input_is_named(name, spoil, error):
    given = draw(initial=True, seq_idx=numbered([70], [70]), final_states_out=normal(2, 16, 3))
    with pytest.raises(error, match=f"^{name} "):
        conv(**given | {name: spoil(given[name])})


@needs_gpu
@layouts
def test_a_layer_in_a_cuda_graph(layout):
    given = draw(layout, torch.bfloat16, C=4352, S=2052, seq_idx=numbered([1000, 1052], [2052]), backend="cuda")
    replay = replayed(lambda: with_gradients(conv, given))
    given["x"].normal_()
    given["seq_idx"].copy_(numbered([5, 2047], [2000, 52]))
    assert_same_bits(replay(), with_gradients(conv, given))
    assert_close(replay(), with_gradients(conv, given | {"backend": "portable"}), torch.bfloat16, limit=4e-3)


@needs_gpu
@layouts
def test_offsets_past_32_bits(layout):
    B, C, S = 65, 4096, 8192
    x = torch.randn((B, S, C) if layout == "last" else (B, C, S), dtype=torch.bfloat16, device=DEVICE)
    given = {"x": x.mT if layout == "last" else x, "weight": normal(C, 4), "activation": "silu", "backend": "cuda"}
    got, want = with_gradients(conv, given), with_gradients(conv, given | {"x": given["x"][-1:]})
    assert torch.equal(got["y"][-1:], want["y"]) and torch.equal(got["grad.x"][-1:], want["grad.x"])
