import gc
import math
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from harness import BFLOAT16, DEVICE, GPU, mamba3, needs_gpu
from models import VOCABULARY, Attention, ids, small

Sampler = mamba3.nn.generation.sampling.Sampler
PROMPTS = [ids(length, seed=length).tolist() for length in (3, 1, 18)]


@pytest.fixture(scope="module")
def model():
    return small()


@pytest.fixture
def recordings(monkeypatch):
    """Weak references to the graphs that were captured: CUDA's if there is a GPU, and their stand-in's if not."""
    if not GPU:
        monkeypatch.syspath_prepend(Path(__file__).parents[1] / "graphs")
        import cpu_recorder

        cpu_recorder.install(mamba3.graphs, monkeypatch)
        monkeypatch.setattr(mamba3.ops.matvec, "_is_watched", lambda: False)  # the stand-in is a mode
    record, made = mamba3.graphs.cuda.record, []

    def watched(*args, **kwargs):
        replay = record(*args, **kwargs)
        made.append(weakref.ref(replay))
        return replay

    monkeypatch.setattr(mamba3.graphs.cuda, "record", watched)
    return made


def seeded(seed=0):
    return torch.Generator(DEVICE).manual_seed(seed)


def lists(rows):
    return [row.tolist() for row in rows]


@torch.no_grad()
def assert_greedy(model, prompt, row, count, slack=1e-4):
    """Each new token is the likeliest, to rounding, in one uncached call on the row alone."""
    assert row[: len(prompt)].tolist() == prompt and len(row) == len(prompt) + count
    logits = model(row[None, :-1]).logits[0, len(prompt) - 1 :, :VOCABULARY].float()
    shortfall = logits.amax(1) - logits.gather(1, row[len(prompt) :, None])[:, 0]
    assert shortfall.max() <= slack * logits.std()


class Streamer:
    def __init__(self, fail_at=None):
        self.values, self.ends, self.fail_at = [], 0, fail_at

    def put(self, tokens):
        if len(self.values) == self.fail_at:
            raise KeyboardInterrupt
        self.values.append(tokens)

    def end(self):
        self.ends += 1


def test_greedy_with_unequal_prompts(target):
    model = small(target)
    rows = model.generate(PROMPTS, 10)
    for prompt, row in zip(PROMPTS, rows, strict=True):
        assert_greedy(model, prompt, row, 10, 1e-4 if target.dtype == torch.float32 else 0.2)
    assert len(set(torch.cat([row[-10:] for row in rows]).tolist())) > 8  # the test can tell tokens apart


@pytest.mark.parametrize("count", [0, 1, 2, 7])
def test_a_tensor_gives_a_tensor(model, count):
    prompts = ids(2, 4).int()
    rows = model.generate(prompts, count)
    assert (rows.shape, rows.dtype, rows.device.type) == ((2, 4 + count), torch.int64, DEVICE)
    assert not rows.is_inference()
    assert lists(rows) == lists(model.generate(list(prompts), count))
    assert torch.equal(rows, model.generate(prompts, 7)[:, : 4 + count])


