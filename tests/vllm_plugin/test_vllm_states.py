"""What a CUDA graph asks of decoding. A trace on tensors without values stands for the capture."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import mamba3
from mamba3.nn.conv import CausalConv1d
from mamba3.nn.projection import project, scan_args
from mamba3.vllm import states

SLOTS = 10


@pytest.fixture(params=[0.5, 0], ids=["an odd number of angles", "no angles"])
def layer(request):
    torch.manual_seed(0)
    options = {"d_state": 6, "headdim": 8, "is_mimo": True, "mimo_rank": 2, "rope_fraction": request.param}
    return mamba3.Mamba3(12, **options).requires_grad_(False)


def filled_pool(layer):
    """With room between the pages, as in a hybrid."""
    like = layer.allocate_inference_cache(1, device="meta")
    words = states.page_words(like)
    pool = states.Pool(torch.zeros(SLOTS, words + 6, dtype=states.WORD)[:, :words], like)
    for field in pool.fields():
        field.normal_()
    return pool


def state_in(pool, slot):
    return mamba3.State(*(field[slot - 1, None].clone() for field in pool.fields()))


def captured(function, layer, pool, u, *indices):
    """Every index is 0 at the capture. A read on the host would raise."""

    def run(pages, u, cu_seqlens, *indices):
        args = scan_args(layer, project(layer, u, None, cu_seqlens))
        return layer.out_proj(function(args, "auto", pool._replace(pages=pages), *indices).flatten(1))

    zeros = [x if x is None else torch.zeros_like(x) for x in indices]
    graph = make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)(pool.pages, u, *zeros)
    return graph(pool.pages, u, *indices)


def test_a_replayed_step_with_padding(layer):
    pool, u, slots = filled_pool(layer), torch.randn(4, 1, 12), [7, 1, 0, 0]
    before = pool._replace(pages=pool.pages.clone())
    y = captured(states.step, layer, pool, u, None, torch.tensor(slots, dtype=torch.int32))
    for row, slot in enumerate(slots[:2]):
        exact, *state = layer.step(u[row], *state_in(before, slot))
        torch.testing.assert_close((y[row, None], *state_in(pool, slot)), (exact, *state))
    assert not y[2:].any()
    assert (pool.pages != before.pages).any(1).nonzero().flatten().tolist() == [1, 7]


def test_a_replayed_draft_with_padding(layer):
    pool, u = filled_pool(layer), torch.randn(1, 12, 12)
    before = pool._replace(pages=pool.pages.clone())
    offsets, slots, accepted = [0, 3, 4, 6, 6], [[4, 2, 9], [1, 3, 5], [8, 7, 6], [0, 0, 0]], [2, 3, 1, 0]
    y = captured(
        states.draft, layer, pool, u, *(torch.tensor(x, dtype=torch.int32) for x in (offsets, slots, accepted))
    )
    for row in range(3):
        state = state_in(before, slots[row][accepted[row] - 1])
        for j, token in enumerate(range(offsets[row], offsets[row + 1])):
            exact = layer.step(u[:, token], *state)[0]
            torch.testing.assert_close((y[token, None], *state_in(pool, slots[row][j])), (exact, *state))
    assert not y[6:].any()
    assert (pool.pages != before.pages).any(1).nonzero().flatten().tolist() == [1, 2, 4, 7, 8, 9]


def test_a_replayed_draft_of_the_convolution():
    torch.manual_seed(0)
    conv, x = CausalConv1d(5, 3, True, None, None, None, None).requires_grad_(False), torch.randn(1, 5, 5)
    like = [torch.empty(1, 3, 5, device="meta")]
    pool = states.Pool(torch.zeros(SLOTS, states.page_words(like), dtype=states.WORD), like)
    before = pool.fields()[0].normal_().clone()

    def run(pages, x, offsets, *indices):
        return states.conv_draft(states.ConvArgs(conv, x, offsets), "auto", pool._replace(pages=pages), *indices)

    indices = [torch.tensor(values) for values in ([0, 2, 3, 3], [[4, 2], [1, 3], [0, 0]], [2, 1, 1])]
    graph = make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)(
        pool.pages, x, *map(torch.zeros_like, indices)
    )
    y, after = graph(pool.pages, x, *indices), pool.fields()[0]
    first, second = torch.cat((before[1], x[0, :2])), torch.cat((before[0], x[0, 2:3]))
    exact = torch.cat((conv(first[None])[0, 3:], conv(second[None])[0, 3:], torch.zeros(2, 5)))
    torch.testing.assert_close((y, after[3], after[1], after[0]), (exact, first[1:4], first[2:], second[1:]))


@pytest.mark.parametrize("ssm_dtype", [torch.float32, torch.bfloat16])
def test_the_compiled_step_takes_the_pages(ssm_dtype):
    """Three heads of five angles would leave every later field and page out of line."""
    layer = mamba3.Mamba3(24, d_state=16, headdim=16, rope_fraction=0.625, dtype=torch.bfloat16)
    like = layer.allocate_inference_cache(1, device="meta", ssm_dtype=ssm_dtype)
    fields = states.Pool(torch.zeros(SLOTS, states.page_words(like), dtype=states.WORD), like).fields()
    assert [(x.dtype, x.shape) for x in fields] == [(x.dtype, (SLOTS - 1, *x.shape[1:])) for x in like]
    assert all(x[0].is_contiguous() and x[slot].data_ptr() % 16 == 0 for x in fields for slot in (0, 1))
