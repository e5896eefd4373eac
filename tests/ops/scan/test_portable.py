"""The portable backend against the reference, which lets it stand in as the truth for long sequences."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness import FIELDS, FLOAT64, PACKED, STATEFUL, Case, assert_close, draw, evaluate, mamba3, run

portable, ScanArgs = mamba3.ops.scan.portable, mamba3.ops.scan.args.ScanArgs
TINY = replace(STATEFUL, S=150, H=4, G=2, P=6, N=8, R=3, Na=3, norm=True, decay=0.2)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(portable.blocks, "_CPU_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(portable.blocks, "_DEVICE_BLOCK_ELEMENTS", 1)


def record(problem):
    tensors = [problem.inputs.get(name.replace("state_", "initial.")) for name in ScanArgs._fields[:19]]
    return ScanArgs(*tensors, problem.options.get("cu_seqlens"), None, False, 1e-5, False, False, 0)


def both_sweeps(problem):
    """The backend alone, past the checks and the operators."""
    args = record(problem)
    y, state = portable.forward(args, True)
    dstate = [problem.cotangents[f"state.{name}"] for name in FIELDS]
    return [y, *state, *portable.backward(args, problem.cotangents["y"], dstate).values()]


@pytest.mark.parametrize(
    "case",
    [
        TINY,
        replace(TINY, R=1, Na=4, rotary="interleaved", mimo=False, norm=False),
        replace(TINY, S=70, mimo=False, gate=False, skip=False, initial=False),
        replace(TINY, S=70, H=1, G=1, P=1, N=2, R=1, Na=1, B=1, norm=False, final=False),
        replace(TINY, lengths=(0, 1, 100, 0, 21, 42, 0)),
        replace(TINY, lengths=(64, 70, 3), R=1, rotary="interleaved", initial=False),
    ],
    ids=str,
)
def test_float64_equals_the_reference(case, request):
    problem = draw(case, torch.float64)
    want = evaluate(mamba3.reference.forward, problem)
    assert_close(run(FLOAT64, problem), want, torch.float64)
    request.getfixturevalue("small_blocks")
    assert_close(run(FLOAT64, problem.with_options(chunk_size=5)), want, torch.float64)


@pytest.mark.parametrize("lengths", [(16, 32, 0), (0, 1, 40), (7,)], ids=str)
def test_chunks_past_the_true_count_change_nothing(lengths, monkeypatch, small_blocks):
    monkeypatch.setattr(portable.blocks, "_count_chunks", lambda ends, S, C: int(ends[-1]) + 7)
    problem = draw(replace(TINY, R=4, lengths=lengths), torch.float64).with_options(norm_eps=0.0)
    assert_close(run(FLOAT64, problem), evaluate(mamba3.reference.forward, problem), torch.float64)


@pytest.mark.parametrize(
    "bad", [(0, 75, 5, 40, 108), (0, 5, 75, 75, 2**40), (-9, -1, 0, 50, 60), (108, 0, 108, 0, 108)]
)
def test_bad_offsets_stay_in_bounds(bad):
    # On the CPU torch checks every index, so coming back at all shows it.
    problem = draw(replace(TINY, lengths=PACKED.lengths), torch.float32).map(lambda _, x: x.cpu())
    assert all(x.isfinite().all() for x in both_sweeps(problem.with_options(cu_seqlens=torch.tensor(bad))))


def test_no_value_is_read_back_from_a_device():
    problem = draw(replace(TINY, lengths=(5, 9)), torch.float32).map(lambda _, x: x.to("meta"))
    results = both_sweeps(problem.with_options(cu_seqlens=problem.options["cu_seqlens"].to("meta")))
    assert len(results) == 5 + 19 and all(x.is_meta for x in results)


class Meter(TorchDispatchMode):
    """Counts the bytes that operators allocate, in all and at the peak."""

    def __init__(self):
        super().__init__()
        self.total = self.live = self.peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        old = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        for x in tree_leaves(results):
            if isinstance(x, torch.Tensor) and (storage := x.untyped_storage()).data_ptr() not in old:
                self.total += storage.nbytes()
                self.live += storage.nbytes()
                weakref.finalize(storage, self.free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return results

    def free(self, size):
        self.live -= size


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_work_is_linear_and_working_memory_is_one_block(packed):
    def measure(S):
        case = Case(B=1, S=S, H=8, initial=True, final=True, lengths=(S - 99, 99) if packed else None)
        problem = draw(case, torch.float32).map(lambda _, x: x.cpu())
        if packed:
            problem = problem.with_options(cu_seqlens=problem.options["cu_seqlens"].cpu())
        with Meter() as meter:
            results = both_sweeps(problem)
        return meter, sum(x.nbytes for x in results)

    (short, short_results), (long, long_results) = measure(1024), measure(4096)
    assert long.total <= 4.4 * short.total
    assert long.peak - short.peak <= 1.5 * (long_results - short_results)
