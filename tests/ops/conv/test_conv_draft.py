"""The convolution's draft on both backends, against the whole sequence in float64."""

import pytest
import torch

from harness import DEVICE, GPU, assert_close, assert_same_bits, mamba3, offsets

ssd, C = mamba3.ssd, 130


def ints(*values):
    return torch.tensor(values, device=DEVICE)


def draw(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("W, L", [(4, 4), (4, 3), (2, 3), (1, 0)])
@pytest.mark.parametrize("lengths", [(3, 1, 2, 0), None], ids=["packed", "dense"])
def test_each_token_leaves_its_state(lengths, W, L, dtype, backend):
    shape = (1, C, sum(lengths) + 2) if lengths else (4, C, 2)
    x, pool, weight, bias = draw(shape, (11, C, L), (C, W), (C,), dtype=dtype)
    slots, accepted, before = ints([4, 2, 9], [0, 0, 0], [8, 7, 6], [1, 3, 5]), ints(2, 1, 3, 1), pool.clone()
    options = {
        "cu_seqlens": lengths and offsets(lengths),
        "num_accepted": accepted,
        "null_index": 0,
        "backend": backend,
    }
    y = ssd.causal_conv1d_draft(x, pool, weight, bias, "silu", state_indices=slots, **options)

    want, after = torch.zeros_like(x, dtype=torch.float64), before.clone()
    for i in (0, 2, 3):
        row, first, T = (0, sum(lengths[:i]), lengths[i]) if lengths else (i, 0, 2)
        history = torch.cat((before[slots[i, accepted[i] - 1]], x[row, :, first : first + T]), dim=1)
        if T:
            whole = ssd.causal_conv1d_ref(history[None].double(), weight.double(), bias.double(), activation="silu")
            want[row, :, first : first + T] = whole[0, :, L:]
        for j in range(T):
            after[slots[i, j]] = history[:, j + 1 : j + 1 + L]
    assert_close({"y": y}, {"y": want}, dtype)
    assert not y[want == 0].any() and torch.equal(pool, after)


def test_an_update_takes_a_null_index(backend):
    x, pool, weight = draw((3, C), (4, C, 4), (C, 4))
    results = []
    for options in ({"conv_state_indices": ints(0, 2, 0), "null_index": 0}, {"conv_state_indices": ints(-1, 2, -1)}):
        state = pool.clone()
        results.append({"y": ssd.causal_conv1d_update(x, state, weight, **options, backend=backend), "state": state})
    assert_same_bits(*results)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"state_indices": ints(0)}, "state_indices must have"),
        ({"state_indices": ints([0, 1])}, "slots for a draft of J = 2 tokens, got 3"),
        ({"num_accepted": ints(1, 1)}, "num_accepted must have shape"),
        *[({"state_indices": ints([0, 1, 1])}, "each slot at most once")] * (not GPU),
    ],
)
def test_bad_input_changes_nothing(change, message):
    x, pool, weight = draw((1, C, 3), (4, C, 4), (C, 4))
    before = pool.clone()
    with pytest.raises(ValueError, match=message):
        ssd.causal_conv1d_draft(x, pool, weight, **{"state_indices": ints([0, 1, 2])} | change)
    assert torch.equal(pool, before)
