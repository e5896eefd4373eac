"""Short prompts of any lengths share one kept graph. Without a GPU, its stand-in runs the kernels on the emulator."""

import pytest
import torch

from harness import GPU, mamba3
from models import HYBRID, ids, small
from test_generation import assert_greedy, lists, recordings  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:mamba3 takes a slower path")

prefill = mamba3.nn.generation.prefill


@pytest.fixture(autouse=True)
def graphs(request, recordings, monkeypatch):  # noqa: F811
    if not GPU:
        request.getfixturevalue("emulator")
        monkeypatch.setattr(prefill, "SHORT_TOKENS", 24)
    return recordings


def build(**changed):
    return small(("auto", torch.bfloat16), n_layer=1, tie_embeddings=False, **changed)


def prompts_of(*lengths):
    return [ids(length, seed=length).tolist() for length in lengths]


def checked(model, prompts, count=5, caches=(None, None)):
    """The tokens, which like their log-probabilities have the bits of a call without a graph."""
    (rows, got), (eager, want) = (
        model.generate(prompts, count, return_logprobs=True, cuda_graph=graph, cache=cache)
        for graph, cache in zip((True, False), caches, strict=True)
    )
    assert lists(rows) == lists(eager) and torch.equal(torch.cat(got), torch.cat(want))
    return rows


def test_one_graph_serves_every_short_length(graphs):
    model, most = build(), prefill.SHORT_TOKENS
    for lengths, count in [((3, 5), 1), ((most - 1, 1), 2), ((2, 2), 2), ((most, 1), 2), ((1, 7), 2)]:
        prompts = prompts_of(*lengths)
        for prompt, row in zip(prompts, checked(model, prompts), strict=True):
            assert_greedy(model, prompt, row, 5, 0.2)
        assert len(graphs) == count


def test_a_replay_runs_no_python_of_the_model(monkeypatch):
    model = build()
    for _ in range(2):
        want = model.generate(prompts_of(4), 5)
    monkeypatch.setattr(prefill, "_logits", lambda *_: pytest.fail("the prefill ran eagerly"))
    assert lists(model.generate(prompts_of(4), 5)) == lists(want)


def test_turns_of_a_conversation_in_changing_slots(graphs):
    model = build()
    pools = [model.allocate_inference_cache(3) for _ in range(2)]
    for turn, slots in enumerate(([0, 2], [2, 1], [1, 0])):
        indices = torch.tensor(slots, device=model.device)
        checked(model, prompts_of(2 + turn, 6), caches=[pool.at(indices) for pool in pools])
    assert len(graphs) == 2
    assert all(map(torch.equal, *(pool.state_dict().values() for pool in pools)))


@pytest.mark.parametrize("during", [False, True], ids=["between calls", "during a call"])
def test_a_replaced_weight_is_noticed(during):
    class Replacing:
        puts = 0

        def put(self, tokens):
            self.puts += 1
            if self.puts == 2:
                replace()

        def end(self):
            pass

    def replace():
        fc2 = model.backbone.layers[0].mlp.fc2
        old.append(fc2.weight)  # a stale graph would still find it
        fc2.weight = torch.nn.Parameter(-3 * fc2.weight)

    model, old = build(), []
    checked(model, prompts_of(3))
    model.generate(prompts_of(3), 6, return_logprobs=True, streamer=Replacing() if during else None)
    if not during:
        replace()
    for _ in range(3):
        checked(model, prompts_of(4))


def test_a_hook_sees_no_padding():
    model, shapes = build(), []
    model.backbone.layers[0].mlp.register_forward_hook(lambda module, args, result: shapes.append(result.shape[:2]))
    model.generate(ids(2, 3), 2)
    assert shapes == [(2, 3), (2, 1)]


def test_a_hybrid_keeps_only_its_step(graphs):
    model = small(("auto", torch.bfloat16), **HYBRID)
    for _ in range(2):
        model.generate(ids(2, 3), 5)
    assert len(graphs) == 1
