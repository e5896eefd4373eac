"""What `generate` keeps from call to call. Each result is compared with that of eager steps."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from harness import DEVICE, mamba3, needs_gpu
from models import ids, small
from test_generation import PROMPTS, Echo, Streamer, lists, recordings, seeded  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:mamba3 (falls back|takes a slower path)")


@pytest.fixture
def graphs(recordings):  # noqa: F811
    return recordings


@pytest.fixture
def model():
    return small(tie_embeddings=False)


def run(model, prompts=PROMPTS, count=6, **options):
    """The tokens, and the log-probabilities, which show a change that is too small for the tokens."""
    rows, logprobs = model.generate(prompts, count, return_logprobs=True, **options)
    return lists(rows), torch.cat(logprobs)


def checked(model, *args, **options):
    got, want = run(model, *args, **options), run(model, *args, cuda_graph=False, **options)
    assert got[0] == want[0]
    torch.testing.assert_close(got[1], want[1], atol=1e-4, rtol=0)
    return got[1]


def alive(references):
    return [reference() is not None for reference in references]


def test_later_calls_replay_the_graph_from_empty_states(model, graphs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: pytest.fail("the allocator's cache was emptied"))
    checked(model)
    checked(model, lists(ids(3, 2)), 8)
    checked(model, PROMPTS[::-1], 2, repetition_penalty=2)
    sampled = [run(model, temperature=1, top_p=0.9, generator=seeded(), cuda_graph=x)[0] for x in (True, False)]
    assert sampled[0] == sampled[1] and len(graphs) == 1
    for prompts in (PROMPTS, PROMPTS[::-1]):
        assert lists(model.generate(prompts, 6)) == lists(model.generate(prompts, 6, cuda_graph=False))
    assert len(graphs) == 2


def test_a_failed_call_leaves_nothing_in_the_kept_states(model, graphs):
    with pytest.raises(KeyboardInterrupt):
        run(model, streamer=Streamer(fail_at=4))
    weight = model.backbone.layers[0].mixer.in_proj.weight.data
    good = weight.clone()
    weight.fill_(torch.nan)
    with pytest.raises(RuntimeError, match="hold a NaN"):
        run(model)
    weight.copy_(good)
    checked(model)
    assert len(graphs) == 1


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_kept_rings_start_anew(backend, graphs):
    model, prompts = small((backend, torch.bfloat16), n_layer=1), [[1, 2], [3]]
    first, second = run(model, prompts), run(model, prompts)
    (step,) = mamba3.nn.generation.kept.KeptSteps.of(model).steps.values()
    assert isinstance(step.own.key_value_memory_dict[0], mamba3.DelayedPool)
    assert len(graphs) == 2  # the step and the short prefill
    assert first[0] == second[0] and torch.equal(first[1], second[1])


def doubled(parameter):
    return nn.Parameter(2 * parameter.detach())


class Doubling(nn.Module):
    def forward(self, weight):
        return 2 * weight


CHANGES = {
    "values": lambda model, mixer: mixer.out_proj.weight.data.mul_(2),
    "parameter": lambda model, mixer: setattr(mixer.out_proj, "weight", doubled(mixer.out_proj.weight)),
    "data": lambda model, mixer: setattr(mixer.D, "data", 9 * mixer.D.data),
    "assigned": lambda model, mixer: model.load_state_dict(small(seed=1).state_dict(), assign=True),
    "module": lambda model, mixer: setattr(model, "lm_head", nn.Linear(32, 56, device=DEVICE)),
    "attribute": lambda model, mixer: setattr(mixer, "A_floor", 5.0),
    "moved": lambda model, mixer: model.bfloat16().float(),
    "hook": lambda model, mixer: mixer.register_forward_hook(lambda _, x, y: 2 * y),
    "hook on the model": lambda model, mixer: model.register_forward_pre_hook(lambda _, x: x[0] // 2),
    "forward": lambda model, mixer: setattr(mixer.out_proj, "forward", lambda x: x[..., :32]),
    "parametrized": lambda model, mixer: nn.utils.parametrize.register_parametrization(mixer, "D", Doubling()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_shows_in_the_next_call(model, graphs, change):
    before = run(model)[1]
    CHANGES[change](model, model.backbone.layers[0].mixer)
    assert (checked(model) - before).abs().max() > 3e-4
    assert len(graphs) == 1 + (change != "values")


def test_a_patched_class_and_a_global_hook_show(model, graphs, monkeypatch):
    run(model)
    with nn.modules.module.register_module_forward_hook(lambda m, x, y: 2 * y if m is model.lm_head else None):
        checked(model)
    checked(model)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: 2 * x @ self.weight.T)
    checked(model)
    assert len(graphs) == 4


@pytest.mark.parametrize("change", ["parameter", "hook", "hook on the model"])
def test_a_change_during_a_call_shows_at_once(graphs, change):
    def result(cuda_graph):
        model = small(tie_embeddings=False)

        def processor(input_ids, logits):
            if input_ids.shape[1] == 18 + 3:
                CHANGES[change](model, model.backbone.layers[0].mixer)
            return logits

        return run(model, count=8, logits_processor=processor, cuda_graph=cuda_graph)[1]

    torch.testing.assert_close(result(True), result(False), atol=1e-4, rtol=0)
    assert len(graphs) == 2


def test_what_an_adapter_keeps_in_a_container_shows(model, graphs, unwarned):
    class Adapted(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.scaling = base, {"default": 1.0}

        def forward(self, x):
            return self.base(x) * self.scaling["default"]

    mixer = model.backbone.layers[0].mixer
    mixer.out_proj = Adapted(mixer.out_proj)
    with pytest.warns(UserWarning, match="captures a graph at each call of a model with hooks, adapters"):
        before = run(model)[1]
    mixer.out_proj.scaling["default"] = 3.0
    assert not torch.allclose(checked(model), before)
    assert alive(graphs) == [False, False]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_graphs_of_its_own(model, graphs, duplicate):
    model.keep_graphs(1)
    run(model)
    other = duplicate(model)
    other.lm_head.weight.data.mul_(2)
    for each in (other, model, other):
        checked(each)
    run(other, PROMPTS[:1])
    assert alive(graphs) == [True, False, True]


def test_the_bounds(model, graphs, unwarned):
    model.keep_graphs(2)
    for rows in (1, 2, 1, 3):
        run(model, PROMPTS[:rows], 5)
    assert alive(graphs) == [True, False, True]
    row = sum(x.nbytes for x in model.allocate_inference_cache(1, delayed_writes="auto")._tensors())
    model.keep_graphs(max_bytes=int(3.5 * row))
    assert alive(graphs) == [False, False, True]

    during = []
    run(model, PROMPTS[:2], 5, logits_processor=lambda _, x: during.append(alive(graphs)[2]) or x)
    assert not any(during)  # the old states went before the new ones came
    with pytest.warns(UserWarning, match="pass the max_bytes of keep_graphs"):
        run(model, [[1]] * 4, 5)
    model.keep_graphs(0)
    run(model, PROMPTS[:1], 5)
    assert alive(graphs) == [False] * 6
    with pytest.raises(ValueError, match="max_bytes must be an integer"):
        model.keep_graphs(max_bytes=-1)


@pytest.mark.parametrize("way", ["release", "move", "delete"])
def test_the_graph_and_the_states_can_be_freed(graphs, way):
    model = small()
    run(model)
    (step,) = mamba3.nn.generation.kept.KeptSteps.of(model).steps.values()
    held = [*graphs, weakref.ref(step.own._tensors()[0])]
    del step
    model.to(DEVICE)
    gc.collect()  # a first call imports modules, whose leftovers may hold its frames
    assert alive(held) == [True, True]
    gc.disable()
    try:
        model = model.release_graphs() or model if way == "release" else model.to("meta") if way == "move" else None
        assert alive(held) == [False, False]
    finally:
        gc.enable()


def test_a_pools_graph_serves_any_slots_and_does_not_hold_the_pool(model, graphs):
    pool, eager = model.allocate_inference_cache(4), model.allocate_inference_cache(4)
    for slots in ([0, 1, 2], [3, 0, 1]):
        at = torch.tensor(slots, device=DEVICE)
        stop = run(model, cache=copy.deepcopy(eager).at(at), cuda_graph=False)[0][0][-3]
        got = run(model, cache=pool.at(at), eos_token_id=stop)
        assert got[0] == run(model, cache=eager.at(at), eos_token_id=stop, cuda_graph=False)[0]
        torch.testing.assert_close(pool.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-4)
    assert len(graphs) == 1
    run(model, cache=eager.at(at))
    assert len(graphs) == 2
    state = weakref.ref(pool.key_value_memory_dict[0].ssm)
    del pool
    assert state() is None


def test_a_hybrid_captures_again_when_its_text_outgrows_the_room(graphs, monkeypatch):
    monkeypatch.setattr(mamba3.nn.generation.kept, "ROOM_MULTIPLE", 16)
    model, counts = small(attn_layer_idx=[1], attn_cfg={"num_heads": 2, "causal": True}), []
    for length in (2, 10, 11, 3):
        checked(model, lists(ids(1, length)))
        counts.append(len(graphs))
    assert counts == [1, 1, 2, 2]


def test_a_state_that_a_replay_would_lose_is_refused(graphs):
    class Replacing(Echo):
        def forward(self, u, inference_params):
            inference_params.key_value_memory_dict[self.layer_idx] = u[:, -1:].clone()
            return u

    with pytest.raises(RuntimeError, match="assigns a new tensor to a state in the cache"):
        small(mixers={0: Replacing}).generate(PROMPTS[:1], 6)


@needs_gpu
def test_graphs_that_last_for_a_call_take_no_more_gpu_memory(model):
    model.keep_graphs(0)
    readings = []
    for _ in range(6):
        model.generate(PROMPTS, 8)
        readings.append(torch.cuda.memory_reserved())
    assert readings[-1] <= readings[2], readings


def test_tied_weights_keep_the_quick_check(graphs, monkeypatch):
    model = small(tie_embeddings=True)
    model.generate(PROMPTS, 6)
    monkeypatch.setattr(mamba3.graphs.watch, "_properties", lambda x: pytest.fail("each tensor was read in Python"))
    model.generate(PROMPTS, 6)
    assert len(graphs) == 1
