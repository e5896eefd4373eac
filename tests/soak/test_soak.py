"""The same call gives the same bits, however often it runs and whatever shares the card.

A race shows in a few calls of many, and only at some sizes. Select the whole test with `-m soak`, in one process.
"""

import pytest
import torch

from harness import DEVICE, GPU, needs_gpu
from repetition import assert_repeats, count_differences
from soak_calls import CALLS, build

REPEATS = 1000
FOLLOWED = [name for name in CALLS if "-layer" in name or "-no-norm" in name]
FOLLOWED += ["scan-model", "scan-long", "scan-uneven-rows", "scan-waves", "scan-few-heads"]


@needs_gpu
@pytest.mark.soak
@pytest.mark.parametrize("name", CALLS)
def test_alone(name):
    assert_repeats(build(name), REPEATS)


@needs_gpu
@pytest.mark.soak
@pytest.mark.parametrize("name", CALLS)
def test_beside_another_stream(name):
    assert_repeats(build(name), REPEATS, beside=True, poison=True)


@needs_gpu
@pytest.mark.soak
@pytest.mark.parametrize("name", FOLLOWED)
def test_alone_on_poisoned_memory(name):
    """With the card to itself, a sweep leaves multiprocessors to the kernels that take its sums while it runs."""
    assert_repeats(build(name), REPEATS, poison=True)


@needs_gpu
@pytest.mark.kernels_ci
@pytest.mark.parametrize("name", ["scan-model", "scan-siso"])
def test_briefly(name):
    call = build(name)
    assert_repeats(call, 200)
    assert_repeats(call, 100, beside=True, poison=True)


@pytest.mark.skipif(GPU, reason="the real kernels run here")
@pytest.mark.usefixtures("emulator")
@pytest.mark.parametrize("name", CALLS)
def test_tiny_on_the_emulator(name):
    assert_repeats(build(name, tiny=True), 2, poison=True)


@pytest.mark.parametrize("beside", [False, pytest.param(True, marks=needs_gpu)], ids=["alone", "beside"])
def test_one_bit_in_every_third_call_is_counted(beside):
    calls = torch.zeros((), dtype=torch.int16, device=DEVICE)
    values = torch.arange(1, 25, dtype=torch.bfloat16, device=DEVICE).view(4, 6)

    def call():
        calls.add_(1)
        changed, sign = values.clone(), values.clone()
        changed.view(torch.int16)[3, 5] ^= calls % 3 == 0
        sign[0, 0] *= torch.where(calls % 3 == 0, -0.0, 0.0)
        return {"same": values.clone(), "last bit": changed.T, "odd size": changed[3, 1:], "sign of zero": sign}

    assert count_differences(call, 30, beside) == {"same": 0, "last bit": 10, "odd size": 10, "sign of zero": 10}
    calls.zero_()
    with pytest.raises(pytest.fail.Exception, match="last bit +10 of 30"):
        assert_repeats(call, 30, beside)
