"""What a CUDA graph asks of decoding. A trace on tensors without values stands for the capture."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import mamba3
from mamba3.nn.conv import CausalConv1d
from mamba3.nn.projection import project
from mamba3.vllm import states

SLOTS = 10


@pytest.fixture(params=[0.5, 0], ids=["an odd number of angles", "no angles"])
def layer(request):
    torch.manual_seed(0)
    options = {"d_state": 6, "headdim": 8, "is_mimo": True, "mimo_rank": 2, "rope_fraction": request.param}
    return mamba3.Mamba3(12, **options).requires_grad_(False)


def slots_of(memory, contents):
    """As vLLM lays them out, with room between the slots as in a hybrid."""
    return states.Slots(memory.split([*contents.words(), 16], dim=1)[:2], contents)


def empty_memory(contents):
    return torch.zeros(SLOTS, sum(contents.words()) + 16, dtype=states.WORD)


class Cache:
    def __init__(self, layer):
        self.layer = layer
        self.contents = states.Contents(layer.allocate_inference_cache(1, device="meta", delayed_writes=True))
        self.memory, self.before = empty_memory(self.contents), layer.allocate_inference_cache(SLOTS)
        self.pool = slots_of(self.memory, self.contents).pool()
        self.pool.write(mamba3.State(*(x.normal_() for x in self.before)))

    def state(self, slot):
        return [field[slot, None].clone() for field in self.before]

    def replayed(self, function, u, *indices):
        """Every index is 0 at the capture. A read on the host would raise. Also returns the slots that changed."""

        def run(memory, u, cu_seqlens, *indices):
            y = function(project(self.layer, u, None, cu_seqlens), "auto", slots_of(memory, self.contents), *indices)
            return self.layer.out_proj(y.flatten(1))

        indices, before = [x and torch.tensor(x, dtype=torch.int32) for x in indices], self.memory.clone()
        zeros = [x if x is None else torch.zeros_like(x) for x in indices]
        graph = make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)(self.memory, u, *zeros)
        return graph(self.memory, u, *indices), (self.memory != before).any(1).nonzero().flatten().tolist()


def test_a_replayed_step_with_padding(layer):
    cache, u, slots = Cache(layer), torch.randn(4, 1, 12), [7, 1, 0, 0]
    y, changed = cache.replayed(states.step, u, None, slots)
    for row, slot in enumerate(slots[:2]):
        exact, *state = layer.step(u[row], *cache.state(slot))
        torch.testing.assert_close((y[row, None], *cache.pool.read(torch.tensor([slot]))), (exact, *state))
    assert not y[2:].any() and changed == [1, 7]


def test_replayed_drafts_with_padding(layer):
    cache, offsets, slots = Cache(layer), [0, 3, 4, 6, 6], [[4, 2, 9], [1, 3, 5], [8, 7, 6], [0, 0, 0]]
    exact_states, accepted = [cache.state(row[0]) for row in slots], [1, 1, 1, 1]
    for kept in ([2, 1, 2, 1], [3, 1, 1, 1], [1, 1, 2, 1]):
        u = torch.randn(1, 12, 12)
        y, changed = cache.replayed(states.draft, u, offsets, slots, accepted)
        for row in range(3):
            state = exact_states[row]
            for j, token in enumerate(range(offsets[row], offsets[row + 1])):
                exact, *state = layer.step(u[:, token], *[x.clone() for x in state])
                torch.testing.assert_close(y[token, None], exact)
                exact_states[row] = state if j < kept[row] else exact_states[row]
        assert not y[6:].any() and changed == [1, 2, 4, 7, 8, 9]
        accepted = kept


def test_a_replayed_draft_of_the_convolution():
    torch.manual_seed(0)
    conv, x = CausalConv1d(5, 3, True, None, None, None, None).requires_grad_(False), torch.randn(1, 5, 5)
    contents = states.Contents(None, torch.empty(1, 3, 5, device="meta"))
    memory = empty_memory(contents)
    after = slots_of(memory, contents).conv().mT
    before = after.normal_().clone()

    def run(memory, x, offsets, *indices):
        return states.conv_draft(states.ConvArgs(conv, x, offsets), "auto", slots_of(memory, contents), *indices)

    indices = [torch.tensor(values) for values in ([0, 2, 3, 3], [[4, 2], [1, 3], [0, 0]], [2, 1, 1])]
    graph = make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)(memory, x, *map(torch.zeros_like, indices))
    y = graph(memory, x, *indices)
    first, second = torch.cat((before[2], x[0, :2])), torch.cat((before[1], x[0, 2:3]))
    exact = torch.cat((conv(first[None])[0, 3:], conv(second[None])[0, 3:], torch.zeros(2, 5)))
    torch.testing.assert_close((y, after[4], after[2], after[1]), (exact, first[1:4], first[2:], second[1:]))


@pytest.mark.parametrize("ssm_dtype", [torch.float32, torch.bfloat16])
def test_the_compiled_step_takes_the_slots(ssm_dtype):
    """Three heads' marks would leave every later slot out of line."""
    layer = mamba3.Mamba3(24, d_state=16, headdim=16, rope_fraction=0.625, dtype=torch.bfloat16)
    like = layer.allocate_inference_cache(1, device="meta", ssm_dtype=ssm_dtype, delayed_writes=True)
    contents = states.Contents(like)
    pages, marks, layout = slots_of(empty_memory(contents), contents).pool()
    assert (pages.shape, marks.shape) == ((SLOTS, *like.pages.shape[1:]), (SLOTS, *like.marks.shape[1:]))
    assert mamba3.ops.delayed.cuda.refusal(states.Place(pages, marks, None), layout) is None
