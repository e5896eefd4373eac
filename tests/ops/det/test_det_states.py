"""States: shards of K, their sums in any order and on any number of ranks, and their rounding."""

import math
import random

import pytest
import torch
import torch.distributed as dist

from det_oracle import assert_bits, awkward, det, draw, shards, value_of
from harness import DEVICE, needs_gpu


def combined_at_random(states, rng):
    states = list(states)
    while len(states) > 1:
        rng.shuffle(states)
        count = rng.randint(2, 3)
        states = [det.det_combine(states[:count]), *states[count:]]
    return states[0]


@pytest.mark.kernels_ci
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_cut_combines_to_the_same_bits(dtype):
    x, w = draw(64, 8192, dtype=dtype, octaves=20), draw(96, 8192, dtype=dtype, octaves=20)
    y, whole, rng = det.det_gemm(x, w), det.det_gemm_partial(x, w), random.Random(0)
    for cuts in ([4096], range(2048, 8192, 2048), range(1024, 8192, 1024), [1024, 1024, 6144]):
        states = shards(x, w, cuts)
        assert_bits(det.det_combine(iter(states)), whole)
        assert_bits(combined_at_random(states, rng), whole)
    assert_bits(det.det_finalize(*whole), y)


def test_any_grouping_of_states_at_different_levels(form):
    scales = 2.0 ** (draw(8, 6, dtype=torch.float64) * 40).round().repeat_interleave(1024, 1)[:, :5136]
    x, w = draw(8, 5136, dtype=torch.float64) * scales, awkward(6, 5136, torch.float32)
    x[0, 0], x[0, 5000], x[1, 2000] = math.inf, -math.inf, math.inf
    states, whole, rng = shards(x, w, range(1024, 5136, 1024)), det.det_gemm_partial(x, w), random.Random(0)
    rises = {rise for _, tags in states for rise in ((whole[1] >> 2) - (tags >> 2)).flatten().tolist()}
    assert {0, 1, 2, 3, 4} < rises
    for _ in range(8):
        assert_bits(combined_at_random(states, rng), whole)


def test_the_most_blocks_that_a_state_may_hold(form):
    x, w = draw(4, 1024, octaves=4), draw(8, 1024)
    state = det.det_gemm_partial(x, w)
    for _ in range(30):
        state = det.det_combine([state, state])
    assert_bits(det.det_finalize(*state), det.det_gemm(x, w) * 2**30)


def test_any_state_rounds_to_the_nearest(form):
    rng = random.Random(0)

    def number():
        size = rng.randint(0, 61)
        return rng.choice([-1, 1]) * rng.choice([0, 1, 2**size, 2**size - 1, rng.getrandbits(size)])

    bins = [[number() for _ in range(3)] for _ in range(3000)]
    tags = [4 * rng.choice([rng.randint(0, 132), 34, 35, 36, 70, 99, 100]) + (i < 30) * (i % 4) for i in range(3000)]
    for tie in (2**53 + 1, 2**53 + 3, -(2**53) - 1):  # in the high bin, and in the middle one
        bins += [[nudge, *upper] for nudge in (-1, 0, 1) for upper in ((0, tie), (tie, 0))]
    state = torch.tensor(bins), torch.tensor(tags + [4 * 70] * 18, dtype=torch.int32)
    assert_bits(det.det_finalize(*(part.to(DEVICE) for part in state)), value_of(*state))


def test_states_may_be_sliced_and_are_never_aliased(form):
    x, w = draw(4, 32), draw(6, 32)
    state = det.det_gemm_partial(x, w)
    sliced = [part[1:, ::2].transpose(0, 1) for part in state]
    assert_bits(det.det_finalize(*det.det_combine([sliced, sliced])), 2 * det.det_gemm(x, w)[1:, ::2].T)
    assert_bits(det.det_finalize(*(part[2, 3] for part in state)), det.det_gemm(x, w)[2, 3])
    for part in det.det_combine([state]):
        part.zero_()
    assert_bits(state, det.det_gemm_partial(x, w))


def reduce_on_each_rank():
    x, w = awkward(9, 4096, torch.float32, device="cpu"), awkward(8, 4096, torch.float64, seed=1, device="cpu")
    x[4, 0], x[4, 4000], x[5, 3000], x[6, 1500] = math.inf, math.inf, -math.inf, math.nan
    whole, rank = det.det_gemm_partial(x, w), dist.get_rank()
    for size in (1, 2, 4):
        group = dist.new_subgroups(size)[0] if size < 4 else None
        state = shards(x, w, range(4096 // size, 4096, 4096 // size))[rank % size]
        before = [part.clone() for part in state]
        assert_bits(det.det_all_reduce(state, group), whole)
        assert_bits(state, before)
    assert_bits(det.det_all_reduce([part.transpose(0, 1) for part in state]), [part.transpose(0, 1) for part in whole])


def test_all_reduce_over_one_two_and_four_processes(ranks):
    ranks(4).run(reduce_on_each_rank)


@needs_gpu
def test_nccl_takes_the_collectives(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    state = det.det_gemm_partial(draw(64, 1024), draw(96, 1024))
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert_bits(det.det_all_reduce(state), state)
    finally:
        dist.destroy_process_group()
