"""The capture through CUDA's driver, with stand-ins for the driver and for torch's streams and allocator."""

import gc
import itertools
from collections import Counter
from contextlib import nullcontext
from ctypes import c_void_p
from types import SimpleNamespace

import pytest
import torch

from harness import mamba3

cuda, driver = mamba3.graphs.cuda, mamba3.graphs.driver
record = cuda.record  # before the recorder replaces it
STREAM, GRAPH, EXECUTABLE = 2**40 + 1, 2**40 + 2, 2**40 + 3
CARD = torch.device("cuda", 0)


class Driver:
    def __init__(self):
        self.calls, self.fails, self.users = [], None, Counter()

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append((name, *[x.value for x in arguments if isinstance(x, c_void_p)]))
            if name == "cuStreamEndCapture" != self.fails:
                arguments[1]._obj.value = GRAPH
            if name == "cuGraphInstantiateWithFlags" != self.fails:
                arguments[0]._obj.value = EXECUTABLE
            return 901 if name == self.fails else 0

        return call


@pytest.fixture
def fake(monkeypatch):
    gc.collect()  # real graphs must not end in the stand-ins
    fake, pools = Driver(), itertools.count()
    torchs = {
        "current_raw_stream": lambda device: STREAM,
        "begin_allocate_to_pool": lambda device, pool: fake.users.update([pool, "capturing"]),
        "end_allocate_to_pool": lambda device, pool: fake.users.subtract(["capturing"]),
        "release_pool": lambda device, pool: fake.users.subtract([pool]),
    }
    for name, function in torchs.items():
        monkeypatch.setitem(vars(mamba3._runtime.torch_compat), name, function)
    monkeypatch.setattr(driver, "_library", lambda: fake)
    monkeypatch.setattr(driver, "is_needed", lambda: True)
    monkeypatch.setattr(cuda, "_arenas", {})
    monkeypatch.setattr(cuda, "_on", nullcontext)
    stand_ins = {"device": nullcontext, "Stream": id, "current_device": int, "graph_pool_handle": pools.__next__}
    monkeypatch.setattr(torch, "cuda", SimpleNamespace(**vars(torch.cuda) | stand_ins))
    yield fake
    cuda._arenas.clear()
    gc.collect()
    assert not any(fake.users.values())


def test_graphs_share_a_pool_that_outlives_them(fake):
    record(lambda: fake.calls.append("work"), CARD, lasting=True)()
    assert fake.calls == [
        ("cuStreamBeginCapture_v2", STREAM),
        "work",
        ("cuStreamEndCapture", STREAM),
        ("cuGraphInstantiateWithFlags", GRAPH),
        ("cuGraphDestroy", GRAPH),
        ("cuGraphLaunch", EXECUTABLE, STREAM),
    ]
    replay = record(list, CARD, lasting=True)
    assert +fake.users == {0: 2}
    del replay
    assert +fake.users == {0: 1} and fake.calls[-1] == ("cuGraphExecDestroy", EXECUTABLE)


@pytest.mark.parametrize("call", ["cuStreamBeginCapture_v2", "cuStreamEndCapture", "cuGraphInstantiateWithFlags"])
def test_a_failure_leaves_no_capture_and_no_pool(fake, call):
    fake.fails = call
    with pytest.raises(RuntimeError, match=f"{call} failed with CUDA error 901"):
        record(list, CARD, lasting=True)
    assert not any(fake.users.values())


def test_a_random_operator_takes_torchs_graph_and_another_pool(fake):
    pools = []

    class Torchs:
        capture_end = replay = list

        def capture_begin(self, pool, capture_error_mode):
            pools.append(pool)
            self.pool = lambda: pool

    def draws():
        if not pools:
            raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode.")

    torch.cuda.CUDAGraph = Torchs
    for _ in range(2):
        pools.clear()
        record(draws, CARD, lasting=True)
        assert pools == [1] and +fake.users == {0: 1}
