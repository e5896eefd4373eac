"""The CUDA sources, compiled for the CPU against tests/emulator, so that a machine without a GPU checks their logic.

This covers the mma.sync path with the device's roundings, and test_hopper.py covers Hopper's own sweeps. Neither says
anything of wgmma, of the compiler or of speed.
"""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from harness import GPU, STATEFUL, Case, Target, assert_same_bits, check, draw, evaluate, mamba3, run
from recording import Recorder, opcheck

pytestmark = [pytest.mark.skipif(GPU, reason="the real kernels run here"), pytest.mark.usefixtures("emulator")]

TARGETS = [Target("cuda", torch.bfloat16), Target("cuda", torch.float16), Target("cuda", torch.float32)]
SMALL = replace(STATEFUL, B=1, H=2)


SIZES = [
    Case(B=1, S=37, H=2, N=128, Na=32),
    Case(B=2, S=70, H=6, G=2, R=1, N=128, Na=32, rotary="interleaved", mimo=False),
    replace(SMALL, S=67, H=3, P=128, N=128, R=2, Na=63, norm=True, rotary="interleaved"),
    replace(SMALL, S=19, P=48, N=96, R=3, Na=33, norm=True, gate=False),
    replace(SMALL, S=130, H=6, P=80, N=16, R=1, Na=1, skip=False, gate=False),
    replace(SMALL, S=1, P=32, N=32, R=2, Na=16),
    replace(SMALL, lengths=(0, 3, 0, 70, 1, 16, 0), G=2, P=32, N=32, R=4, Na=7),
    Case(lengths=(15, 150, 0, 33), H=5, P=32, N=64, R=2, Na=32, final=True),
    replace(SMALL, S=21, R=8, N=128, Na=32),
    replace(SMALL, lengths=(9, 0, 12), H=1, P=32, N=48, R=5, Na=24, norm=True, rotary="interleaved"),
    replace(SMALL, S=37, N=256, Na=64),
    replace(SMALL, S=70, N=176, R=1, Na=88, norm=True),
    replace(SMALL, lengths=(35, 0, 3), P=32, N=208, R=2, Na=70, gate=False, rotary="interleaved"),
    replace(SMALL, S=35, H=1, P=256, N=32, R=2, norm=True),
    replace(SMALL, S=66, H=1, P=132, N=16, R=1, Na=8, norm=True),
]


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("case", SIZES, ids=str)
def test_sizes(target, case):
    check(target, case)


LONG = [
    replace(SMALL, S=700, N=128, Na=64, decay=0.02),
    replace(SMALL, B=3, S=600, H=1, R=1, Na=8, decay=0.02, norm=True),
    replace(SMALL, lengths=(500, 0, 3, 128, 260), H=5, R=2, P=32, N=32, decay=0.02, rotary="interleaved"),
    Case(B=2, S=256, H=3, P=128, N=32, decay=0.1),
    replace(SMALL, S=270, H=1, P=32, N=256, R=8, Na=100, decay=0.02),
]


@pytest.mark.slow
@pytest.mark.parametrize("target, processors", [(TARGETS[0], 1), *((target, 5) for target in TARGETS)], ids=str)
@pytest.mark.parametrize("case", LONG, ids=str)
def test_segments_and_slices(target, case, processors, monkeypatch):
    monkeypatch.setenv("EMULATED_PROCESSORS", str(processors))
    check(target, case)


def test_bad_offsets_divide_the_tokens(monkeypatch):
    """On a GPU they are not checked: each is raised to the largest so far and held to S, and the ends are 0 and S."""
    monkeypatch.setattr(mamba3.ops.scan.backends, "check_offsets", lambda *_: None)
    problem = draw(replace(SMALL, lengths=(20, 0, 0, 20, 0), P=32, N=32), torch.bfloat16)
    bad = torch.tensor([7, 20, -5, 3, 2**40, 11])
    assert_same_bits(run(TARGETS[0], problem.with_options(cu_seqlens=bad)), run(TARGETS[0], problem))


def test_the_package_lists_every_compiled_operator_and_each_has_a_fake():
    compiled, prefix = mamba3._runtime.compiled, "_mamba3_emulated::"
    names = [*(f"{prefix}cuda_{x}" for x in compiled.KERNELS), *(prefix + x for x in compiled.QUERIES)]
    assert sorted(names) == sorted(x for x in torch._C._dispatch_get_all_op_names() if x.startswith(prefix))
    assert [x for x in names if not torch._C._dispatch_has_kernel_for_dispatch_key(x, "Meta")] == []


@pytest.mark.parametrize(("R", "P", "N", "size"), [(1, 64, 128, 2 * 16384), (4, 80, 16, 3 * 16384)])
def test_the_fake_knows_the_size_of_the_checkpoints(R, P, N, size):
    """A bfloat16 state, padded to tiles of 64 × 64, for every 256 tokens at R = 1, and otherwise every 128."""
    problem = draw(Case(B=1, S=300, H=1, R=R, P=P, N=N, Na=4), torch.bfloat16)
    for mode in (FakeTensorMode(), None):
        mamba3.ops.scan.cuda._checkpoint_layout.cache_clear()
        given = problem.map(lambda _, x, mode=mode: mode.from_tensor(x)) if mode else problem
        with mode or nullcontext(), Recorder() as recorder:
            evaluate(TARGETS[0].forward, given)
        _, (_, arguments) = recorder.calls
        assert [x.shape for x in arguments if getattr(x, "dtype", None) is torch.uint8] == [(size,)]


def test_the_operators_trace_with_checkpoints():
    with Recorder() as recorder:
        evaluate(TARGETS[0].forward, draw(replace(SMALL, S=20, P=32, N=32), torch.bfloat16))
    for (op, arguments), differentiable in zip(recorder.calls, (True, False), strict=True):
        mamba3.ops.scan.cuda._checkpoint_layout.cache_clear()
        opcheck(op, arguments, differentiable)