def test_no_prompts(model):
    assert model.generate([]) == []
    assert model.generate(ids(0, 4)).shape == (0, 4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_prompts(model, side):
    padded = nn.utils.rnn.pad_sequence(list(map(torch.tensor, PROMPTS)), True, -1, side)
    rows = model.generate(padded, 5, attention_mask=padded >= 0)
    assert lists(rows[:, :-5]) == lists(padded)
    assert lists(rows[:, -5:]) == [row[-5:] for row in lists(model.generate(PROMPTS, 5))]


def test_prefill_is_one_scan_and_projects_one_position_a_prompt():
    model, scans, projections = small(), [], []
    model.backbone.layers[0].mixer.register_forward_hook(lambda _, inputs, y: scans.append(y.shape[:2]))
    model.lm_head.register_forward_hook(lambda _, inputs, y: projections.append(y.shape[:2]))
    model.generate(PROMPTS, 3)
    assert scans == [(1, 22), (3, 1), (3, 1)]
    assert projections == [(3, 1)] * 3


@pytest.mark.parametrize("pad", [None, -1])
def test_stop_tokens(model, pad):
    prompts, streamer = ids(3, 4), Streamer()
    free = lists(model.generate(prompts, 12)[:, 4:])
    stops = [free[0][0], free[1][3], free[2][6]]
    cut = [row[: 1 + min(i for i, token in enumerate(row) if token in stops)] for row in free]
    longest = max(map(len, cut))
    assert min(map(len, cut)) < longest < 12

    assert [row[4:] for row in lists(model.generate(lists(prompts), 12, eos_token_id=stops))] == cut
    rows = model.generate(prompts, 12, eos_token_id=stops, pad_token_id=pad, streamer=streamer)
    assert lists(rows[:, 4:]) == [row + [pad or stops[0]] * (longest - len(row)) for row in cut]
    assert torch.equal(torch.column_stack(streamer.values), rows.cpu())
    assert streamer.ends == 1
    assert model.generate(prompts[:1], 12, eos_token_id=stops[0]).shape == (1, 5)


def test_a_streamer_is_at_most_one_step_behind():
    model, streamer, seen = small(), Streamer(), []
    model.register_forward_hook(lambda *_: seen.append(len(streamer.values)))
    model.generate(PROMPTS, 6, streamer=streamer, cuda_graph=False)
    assert seen == ([1, 2, 2, 3, 4, 5] if GPU else [1, 2, 3, 4, 5, 6])
    assert streamer.values[0][1].tolist() == [0] * 17 + PROMPTS[1]


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 55, "top_p": 0.9}], ids=str
)
def test_padding_ids_are_never_emitted(options):
    model = small()
    bonus = 100.0 * (torch.arange(56, device=DEVICE) >= VOCABULARY)
    model.lm_head.register_forward_hook(lambda _, inputs, logits: logits + bonus)
    assert model.generate(ids(4, 2), 6, **options).max() < VOCABULARY


def test_a_generator_decides_the_sample_and_spares_the_global_one(model):
    state = torch.cuda.get_rng_state if GPU else torch.get_rng_state
    before = state()
    first, again, other = (lists(model.generate(PROMPTS, 8, 1.0, generator=seeded(seed))) for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(state(), before)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-60}, [0, 1, 0, 0]),
        ({"temperature": 1}, [2, 4, 1, 3]),
        ({"temperature": 0.5, "top_k": 9}, [4, 16, 1, 9]),
        ({"temperature": 1, "top_k": 2}, [0, 4, 0, 3]),
        ({"temperature": 1, "top_p": 0.75}, [2, 4, 0, 3]),
        ({"temperature": 1, "top_p": 1e-60}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"temperature": 1, "min_p": 0.4}, [2, 4, 0, 3]),
        ({"temperature": 0.5, "min_p": 0.4}, [0, 16, 0, 9]),
        ({"temperature": 1, "top_p": 0.5, "min_p": 1}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_p": 0.75, "min_p": 0.4}, [2, 4, 0, 3]),
    ],
    ids=str,
)
def test_the_distribution_of_samples(options, weights):
    logits = torch.tensor([2.0, 4, 1, 3], device=DEVICE).log().expand(20_000, -1)
    shares = Sampler(**options, generator=seeded())(logits).flatten().bincount(minlength=4).cpu() / len(logits)
    want = torch.tensor(weights) / sum(weights)
    assert torch.equal(shares == 0, want == 0)
    assert (shares - want).abs().max() < 0.015


@torch.no_grad()
def test_the_repetition_penalty_counts_each_token_once_and_no_padding(model):
    prompts, scores = [[3, 3, 4, 55], [7]], []
    rows = model.generate(prompts, 5, repetition_penalty=3, logits_processor=lambda _, x: scores.append(x) or x)
    assert lists(rows) == lists(model.generate(prompts, 5, repetition_penalty=3))
    for i, row in enumerate(rows):
        for step, want in enumerate(model(row[None, :-1]).logits[0, -5:, :VOCABULARY]):
            for token in set(row[: step - 5].tolist()) - {55}:
                want[token] *= 3 if want[token] < 0 else 1 / 3
            torch.testing.assert_close(scores[step][i], want, atol=1e-4, rtol=1e-3)


