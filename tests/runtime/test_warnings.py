"""How often a warning comes, and which line it names."""

import warnings

import pytest
import torch

from harness import DEVICE, GPU, Case, draw, keywords, mamba3, needs_gpu
from models import ids, small

OLD_GPU = "the CUDA kernels need compute capability 8.0 or later, got 7.5"
HALF = torch.float16
ssd = mamba3.ssd


def ones(*shape):
    return torch.ones(shape, dtype=HALF, device=DEVICE)


def forward():
    mamba3.forward(**keywords(draw(Case(S=3), HALF)))


def compiled_forward():
    torch.compile(mamba3.forward, fullgraph=True, backend="aot_eager")(**keywords(draw(Case(S=3), HALF)))


def step():
    state = mamba3.State.zeros(1, H=2, P=16, N=16, R=1, Na=4, dtype=HALF, device=DEVICE)
    keys, bias, scalar = ones(1, 1, 1, 16), ones(2, 1, 16), ones(1, 2)
    mamba3.step(keys, keys, ones(1, 2, 16), bias, bias, None, None, ones(1, 2, 4), -scalar, scalar, scalar, state)


def trained_layer():
    mamba3.Mamba3(32, d_state=16, headdim=16, device=DEVICE, dtype=HALF)(ones(1, 3, 32)).sum().backward()


def generate():
    # Later tokens are read through a CUDA stream.
    small(("auto", HALF)).generate(ids(1, 3), 3 if GPU else 1)


def mamba2_scan():
    ssd.mamba_chunk_scan_combined(ones(1, 3, 2, 16), ones(1, 3, 2), -ones(2), ones(1, 3, 1, 16), ones(1, 3, 1, 16), 64)


def conv():
    ssd.causal_conv1d_fn(ones(1, 8, 3), ones(8, 4))


def conv_update():
    ssd.causal_conv1d_update(ones(1, 8), ones(1, 8, 4), ones(8, 4))


def norm():
    ssd.rmsnorm_fn(ones(3, 8), ones(8))


def state_update():
    ssd.selective_state_update(ones(1, 4, 8), ones(1, 4), ones(1, 4), -ones(4, 8), ones(1, 8), ones(1, 8))


CALLS = [forward, step, trained_layer, generate, mamba2_scan, conv, conv_update, norm, state_update]


@pytest.fixture
def old_gpu(unwarned, monkeypatch):
    """The warnings on a GPU that the compiled kernels do not serve. Without a GPU, CPU tensors claim to be on one."""
    monkeypatch.setattr(mamba3._runtime.compiled, "unavailable", lambda device: OLD_GPU)
    if not GPU:
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", message=".*(mamba3|slower)")
        yield caught


# The compiler does not start while CPU tensors claim to be on a GPU.
@pytest.mark.parametrize("first", [*CALLS, pytest.param(compiled_forward, marks=needs_gpu)])
def test_an_old_gpu_gets_one_warning_at_the_first_callers_line(first, fresh_compiler, old_gpu):
    for call in (first, *CALLS):
        call()
        (warning,) = old_gpu
    assert str(warning.message) == f"mamba3 falls back to its slower portable backend: {OLD_GPU}"
    assert warning.filename == __file__
    assert warning.lineno in {line for _, _, line in first.__code__.co_lines()}
