"""MHA and Mamba2 give each sequence its result alone, however it is batched, packed, cut or cached."""

import math
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch

from harness import BFLOAT16, DEVICE, FLOAT32, GPU, Target, assert_close, error, mamba3, needs_gpu, offsets
from plain_mixers import CAUSAL, LAYERS, MAIN, WIDTH, make, plain

pytestmark = pytest.mark.filterwarnings("ignore:MHA falls back.*float32")
varlen = mamba3.ops.attention.varlen


def limit(dtype):
    return 1e-4 if dtype == torch.float32 else 0.02


def draw(*shape, dtype=torch.float32, seed=1):
    return torch.randn(*shape, WIDTH, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def slots(*numbers):
    return torch.tensor(numbers, device=DEVICE)


def alone(layer, *sequences):
    """The float64 results of these sequences, one after another."""
    wide = deepcopy(layer).double()
    return torch.cat([plain(wide, x.double()) for x in sequences if len(x)])


def with_gradients(layer, x, run):
    x = x.detach().requires_grad_()
    y, leaves = run(layer, x), {"x": x, **dict(layer.named_parameters())}
    grads = torch.autograd.grad(y, list(leaves.values()), draw(*y.shape[:-1], dtype=torch.bfloat16, seed=2).to(y.dtype))
    # A bias's gradient is a sum that may be small by chance, or zero as the keys' is, so it is judged with the others.
    return {
        "y": y.detach(),
        "grad.x": grads[0],
        "grad.parameters": torch.cat([g.double().flatten() for g in grads[1:]]),
    }


def compare(layer, x, run, truth):
    got, want = with_gradients(layer, x, run), with_gradients(deepcopy(layer).double(), x.double(), truth)
    assert got["y"].dtype == x.dtype
    assert_close(got, want, x.dtype, limit=limit(x.dtype))


def packed_truth(lengths):
    def truth(layer, x):
        *sequences, tail = x[0].split([*lengths, x.shape[1] - sum(lengths)])
        return torch.cat([*(plain(layer, one) for one in sequences if len(one)), torch.zeros_like(tail)])[None]

    return truth


@pytest.fixture
def masked(monkeypatch):
    """Attention takes the form that a tracer gets without FlashAttention."""
    monkeypatch.setattr(varlen, "_refusal", lambda q: "this test asks for it, as in float32")
    monkeypatch.setattr(varlen, "can_read", lambda x: False)


@pytest.fixture
def flash(monkeypatch):
    """The calls of FlashAttention. Without a GPU, a stand-in holds them to what the kernel takes."""
    from torch.nn.attention.varlen import varlen_attn as kernel

    calls = []

    def stand_in(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size, enable_gqa=False):
        assert q.dtype == k.dtype == v.dtype and cu_q.shape == cu_k.shape
        assert q.shape[1] == k.shape[1] or (max_q > 1 and (enable_gqa or "enable_gqa" not in kernel.__kwdefaults__))
        for x in (q, k, v):
            assert x.stride(2) == 1 and math.gcd(x.storage_offset(), *x.stride()[:2]) % 8 == 0
        for cu, x, most in ((cu_q, q, max_q), (cu_k, k, max_k)):
            assert cu.dtype == torch.int32 and cu.is_contiguous() and (cu[0], cu[-1]) == (0, len(x))
            assert cu.diff().min() >= 0 and cu.diff().max() <= most
        return varlen._in_turn(varlen.Varlen(q, k, v, cu_q, cu_k, max_q, window_size == (-1, 0), scale))

    def watched(*arguments, **options):
        calls.append(1)
        return (kernel if GPU else stand_in)(*arguments, **options)

    watched.__kwdefaults__ = kernel.__kwdefaults__
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", watched)
    if not GPU:
        monkeypatch.setattr(varlen, "_refusal", lambda q: None)
    return calls


@pytest.mark.parametrize("name", LAYERS)
def test_rows(name, target):
    def truth(layer, x):
        return torch.stack([plain(layer, row) for row in x])

    compare(make(name, target), draw(2, 19, dtype=target.dtype), lambda layer, x: layer(x), truth)


@pytest.mark.parametrize("name", LAYERS)
def test_packed_sequences_and_their_padding(name, target):
    lengths, x = (5, 0, 1, 18, 2), draw(1, 29, dtype=target.dtype)
    x[:, 26:] = math.nan
    compare(make(name, target), x, lambda layer, x: layer(x, cu_seqlens=offsets(lengths)), packed_truth(lengths))


@pytest.mark.parametrize("name", CAUSAL)
@torch.no_grad()
def test_a_cache_continues_at_any_length(name, target):
    layer, x, cache = make(name, target), draw(2, 23, dtype=target.dtype), mamba3.Cache()
    y = torch.cat([layer(piece, inference_params=cache) for piece in x.split([1, 2, 9, 0, 1, 1, 8, 1], 1)], dim=1)
    assert error(y.flatten(0, 1), alone(layer, *x)) < limit(target.dtype)


@pytest.mark.parametrize("name", CAUSAL)
@pytest.mark.parametrize("max_seqlen", [None, 12])
@torch.no_grad()
def test_a_pool(name, target, max_seqlen):
    """Three sequences go through packed calls and steps, in changing order, beside padding and a slot of NaN."""
    layer, (a, b, c) = make(name, target), draw(3, 12, dtype=target.dtype)
    state, junk = layer.allocate_inference_cache(5, max_seqlen), torch.full_like(a, math.nan)
    pool = mamba3.Cache({0: state})

    def packed(indices, *pieces, tail=0):
        lengths = [len(piece) for piece in pieces]
        x = torch.cat([*pieces, junk[:tail]])[None]
        y = layer(x, inference_params=pool.at(slots(*indices)), cu_seqlens=offsets(lengths))[0]
        assert not y[sum(lengths) :].any()
        return y[: sum(lengths)].split(lengths)

    def rows(indices, *pieces):
        return layer(torch.stack(pieces), inference_params=pool.at(slots(*indices).int()))

    a0, _, b0, _ = packed((4, -1, 0, 1), a[:7], junk[:3], b[:1], junk[:2], tail=2)
    b1, _, a1, _ = rows((0, -1, 4, 1), b[1:2], junk[:1], a[7:8], junk[:1])
    _, c0, b2 = packed((4, 2, 0), a[:0], c[:9], b[2:4], tail=1)
    a2, c1, _ = rows((4, 2, -1), a[8:11], c[9:], junk[:3])
    b3, a3 = packed((0, 4), b[4:], a[11:])
    got = torch.cat((a0, a1, a2, a3, b0, b1, b2, b3, c0, c1))
    assert error(got, alone(layer, a, b, c)) < limit(target.dtype)
    assert not any(field[3].any() for field in state)

    pool.clear([1, 4])
    assert error(rows((1, 4), c[:5], b[:5]).flatten(0, 1), alone(layer, c[:5], b[:5])) < limit(target.dtype)


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("indices", [None, (2, 0)], ids=["rows", "pool"])
def test_gradients_flow_within_a_call_with_a_cache(name, target, indices):
    layer, past = make(name, target), draw(2, 4, dtype=target.dtype, seed=3)

    def run(layer, x):
        cache = mamba3.Cache({0: layer.allocate_inference_cache(3 if indices else 2)}).at(indices and slots(*indices))
        layer(past, inference_params=cache)
        y = layer(x, inference_params=cache, cu_seqlens=offsets((6, 3)))
        layer(past[:, :1], inference_params=cache)  # the state moves on before backward
        assert not any(field.requires_grad for field in cache.key_value_memory_dict[0])
        return y

    def truth(layer, x):
        ys = [plain(layer, torch.cat(pair))[4:] for pair in zip(past.double(), x[0, :9].split([6, 3]), strict=True)]
        return torch.cat([*ys, x.new_zeros(1, WIDTH)])[None]

    x = draw(1, 10, dtype=target.dtype)
    got, want = with_gradients(layer, x, run), with_gradients(deepcopy(layer).double(), x.double(), truth)
    del want["grad.parameters"]  # the truth's also come through the past
    assert_close(got, want, target.dtype, limit=limit(target.dtype))


@pytest.mark.parametrize("form", ["flash", "masked"])
def test_each_form_of_attention(form, request):
    calls, target = request.getfixturevalue(form), BFLOAT16 if form == "flash" else FLOAT32
    for name in ("grouped", "attention"):
        test_packed_sequences_and_their_padding(name, target)
        test_a_cache_continues_at_any_length(name, target)
        test_a_pool(name, target, 12)
    test_packed_sequences_and_their_padding("bidirectional", target)
    test_gradients_flow_within_a_call_with_a_cache("grouped", target, (2, 0))
    assert form == "masked" or len(calls) == 32


@pytest.mark.skipif(GPU, reason="the other tests run the kernels here")
@pytest.mark.parametrize("name", ["mamba2", "unnormed"])
def test_mamba2_on_the_emulated_kernels(name, emulator):
    target = Target("cuda", torch.bfloat16)
    test_packed_sequences_and_their_padding(name, target)
    test_a_pool(name, target, None)


@pytest.mark.parametrize("name", MAIN)
@torch.no_grad()
def test_rows_of_a_state_can_be_reordered_and_repeated(name):
    layer, x, order = make(name, FLOAT32), draw(2, 9), slots(1, 1, 0)
    cache = mamba3.Cache()
    layer(torch.cat((x[0, :2], x[1, :3]))[None], inference_params=cache, cu_seqlens=offsets((2, 3)))
    beams = mamba3.Cache({0: tuple(field[order] for field in cache.key_value_memory_dict[0])})
    got = layer(torch.stack((x[1, 3:], x[1, 3:], x[0, 2:8])), inference_params=beams)
    assert error(got, torch.stack([alone(layer, row)[-6:] for row in (x[1], x[1], x[0, :8])])) < 1e-4


@pytest.mark.parametrize("name", MAIN)
@torch.no_grad()
def test_inference_params_start_afresh_at_offset_zero(name):
    layer, x = make(name, FLOAT32), draw(2, 6)
    params = SimpleNamespace(key_value_memory_dict={}, seqlen_offset=0, max_seqlen=6)
    layer(draw(2, 5, seed=3), inference_params=params)
    first = layer(x[:, :5], inference_params=params)
    params.seqlen_offset = 5
    got = torch.cat((first, layer(x[:, 5:], inference_params=params)), dim=1)
    assert error(got.flatten(0, 1), alone(layer, *x)) < 1e-4


@pytest.mark.parametrize("name", MAIN)
def test_one_compiled_graph_trains_and_one_serves(name, fresh_compiler):
    target, lengths = BFLOAT16 if GPU else FLOAT32, (5, 1, 8)
    layer, x = make(name, target), draw(1, 16, dtype=target.dtype)
    compiled = torch.compile(lambda layer, x, **options: layer(x, **options), fullgraph=True, backend="aot_eager")
    compare(layer, x, lambda layer, x: compiled(layer, x, cu_seqlens=offsets(lengths)), packed_truth(lengths))
    with torch.no_grad():
        cache = mamba3.Cache({0: layer.allocate_inference_cache(3, 4)}).at(slots(2))
        got = torch.cat([compiled(layer, token, inference_params=cache) for token in x[:, :4].split(1, 1)], dim=1)
    assert error(got[0], alone(layer, x[0, :4])) < limit(target.dtype)


@torch.no_grad()
def test_a_growing_cache_doubles_its_room():
    layer, rooms = make("grouped", FLOAT32), []
    state = layer.allocate_inference_cache(1)
    for piece in draw(1, 10).split([3, 1, 1, 1, 1, 3], 1):
        layer(piece, mamba3.Cache({0: state}))
        rooms.append(state.kv.shape[1] - 1)
    assert rooms == [3, 6, 6, 6, 12, 12] and state.lengths.tolist() == [10]


@torch.no_grad()
def test_a_full_slot_is_refused_on_the_cpu():
    layer, x = make("grouped", FLOAT32).cpu(), draw(1, 5).cpu()
    cache = mamba3.Cache({0: layer.allocate_inference_cache(1, 4)})
    layer(x[:, :3], cache)
    with pytest.raises(ValueError, match="room for max_seqlen = 4 tokens a slot, but needs 5"):
        layer(x[:, 3:], cache)
    assert error(layer(x[:, 3:4], cache)[0], alone(layer, x[0])[3:4]) < 1e-4


@torch.no_grad()
def test_a_full_slot_gives_nan_and_spares_the_others_where_nothing_is_read(target, monkeypatch):
    monkeypatch.setattr(mamba3.ops.attention.cached, "can_read", lambda x: False)
    layer, (a, b) = make("grouped", target), draw(2, 7, dtype=target.dtype)
    cache = mamba3.Cache({0: layer.allocate_inference_cache(2, 4)})
    first = layer(torch.cat((a[:6], b[:3]))[None], cache, cu_seqlens=offsets((6, 3)))[0]
    then = layer(torch.stack((a[6:], b[3:4])), cache)
    assert first[:6].isnan().all() and then[0].isnan().all()
    assert error(torch.cat((first[6:], then[1])), alone(layer, b[:4])) < limit(target.dtype)


@needs_gpu
@torch.no_grad()
def test_a_graph_refuses_a_cache_that_grows():
    layer, x, cache = make("grouped", BFLOAT16), draw(1, 5, dtype=torch.bfloat16), mamba3.Cache()
    layer(x, cache)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="allocate it with max_seqlen"):
        layer(x, cache)


