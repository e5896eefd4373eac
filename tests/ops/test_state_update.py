"""`selective_state_update` on both backends. Without a GPU, "cuda" is the kernel on the emulator."""

from functools import partial

import pytest
import torch
from torch.nn.functional import silu, softplus

from harness import DEVICE, GPU, assert_close, assert_same_bits, needs_gpu
from mamba2_problems import Case, draw, ssd, truth

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture
def update(backend):
    return partial(ssd.selective_state_update, backend=backend)


def token(batch=3, H=4, G=2, P=20, N=16, dtype=torch.float32, tied=False, slots=None):
    """With `tied`, dt, A, D and dt_bias are stride-0 views of one number a head, as transformers passes them."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, own=None):
        drawn = shape[:own] + (1,) * (len(shape) - own) if tied and own else shape
        return torch.randn(drawn, generator=generator).to(DEVICE, dtype).expand(shape)

    given = {"state": normal(slots or batch, H, P, N).clone(), "x": normal(batch, H, P), "z": normal(batch, H, P)}
    given |= {"dt": normal(batch, H, P, own=2), "D": normal(H, P, own=1), "dt_bias": normal(H, P, own=1)}
    A = -torch.rand((H, 1, 1) if tied else (H, P, N), generator=generator).to(DEVICE)
    return given | {"A": A.expand(H, P, N), "B": normal(batch, G, N), "C": normal(batch, G, N), "dt_softplus": True}


def exact(state, x, dt, A, B, C, D=None, z=None, dt_bias=None, dt_softplus=False):
    state, x, dt = state.double(), x.double(), dt.double() + (0 if dt_bias is None else dt_bias)
    dt = (softplus(dt) if dt_softplus else dt)[..., None]
    B, C = (keys.repeat_interleave(x.shape[1] // keys.shape[1], dim=1)[:, :, None] for keys in (B, C))
    state = torch.exp(dt * A) * state + dt * x[..., None] * B
    y = (state * C).sum(-1) + (0 if D is None else D * x)
    return {"y": y if z is None else y * silu(z.double()), "state": state}


def results(update, given, **options):
    state = given["state"].clone()
    return {"y": update(**given | {"state": state}, **options), "state": state}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tied", [False, True], ids=["free", "tied"])
@pytest.mark.parametrize("P, N", [(64, 128), (7, 4), (600, 16), (80, 48), (70, 260)])
def test_matches_the_recurrence(P, N, tied, dtype, update):
    given = token(batch=2, H=2, P=P, N=N, dtype=dtype, tied=tied)
    got = results(update, given)
    assert got["y"].dtype == got["state"].dtype == dtype
    assert_close(got, exact(**given), dtype)


def test_without_the_optional_arguments_and_the_axis_of_heads(update):
    given = token(H=1, G=1)
    given = {name: given[name] for name in ("state", "x", "dt", "A", "B", "C")}
    got = results(update, {name: x.squeeze(0 if name == "A" else 1) for name, x in given.items()})
    assert_close(got, {name: x.squeeze(1) for name, x in exact(**given).items()}, torch.float32)


def test_continues_a_prefill(update):
    problem = draw(Case(S=40, G=2, gate=True, states=True), torch.bfloat16)
    given, per_token = problem.inputs, ("x", "dt", "B", "C", "z")
    head = given | {name: given[name][:, :36] for name in per_token}
    y, state = ssd.mamba_chunk_scan_combined(**head, **problem.options, **update.keywords)
    A, D, dt_bias = (
        given["A"][:, None, None].expand(state.shape[1:]),
        *(given[n][:, None].expand(4, 32) for n in ("D", "dt_bias")),
    )
    for t in range(36, 40):
        x, dt, B, C, z = (given[name][:, t] for name in per_token)
        y = torch.cat((y, update(state, x, dt[..., None].expand_as(x), A, B, C, D, z, dt_bias, True)[:, None]), dim=1)
    assert_close({"y": y, "final": state}, truth(problem, gradients=False), torch.bfloat16)


@pytest.mark.parametrize("indices", [(4, 0, 2), (-1, 3, -7), (-1, -1, -1)], ids=str)
def test_slots_and_padding(indices, update):
    given, indices = token(slots=5), torch.tensor(indices, dtype=torch.int32, device=DEVICE)
    live = indices >= 0
    given["x"] = given["x"].masked_fill(~live[:, None, None], torch.nan)
    alone = results(update, given | {"state": given["state"][indices.clamp(min=0)]})
    state = given["state"].index_copy(0, indices[live].long(), alone["state"][live])
    want = {"y": torch.where(live[:, None, None], alone["y"], 0), "state": state}
    assert_same_bits(results(update, given, state_batch_indices=indices), want)


def test_a_sequence_alone_has_the_same_bits(update):
    given = token(batch=5, H=3, G=1, P=7, N=20)
    last = given | {name: given[name][-1:] for name in ("state", "x", "dt", "B", "C", "z")}
    assert_same_bits(results(update, last), {name: x[-1:] for name, x in results(update, given).items()})


@pytest.mark.slow
def test_compiles_with_its_update(update, fresh_compiler):
    given, indices = token(slots=5, tied=True), torch.tensor([2, -1, 0], device=DEVICE)
    compiled = partial(
        torch.compile(ssd.selective_state_update, fullgraph=True, backend="inductor" if GPU else "aot_eager"),
        **update.keywords,
    )
    got, want = (results(f, given, state_batch_indices=indices) for f in (compiled, update))
    assert_same_bits(got, want)


@needs_gpu
def test_replays_in_a_graph_with_other_slots(update):
    given, indices = token(slots=5), torch.tensor([-1, 5, 2**40], device=DEVICE)
    assert not update(**given, state_batch_indices=indices).any()  # a slot past the pool is padding
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = update(**given, state_batch_indices=indices)
    indices.copy_(torch.tensor([4, -1, 1]))
    want = results(update, given, state_batch_indices=indices)
    graph.replay()
    assert_same_bits({"y": y, "state": given["state"]}, want)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_refusals_give_their_reason(update):
    with pytest.raises(RuntimeError, match="multiple of 4"):
        update(**token(N=6))
    given = token(P=16)
    with pytest.raises(RuntimeError, match="rows to be contiguous"):
        update(**given | {"state": given["state"].mT})


@pytest.mark.parametrize(
    "change, error, message",
    [
        (lambda a: {"dt": a["dt"][..., 0]}, ValueError, r"dt must have shape \(batch, H, P\)"),
        (lambda a: {"A": a["A"][:, 0, 0]}, ValueError, r"A must have shape \(H, P, N\)"),
        (lambda a: {"C": a["C"].int()}, TypeError, "C must be bfloat16"),
        (lambda a: {"state": a["state"][:2]}, ValueError, "state must have shape"),
        (lambda a: {"state": None}, TypeError, "state must be a tensor"),
        (lambda a: {"state": a["state"][:1].expand(3, -1, -1, -1)}, ValueError, "must not be expanded"),
        (lambda a: {"state_batch_indices": a["x"][:, 0, 0]}, TypeError, "state_batch_indices must be int32 or int64"),
        (lambda a: {"state_batch_indices": a["x"][:2, 0, 0].int()}, ValueError, "state_batch_indices must have shape"),
    ],
)
def test_bad_input_changes_nothing(change, error, message):
    given = token()
    with pytest.raises(error, match=message):
        ssd.selective_state_update(**given | change(given))
    assert torch.equal(given["state"], token()["state"])


@pytest.mark.parametrize("indices, message", [((0, 1, 3), "below the pool's 3 slots"), ((1, 0, 1), "at most once")])
def test_bad_slots_on_the_cpu(indices, message):
    given = {name: x.cpu() if isinstance(x, torch.Tensor) else x for name, x in token().items()}
    with pytest.raises(ValueError, match=f"state_batch_indices must .*{message}"):
        ssd.selective_state_update(**given, state_batch_indices=torch.tensor(indices))
