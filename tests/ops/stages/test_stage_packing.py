"""The stages as a serving engine calls them, on packed sequences."""

import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from harness import DEVICE, GPU, assert_close, assert_same_bits, mamba3, needs_gpu, poisoned
from ssd_recurrence import draw_scan
from stage_chains import DTYPES, draw_packed, packing, serve, ssd, true_finals


def draw_requests(count, H, G, dtype):
    generator = torch.Generator(DEVICE).manual_seed(G)
    lengths = torch.randint(1, 200, (count,), generator=torch.Generator().manual_seed(G)).tolist()
    lengths[:2] = 199, 1

    def normal(*shape, dtype=dtype):
        return torch.randn(1, sum(lengths), *shape, generator=generator, dtype=dtype, device=DEVICE)

    A = -0.1 * torch.rand(H, generator=generator, device=DEVICE)
    dt = F.softplus(normal(H, dtype=torch.float32) - 4)
    return {"x": normal(H, 64), "dt": dt, "A": A, "B": normal(G, 32) / 5} | packing(lengths)


def each_alone(x, dt, A, B, cu_seqlens, seq_idx, L):
    finals = []
    for a, b in pairwise(cu_seqlens.tolist()):
        dA_cumsum, steps = ssd._chunk_cumsum_fwd(dt[:, a:b], A, L)
        states = ssd.chunk_state(B[:, a:b], x[:, a:b], steps, dA_cumsum)
        finals.append(ssd._state_passing_fwd(states.flatten(3), dA_cumsum[..., -1])[1].unflatten(2, states.shape[3:]))
    return torch.cat(finals)