@pytest.mark.parametrize("name", ["mamba2", "unnormed"])
@torch.no_grad()
def test_the_other_calls_of_mamba2(name):
    layer, x = make(name, FLOAT32), draw(2, 8)
    want = alone(layer, *x)
    assert error(layer(x.flatten(0, 1), seqlen=8), want) < 1e-4

    state = layer.allocate_inference_cache(2)
    steps = [layer.step(token, *state) for token in x.split(1, 1)]
    assert error(torch.cat([y for y, *_ in steps], dim=1).flatten(0, 1), want) < 1e-4
    assert steps[-1][1] is state.conv and steps[-1][2] is state.ssm

    seq_idx, cache = slots(0, 0, 0, 0, 0, 1)[None], mamba3.Cache()
    pieces = layer(x[:1, :6], seq_idx=seq_idx, inference_params=cache), layer(x[:1, 6:], inference_params=cache)
    want = alone(layer, x[0, :5], x[0, 5:])
    assert error(torch.cat(pieces, dim=1)[0], want) < 1e-4
    with torch.enable_grad():
        assert error(layer(x[:1, :6], seq_idx=seq_idx)[0], want[:6]) < 1e-4


@pytest.mark.parametrize("part", ["conv1d", "norm"])
def test_a_hook_counts_while_mamba2_trains(part):
    layer, x = make("mamba2", FLOAT32), draw(2, 8)
    unhooked = layer(x)
    getattr(layer, part).register_forward_hook(lambda module, inputs, y: -y)
    with torch.no_grad():
        want = layer(x)
    assert error(layer(x), want) < 1e-4 and error(unhooked, want) > 0.1


