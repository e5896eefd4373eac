"""`causal_conv1d_update` against float64. Without a GPU its kernels run on the emulator."""

import pytest
import torch

from harness import DEVICE, assert_close, mamba3, needs_gpu, poisoned
from plain_mixer import DTYPES, LIMITS, normal, plain_conv
from recording import replayed

update = mamba3.ssd.causal_conv1d_update


def integers(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def draw(dtype=torch.float32, B=5, C=262, S=1, L=4, W=4, slots=None, channel_last=False, **others):
    torch.manual_seed(S + L)
    slots = slots or B
    return {
        "x": normal(B, S, C + 6, dtype=dtype)[..., 2 : 2 + C].mT,
        "conv_state": normal(slots, L, C, dtype=dtype).mT if channel_last else normal(slots, C, L, dtype=dtype),
        "weight": normal(C, W, dtype=dtype),
        "bias": normal(C),
        "activation": "silu",
    } | others


def check(given, backend):
    x, pool, weight, bias = (given[name] for name in ("x", "conv_state", "weight", "bias"))
    (B, _, S), L = x.shape, pool.shape[2]
    slots = given["conv_state_indices"].tolist() if "conv_state_indices" in given else range(B)
    want, after = torch.zeros_like(x, dtype=torch.float64), pool.clone()
    for b, slot in enumerate(slots):
        if 0 <= slot < len(pool):
            head = int(given["cache_seqlens"][b]) if "cache_seqlens" in given else None
            history = torch.cat((pool[slot].roll(-(head or 0), 1).double(), x[b].double()), dim=1)
            whole = plain_conv(history[None], weight.double(), bias, activation=given["activation"])
            want[b] = whole[0, :, L:]
            after[slot] = history[:, S:].roll(0 if head is None else head + S, 1)
    with poisoned():
        out = update(**given, backend=backend)
    assert out.dtype == x.dtype
    assert_close({"y": out}, {"y": want}, x.dtype, limit=LIMITS[x.dtype])
    assert torch.equal(pool, after)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channel_last", [False, True])
@pytest.mark.parametrize("L, W", [(4, 4), (3, 4), (3, 3), (4, 2), (1, 2), (9, 4), (0, 1)])
def test_states_and_tokens(L, W, channel_last, dtype, backend):
    check(draw(dtype, L=L, W=W, channel_last=channel_last), backend)
    check(draw(dtype, B=2, C=7, S=2, L=L, W=W, channel_last=channel_last), backend)
    check(draw(dtype, B=1, C=8, S=6, L=L, W=W, channel_last=channel_last, bias=None, activation=None), backend)


@pytest.mark.parametrize("L", [3, 4, 6])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_pool_with_padding(L, dtype, backend):
    for S in (1, 3):
        indices = integers(6, -1, 0, 3, -1, 2, dtype=dtype)
        check(draw(torch.bfloat16, 6, S=S, L=L, slots=8, conv_state_indices=indices), backend)


@pytest.mark.parametrize("L", [4, 6])
def test_a_slot_past_the_pool(L, backend, monkeypatch):
    """The CPU refuses it. A GPU does not read it back, and takes it for padding."""
    given = draw(B=3, L=L, conv_state_indices=integers(3, 1, 2**40, dtype=torch.int64))
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match="^conv_state_indices"):
            update(**given)
        monkeypatch.setattr(mamba3.ops.conv.api, "check_slots", lambda *_, **__: None)
    check(given, backend)


@pytest.mark.parametrize("S, L", [(1, 3), (2, 4), (3, 7), (9, 4)])
def test_a_ring(S, L, backend):
    lengths, indices = integers(0, 1, 5, 1000, 2**31 - 1), integers(5, 0, -1, 2, 1)
    check(draw(C=10, S=S, L=L, cache_seqlens=lengths), backend)
    check(draw(C=10, S=S, L=L, slots=6, cache_seqlens=lengths, conv_state_indices=indices), backend)


def test_other_dtypes_and_strides(backend):
    check(draw(torch.bfloat16, conv_state=normal(5, 262, 4)), backend)
    check(draw(torch.bfloat16, conv_state=normal(5, 262, 5, dtype=torch.bfloat16)[..., 1:]), backend)
    check(draw(torch.bfloat16, x=normal(5, 262, 3, dtype=torch.bfloat16)), backend)
    check(draw(torch.float64, W=6, L=5), "auto")


def test_steps_continue_a_prefill_whatever_their_batch(backend):
    given = draw(torch.bfloat16, S=9)
    x, filter_ = given["x"], {name: given[name] for name in ("weight", "bias", "activation")} | {"backend": backend}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mamba3.ops.conv.cuda, "warn_slower", lambda reason: None)
        want = mamba3.ssd.causal_conv1d_fn(x, **filter_)
        _, state = mamba3.ssd.causal_conv1d_fn(x[..., :2], **filter_, return_final_states=True)
    alone = state[3:4].clone()
    steps = torch.stack([update(x[..., t], state, **filter_) for t in range(2, 9)], dim=2)
    assert_close({"y": steps}, {"y": want[..., 2:]}, torch.bfloat16, limit=LIMITS[torch.bfloat16])
    assert torch.equal(update(x[3:4, :, 2:], alone, **filter_), steps[3:4])


def test_nothing_to_do(backend):
    given = draw(S=0)
    before = given["conv_state"].clone()
    assert update(**given, backend=backend).shape == (5, 262, 0)
    assert torch.equal(given["conv_state"], before)


def test_compiled(backend, fresh_compiler):
    given = draw(B=2, slots=3, conv_state_indices=integers(2, -1), backend=backend)
    state = given["conv_state"].clone()
    out = torch.compile(update, fullgraph=True, backend="aot_eager")(**given | {"conv_state": state})
    assert torch.equal(out, update(**given)) and torch.equal(state, given["conv_state"])
    arguments = (given["x"], state, given["weight"], None, None, given["conv_state_indices"], True, -1, backend)
    assert set(torch.library.opcheck(mamba3._ops.ops.conv_update.default, arguments).values()) == {"SUCCESS"}


@needs_gpu
def test_in_a_cuda_graph(backend):
    given = draw(torch.bfloat16, B=3, slots=4, conv_state_indices=integers(0, 1, 2), backend=backend)
    replay = replayed(lambda: update(**given))
    torch.cuda.synchronize()
    given["conv_state_indices"].copy_(integers(3, -1, 0))
    state = given["conv_state"].clone()
    assert torch.equal(replay(), update(**given | {"conv_state": state}))
    assert torch.equal(given["conv_state"], state)


@pytest.mark.parametrize(
    "name, spoil, error",
    [
        ("x", lambda x: x[0, 0], ValueError),
        ("conv_state", lambda x: x[..., :2], ValueError),
        ("conv_state", lambda x: x[:, 1:], ValueError),
        ("conv_state", lambda x: x[:1].expand(5, -1, -1), ValueError),
        ("conv_state", lambda x: x.long(), TypeError),
        ("weight", lambda x: None, TypeError),
        ("cache_seqlens", lambda x: x[1:], ValueError),
        ("conv_state_indices", lambda x: x.float(), TypeError),
        ("conv_state_indices", lambda x: x.to("meta"), ValueError),
    ],
)
def test_bad_input_is_named_and_changes_nothing(name, spoil, error):
    given = draw(cache_seqlens=integers(*range(5)), conv_state_indices=integers(*range(5)))
    before = given["conv_state"].clone()
    with pytest.raises(error, match=f"^{name} "):
        update(**given | {name: spoil(given[name])})
    assert torch.equal(given["conv_state"], before)