def recur_side_by_side(x, dt, A, B, cu_seqlens, seq_idx):
    """The float64 recurrence, in place: all sequences at once on a GPU, and one at a time in a CPU's cache."""
    (H, P), (G, N) = x.shape[2:], B.shape[2:]
    finals = x.new_empty(len(cu_seqlens) - 1, H, P, N, dtype=torch.float64)
    for group in cu_seqlens.diff().argsort(descending=True).split(len(finals) if GPU else 1):
        starts, lengths = cu_seqlens[group].long(), cu_seqlens.diff()[group].tolist()
        states = finals.new_zeros(len(group), G, H // G, P, N)
        for t in range(lengths[0]):
            tokens = starts[: sum(length > t for length in lengths)] + t
            steps, live = dt[0, tokens].double().view(-1, G, H // G, 1, 1), states[: len(tokens)]
            live *= (steps * A.double().view(G, -1, 1, 1)).exp()
            live.addcmul_(steps * x[0, tokens].view(-1, G, H // G, P, 1), B[0, tokens].double()[:, :, None, None])
        finals[group] = states.flatten(1, 2)
    return finals


def check_requests(requests, chunk_sizes):
    truth = recur_side_by_side(**requests)
    for L in chunk_sizes:
        got = serve(**requests, L=L)
        for want in (each_alone(**requests, L=L).double(), truth):
            assert torch.allclose(got.double(), want, rtol=1e-2, atol=3e-3), (L, (got - want).abs().max())
        assert_close({"finals": got}, {"finals": truth}, requests["x"].dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("G", [1, 2, 8, 64])
def test_a_serving_engine_gets_each_sequences_own_state(G, dtype):
    """A CPU has the time for 300 sequences in one of these cases."""
    count = 300 if GPU or (G, dtype) == (8, torch.bfloat16) else 10
    check_requests(draw_requests(count, 64, G, dtype), (64, 128))


@pytest.mark.skipif(GPU, reason="the test above runs the kernels")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_small_serving_engine_in_the_interpreter(triton_kernels, dtype):
    check_requests(draw_requests(4, 2, 1, dtype), (64, 128))


@pytest.mark.parametrize(
    "lengths",
    [
        pytest.param([1, 15, 17, 65], marks=pytest.mark.kernels_ci),
        [5, 70, 130],
        [3, 0, 4],
        [0, 0, 64, 0, 64, 1, 0],  # on the chunks' own boundaries
        [130, 62, 2],
    ],
    ids=str,
)
@pytest.mark.parametrize("initial", [False, True])
def test_lengths(form, lengths, initial):
    inputs = draw_packed(torch.float32, lengths, H=2, G=1)
    inputs["initial"] = draw_scan(torch.float32, batch=1, H=2)["initial"] if initial else None
    with poisoned():
        got = serve(**inputs)
    assert_close(by_sequence(got), by_sequence(true_finals(**inputs)), torch.float32)


def by_sequence(finals):
    return {f"sequence {i}": state for i, state in enumerate(finals)}


def test_odd_sizes_and_int64_indices(form):
    inputs = draw_packed(torch.bfloat16, [9, 80, 0, 50], H=3, G=3, P=65, N=3)
    inputs |= {name: inputs[name].long().repeat_interleave(2, -1)[..., ::2] for name in ("cu_seqlens", "seq_idx")}
    assert_close({"finals": serve(**inputs, L=67)}, {"finals": true_finals(**inputs)}, torch.bfloat16)


@pytest.mark.parametrize("count", [0, 3])
def test_no_tokens(form, count):
    inputs = draw_scan(torch.bfloat16, batch=1, S=0)
    indices = {"cu_seqlens": torch.zeros(count + 1, dtype=torch.int32), "seq_idx": torch.zeros(1, 0, dtype=torch.int32)}
    with poisoned():
        got = serve(*(inputs[name] for name in ("x", "dt", "A", "B")), *(x.to(DEVICE) for x in indices.values()))
    assert got.shape == (count, 4, 32, 32) and not got.any()


def test_each_batch_row_has_its_own_sequences(form):
    inputs = draw_scan(torch.float32, batch=3, S=40, H=2, G=1)
    seq_idx = torch.tensor([[0] * 40, [1] * 20 + [2] * 20, [3] * 30 + [-1] * 10], dtype=torch.int32, device=DEVICE)
    x, dt, A, B, initial = (inputs[name] for name in ("x", "dt", "A", "B", "initial"))
    dA_cumsum, steps = ssd._chunk_cumsum_fwd(dt, A, 16)
    states = ssd._chunk_state_fwd(B, x, steps, dA_cumsum, seq_idx)
    _, got = ssd._state_passing_fwd(states.flatten(3), dA_cumsum[..., -1], initial.flatten(2), seq_idx, 16)
    whole = true_finals(x[:1], dt[:1], A, B[:1], **packing([40]), initial=initial[:1])[0]
    second_half = true_finals(x[1:2], dt[1:2], A, B[1:2], **packing([20, 20]))[1]
    want = torch.stack((whole, second_half, torch.zeros_like(whole))).flatten(2)
    assert_close(by_sequence(got), by_sequence(want), torch.float32)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["x", "B", "dt"])
def test_a_nan_stays_in_its_sequence(form, name, value):
    inputs = draw_packed(torch.bfloat16, [5, 70, 10, 60], H=2, G=1)
    want = serve(**inputs)
    inputs[name][:, 5:75] = value
    got = serve(**inputs)
    assert not got[1].isfinite().any()
    if name == "dt":  # the running sums of later tokens start from another value, and round otherwise
        assert_close({"others": got[[0, 2, 3]]}, {"others": true_finals(**inputs)[[0, 2, 3]]}, torch.bfloat16)
    else:
        assert_same_bits({"others": got[[0, 2, 3]]}, {"others": want[[0, 2, 3]]})


BAD_OFFSETS = [[0, 20, 10, 70], [0, 20, 30, 2**31 - 1], [0, 20, -(2**31), 70], [0, 20, 30, 71]]


@pytest.mark.parametrize("offsets", BAD_OFFSETS, ids=str)
def test_the_kernel_stays_in_bounds_whatever_the_offsets(triton_kernels, offsets):
    inputs = draw_packed(torch.bfloat16, [20, 10, 40], H=2, G=1)
    want = serve(**inputs)
    for name in ("x", "B"):  # a read past either end would bring a NaN back
        inputs[name] = F.pad(inputs[name], (0, 0, 0, 0, 64, 64), value=math.nan)[:, 64:-64]
    B, x = inputs["B"], inputs["x"]
    dA_cumsum, dt = ssd._chunk_cumsum_fwd(inputs["dt"], inputs["A"], 64)
    entering, got = torch.zeros(2, *want.shape[1:], device=DEVICE), torch.empty_like(want)
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=DEVICE)
    tokens = mamba3.ops.stages.args.Tokens(B[0], x[0], dt[0], dA_cumsum[0])
    mamba3.ops.stages.kernels.chunk_state_varlen(tokens, cu_seqlens, entering, got)
    assert got.isfinite().all() and torch.equal(got[0], want[0])


@pytest.mark.parametrize("offsets", [*BAD_OFFSETS, [1, 20, 30, 70]], ids=str)
def test_bad_offsets_raise_on_the_cpu(offsets):
    inputs = {name: x.cpu() for name, x in draw_packed(torch.float32, [20, 10, 40]).items()}
    with pytest.raises(ValueError, match="cu_seqlens must"):
        serve(**inputs | {"cu_seqlens": torch.tensor(offsets)})


@needs_gpu
def test_over_65535_pairs_of_a_sequence_and_a_head():
    inputs = draw_packed(torch.bfloat16, [1, 2] * 1025, H=32, P=16, N=16)
    assert_close({"finals": serve(**inputs)}, {"finals": recur_side_by_side(**inputs)}, torch.bfloat16)
