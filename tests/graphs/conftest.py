import cpu_recorder
import pytest
import torch

from harness import GPU, mamba3


@pytest.fixture(autouse=True)
def recorder(monkeypatch):
    """Every test runs without gradients, on CUDA graphs if there is a GPU and on their stand-in if not."""
    if not GPU:
        cpu_recorder.install(mamba3.graphs, monkeypatch)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def manager():
    return mamba3.graphs.GraphManager()


@pytest.fixture
def full(manager):
    return lambda target, **options: mamba3.graphs.capture(manager=manager, **options)(target)


@pytest.fixture
def piecewise(manager):
    def decorate(target, splitting_ops=("graph_tests::shift", "graph_tests::accumulate"), **options):
        return mamba3.graphs.capture("piecewise", splitting_ops=splitting_ops, manager=manager, **options)(target)

    return decorate


@pytest.fixture(params=["full", "piecewise"])
def capture(request):
    return request.getfixturevalue(request.param)