@pytest.mark.usefixtures("unwarned")
def test_a_hooked_mamba2_warns_only_while_it_trains_on_a_gpu(recwarn):
    layer, x = make("mamba2", FLOAT32), draw(2, 8)

    def warned():
        layer(x)
        return any("slower path: a Mamba2" in str(warning.message) for warning in recwarn)

    assert not warned()
    layer.norm.register_forward_hook(lambda *_: None)
    assert not torch.no_grad()(warned)()
    assert warned() == x.is_cuda


def test_a_quantised_weight_gives_attentions_cache_no_dtype():
    layer = mamba3.MHA(WIDTH, 4)
    layer.out_proj.weight = torch.nn.Parameter(layer.out_proj.weight.to(torch.uint8), requires_grad=False)
    with pytest.raises(TypeError, match="dtype must be that of the activations.*uint8"):
        layer.allocate_inference_cache(1, 4)
    assert layer.allocate_inference_cache(1, 4, torch.bfloat16).kv.dtype == torch.bfloat16


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda f, x, c: f(x[0]), ValueError, r"must have shape \(B, S, 32\), got \(4, 32\)"),
        (lambda f, x, c: f(x.tolist()), TypeError, "must be a tensor"),
        (lambda f, x, c: f(x, cu_seqlens=torch.tensor([0, 4])), ValueError, "cu_seqlens needs B = 1"),
        (lambda f, x, c: f(x[:1], cu_seqlens=torch.tensor([0, 3, 2]), inference_params=c), ValueError, "decrease"),
        (lambda f, x, c: f(x[:1], inference_params=c), ValueError, "a slot for each of the 1 sequences, got 2"),
        (lambda f, x, c: f(x, inference_params=c.at(torch.tensor([0, 2]))), ValueError, "below the pool's 2 slots"),
        (lambda f, x, c: f(x, inference_params=c.at(torch.tensor([1, 1]))), ValueError, "at most once"),
        (lambda f, x, c: f(x, inference_params=c.at(torch.tensor([1]))), ValueError, "state_indices must have shape"),
        (lambda f, x, c: f(x, inference_params=mamba3.Cache().at(torch.tensor([0, 1]))), ValueError, "needs a pool"),
        (lambda f, x, c: f(x, inference_params=mamba3.Cache({0: x})), TypeError, "the state must be"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_call_leaves_the_state_alone(name, call, kind, message):
    layer = make(name, FLOAT32).cpu()
    state = layer.allocate_inference_cache(2, 8)
    with pytest.raises(kind, match=message):
        call(layer, draw(2, 4).cpu(), mamba3.Cache({0: state}))
    assert not any(field.any() for field in state)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (mamba3.MHA, {"num_heads": 5}, "num_heads must divide embed_dim"),
        (mamba3.MHA, {"num_heads": 4, "num_heads_kv": 3}, "num_heads_kv must divide"),
        (mamba3.MHA, {"num_heads": 4, "rotary_emb_dim": 10}, "at most head_dim = 8"),
        (mamba3.MHA, {"num_heads": 4, "d_conv": -1}, "d_conv must be at least"),
        (mamba3.Mamba2, {"headdim": 48}, "headdim must divide"),
        (mamba3.Mamba2, {"ngroups": 2}, "ngroups must divide"),
        (mamba3.Mamba2, {"d_ssm": 128}, "d_ssm must be at most"),
        (mamba3.Mamba2, {"A_init_range": (0, 1)}, "A_init_range"),
        (mamba3.Mamba2, {"process_group": object()}, "no tensor parallelism"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_options(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(WIDTH, **options)