def test_a_processor_sees_the_result_so_far_and_decides(model):
    script, seen = torch.tensor([[4, 9, 1, 1], [5, 6, 7, 9]], device=DEVICE), []

    def force(input_ids, logits):
        seen.append(input_ids)
        logits.fill_(-math.inf).scatter_(1, script[:, len(seen) - 1, None], 0)
        return logits.masked_fill(input_ids[:, -1:] == 9, math.nan)  # a row that has stopped

    rows = model.generate(ids(2, 3), 9, 1.0, eos_token_id=9, pad_token_id=-1, logits_processor=force)
    assert lists(rows[:, 3:]) == [[4, 9, -1, -1], [5, 6, 7, 9]]
    assert list(map(lists, seen)) == [lists(rows[:, :end]) for end in range(3, 7)]


@torch.no_grad()
@pytest.mark.parametrize("options", [{}, {"temperature": 2, "top_k": 9, "repetition_penalty": 2}], ids=str)
def test_logprobs_are_the_models_own(model, options):
    prompts = ids(2, 3)
    stop = int(model.generate(prompts, 6, generator=seeded(), **options)[0, 4])
    options = options | {"eos_token_id": stop, "return_logprobs": True}
    _, table = model.generate(prompts, 6, generator=seeded(), **options)
    rows, logprobs = model.generate(lists(prompts), 6, generator=seeded(), **options)
    assert len(logprobs[0]) < table.shape[1]
    assert torch.equal(table, nn.utils.rnn.pad_sequence(logprobs, batch_first=True))
    for row, got in zip(rows, logprobs, strict=True):
        want = model(row[None, :-1]).logits[0, 2:, :VOCABULARY].log_softmax(1).gather(1, row[3:, None])[:, 0]
        torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
    assert model.generate(prompts, 0, return_logprobs=True)[1].shape == (2, 0)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1, "top_p": 0.9}, {"temperature": 1, "top_k": 5, "repetition_penalty": 2}], ids=str
)
def test_logits_that_are_nan_raise(options):
    model, streamer, calls = small(), Streamer(), torch.zeros((), device=DEVICE)
    spoiled = torch.arange(3 * 56, device=DEVICE).view(3, 1, 56) == 56 + 20
    model.lm_head.register_forward_hook(lambda _, x, y: y.masked_fill(spoiled & (calls.add_(1) == 4), math.nan))
    with pytest.raises(RuntimeError, match="row 1 has no token to choose after 3 new ones"):
        model.generate(PROMPTS, 8, streamer=streamer, return_logprobs=bool(options), **options)
    assert (len(streamer.values), streamer.ends) == (4, 1)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.8, "top_p": 0.9}, {"ssm_dtype": torch.bfloat16}, {"autocast": True}], ids=str
)
def test_a_graph_changes_no_token(recordings, options):
    options = dict(options)
    autocast = options.pop("autocast", False)
    model, calls = small((BFLOAT16.backend, torch.float32) if autocast else BFLOAT16), []
    model.register_forward_hook(lambda *_: calls.append(1))
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        got = lists(model.generate(PROMPTS, 12, generator=seeded(), **options))
        assert (len(recordings), len(calls)) == (1, 3)  # the prefill, a real step and the recording
        assert got == lists(model.generate(PROMPTS, 12, generator=seeded(), cuda_graph=False, **options))
    assert (len(recordings), len(calls)) == (1, 15)


def test_a_graph_in_inference_mode(recordings):
    model = small()
    with torch.inference_mode():
        got = lists(model.generate(PROMPTS, 8))
    assert got == lists(model.generate(PROMPTS, 8))
    assert len(recordings) == 2


@pytest.mark.parametrize("fail_at", [None, 5], ids=["finished", "interrupted"])
def test_a_hooked_models_graph_and_states_go_with_the_call(recordings, fail_at):
    model, states, streamer = small(), [], Streamer(fail_at)

    def note(module, args, kwargs):
        states.append(weakref.ref(kwargs["cache"]._tensors()[0]))

    model.register_forward_pre_hook(note, with_kwargs=True)
    model.generate(PROMPTS, 8)  # a first call imports modules, whose leftovers may hold its frames
    gc.collect()
    gc.disable()
    try:
        model.generate(PROMPTS, 8, streamer=streamer)
    except KeyboardInterrupt:
        assert fail_at
    finally:
        alive = [reference() is not None for reference in (*recordings, *states)]
        gc.enable()
    assert alive == [False] * 8
    assert (len(streamer.values), streamer.ends) == (fail_at or 9, 1)


