"""`generate` beside other threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from harness import BFLOAT16, DEVICE, mamba3, needs_gpu
from models import small
from test_generation import PROMPTS, Streamer, lists, recordings  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:mamba3 (falls back|takes a slower path)")
threads = mamba3.graphs.threads
TIMEOUT = 60


def test_calls_that_overlap_share_no_buffers(recordings):  # noqa: F811
    model, meeting, batches = small(tie_embeddings=False), threading.Barrier(2), (PROMPTS, PROMPTS[::-1])
    want = [lists(model.generate(prompts, 7)) for prompts in batches]

    class InStep(Streamer):
        def put(self, tokens):
            meeting.wait(TIMEOUT)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda prompts: lists(model.generate(prompts, 7, streamer=InStep())), batches)) == want
    assert len(recordings) == 2


@pytest.mark.parametrize("failures", [2, 3])
def test_an_aborted_capture_is_repeated(recordings, monkeypatch, failures):  # noqa: F811
    model, record, attempts = small(), mamba3.graphs.cuda.record, []

    def aborted(work, *args, **kwargs):
        def spoiled():
            work()
            attempts.append(1)
            if len(attempts) <= failures:
                raise RuntimeError("a previous error during capture")

        return record(spoiled, *args, **kwargs)

    monkeypatch.setattr(mamba3.graphs.cuda, "record", aborted)
    if failures == 2:
        assert lists(model.generate(PROMPTS, 6)) == lists(model.generate(PROMPTS, 6, cuda_graph=False))
    else:
        with pytest.raises(RuntimeError, match="needs cuda_graph=False: a previous error"):
            model.generate(PROMPTS, 6)
    assert len(attempts) == 3


def test_a_wait_for_the_device_comes_after_the_capture(monkeypatch):
    events = []
    monkeypatch.setattr(torch._C, "_accelerator_synchronizeDevice", events.append)
    with threads.without_device_waits():
        other = threading.Thread(target=torch.accelerator.synchronize, args=(0,))
        other.start()
        other.join(0.2)
        events.append("captured")
    other.join(TIMEOUT)
    assert events == ["captured", 0]
    assert torch._C._accelerator_synchronizeDevice == events.append


def test_a_capture_comes_after_a_wait_that_is_under_way(monkeypatch):
    busy, captured = threading.Lock(), []

    def capture():
        with threads.without_device_waits():
            captured.append(True)

    # Like torch's function, a lock's method has no Python frame.
    monkeypatch.setattr(torch._C, "_accelerator_synchronizeDevice", busy.acquire)
    busy.acquire()
    waiting = threading.Thread(target=torch.accelerator.synchronize, args=(1,), daemon=True)
    waiting.start()
    waiting.join(0.2)
    capturing = threading.Thread(target=capture)
    capturing.start()
    capturing.join(0.2)
    assert not captured
    busy.release()
    capturing.join(TIMEOUT)
    assert captured


def test_threads_that_wait_for_each_other_do_not_hang(monkeypatch):
    events = []
    monkeypatch.setattr(torch._C, "_accelerator_synchronizeDevice", events.append)
    monkeypatch.setattr(threads, "PATIENCE", 0.01)
    with threads.without_device_waits(), ThreadPoolExecutor(1) as pool:
        pool.submit(torch.accelerator.synchronize, 0).result(TIMEOUT)
    assert events == [0]


@contextmanager
def repeating(work):
    """Yields a list that has the results of another thread's calls of `work`."""
    stop, results = threading.Event(), []

    def loop():
        while not stop.wait(1e-4):
            results.append(work())

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(loop)
        try:
            yield results
        finally:
            stop.set()
        running.result(TIMEOUT)


def captures_beside(work):
    model = small(BFLOAT16)
    model.keep_graphs(0)
    want = lists(model.generate(PROMPTS, 8, cuda_graph=False))
    torch.manual_seed(1)
    with repeating(work) as results:
        for _ in range(6):
            assert lists(model.generate(PROMPTS, 8)) == want
    return results


@needs_gpu
@pytest.mark.parametrize("module", [torch.cuda, torch.accelerator], ids=["cuda", "accelerator"])
def test_another_thread_synchronizes(recordings, module):  # noqa: F811
    assert captures_beside(lambda: module.synchronize(torch.device(DEVICE, 0))) and len(recordings) == 6


@needs_gpu
def test_another_threads_dropout_draws_what_it_would_alone(recordings):  # noqa: F811
    ones = torch.ones(64, device=DEVICE)
    got = captures_beside(lambda: torch.dropout(ones, 0.5, True))
    torch.manual_seed(1)
    assert torch.equal(torch.stack(got), torch.stack([torch.dropout(ones, 0.5, True) for _ in got]))
    assert len(recordings) == 6


@needs_gpu
def test_a_step_may_draw_random_numbers(recordings):  # noqa: F811
    model = small(BFLOAT16)
    model.lm_head.register_forward_hook(lambda _, x, logits: torch.rand_like(logits))
    assert len(set(model.generate([[1]], 24)[0][-20:].tolist())) > 8 and len(recordings) == 1


@needs_gpu
def test_native_code_aborts_a_capture(recordings):  # noqa: F811
    model, synchronize, errors = small(BFLOAT16), torch._C._cuda_synchronize, []
    want = lists(model.generate(PROMPTS, 8, cuda_graph=False))

    def interfere():
        torch.cuda.set_device(0)
        synchronize()

    def once(*_):
        if torch.cuda.is_current_stream_capturing() and not errors:
            with ThreadPoolExecutor(1) as pool:
                errors.append(pool.submit(interfere).exception(TIMEOUT))

    model.backbone.layers[0].register_forward_hook(once)
    assert lists(model.generate(PROMPTS, 8)) == want
    assert isinstance(errors[0], RuntimeError) and len(recordings) == 1
    assert torch.rand(2, device=DEVICE).isfinite().all()