@needs_gpu
def test_repeated_calls_take_no_more_gpu_memory():
    model, readings = small(BFLOAT16), []
    for _ in range(6):
        model.generate(PROMPTS, 8)
        readings.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert all(last <= early for last, early in zip(readings[-1], readings[2], strict=True)), readings


def test_a_hybrid_generates_without_a_graph_and_says_so(recordings):
    model, prompts = small(mixers={0: Attention}), ids(2, 5)
    with pytest.warns(UserWarning, match="layer 0's Attention does not set capturable"):
        rows = model.generate(prompts, 8)
    assert not recordings
    for prompt, row in zip(lists(prompts), rows, strict=True):
        assert_greedy(model, prompt, row, 8)


class Echo(nn.Module):
    """Adds the previous position's input. Its whole state is a tensor, so a graph can hold it."""

    capturable = True

    def __init__(self, d_model, layer_idx, device=None, dtype=None):
        super().__init__()
        self.d_model, self.layer_idx = d_model, layer_idx

    def allocate_inference_cache(self, batch_size, max_seqlen, dtype=None):
        return torch.zeros(batch_size, 1, self.d_model, dtype=dtype, device=DEVICE)

    def forward(self, u, inference_params=None):
        last = (
            torch.zeros_like(u[:, :1])
            if inference_params is None
            else inference_params.key_value_memory_dict[self.layer_idx]
        )
        y = torch.cat((last, u[:, :-1]), dim=1).flip(-1)
        last.copy_(u[:, -1:])
        return y


def test_a_capturable_hybrid_replays_a_graph(recordings):
    model = small(mixers={1: Echo})
    (row,) = model.generate(PROMPTS[:1], 8)
    assert len(recordings) == 1
    assert_greedy(model, PROMPTS[0], row, 8)


def test_a_mixer_without_a_cache_is_refused():
    with pytest.raises(TypeError, match="layer 1's Identity needs an allocate_inference_cache"):
        small(mixers={1: nn.Identity}).generate(PROMPTS)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"input_ids": "text"}, TypeError, "a tensor or a list of prompts, got str"),
        ({"input_ids": [1, 2]}, TypeError, r"input_ids\[0\] must be a prompt"),
        ({"input_ids": [[1.5]]}, TypeError, r"input_ids\[0\] must be a prompt"),
        ({"input_ids": torch.ones(3, dtype=torch.long)}, ValueError, r"input_ids\[None\]"),
        ({"input_ids": torch.ones(1, 3)}, TypeError, "must hold integers"),
        ({"input_ids": [[1], []]}, ValueError, "prompt 1 is empty"),
        ({"input_ids": [[1, 56]]}, ValueError, "prompt 0 holds the id 56"),
        ({"attention_mask": torch.ones(3, 18)}, ValueError, "needs input_ids as one tensor"),
        (
            {"input_ids": torch.ones(1, 3).long(), "attention_mask": torch.ones(1, 2)},
            ValueError,
            "the shape of input_ids",
        ),
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens"),
        ({"temperature": -1}, ValueError, "temperature"),
        ({"temperature": float("nan")}, ValueError, "temperature"),
        ({"top_k": -1}, ValueError, "top_k"),
        ({"top_p": 0}, ValueError, "top_p"),
        ({"min_p": 1.5}, ValueError, "min_p"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty"),
        ({"logits_processor": [print]}, TypeError, "logits_processor must be a function"),
        ({"logits_processor": lambda ids, logits: None}, TypeError, "must return a tensor of logits, got NoneType"),
        ({"logits_processor": lambda ids, logits: logits[0]}, ValueError, r"must return shape \(3, 50\)"),
        ({"generator": 0}, TypeError, "generator"),
        ({"eos_token_id": VOCABULARY}, ValueError, "eos_token_id"),
        ({"pad_token_id": "x"}, TypeError, "pad_token_id"),
        ({"streamer": print}, TypeError, "streamer must have the methods put and end"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input(model, arguments, kind, message):
    with pytest.raises(kind, match=message):
        model.generate(**{"input_ids": PROMPTS} | arguments)
