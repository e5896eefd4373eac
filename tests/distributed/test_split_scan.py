"""The split scan and layer in real gloo processes, against one process in float64.

On a GPU the ranks share the card. Without one, "cuda" is the kernels on the emulator.
"""

from dataclasses import replace
from functools import partial
from itertools import accumulate
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from harness import (
    DEVICE,
    GPU,
    STATEFUL,
    Case,
    assert_close,
    assert_same_bits,
    draw,
    evaluate,
    keywords,
    mamba3,
    offsets,
    outputs,
    token_axis,
    tokens,
    truth,
)
from lm_ranks import kernels_if

CASE = replace(STATEFUL, H=2, P=32, N=32, Na=7, decay=0.05)
STATELESS = replace(CASE, initial=False, final=False)
SPLITS = [
    (CASE, (30, 21)),
    (replace(STATELESS, R=1, rotary="interleaved", mimo=False, G=2), (70, 1)),
    (replace(CASE, norm=True, P=80, N=96, Na=40), (17, 40)),
    (replace(CASE, lengths=(5, 0, 40, 6)), (20, 31)),
    (replace(CASE, lengths=(20, 0, 31)), (20, 31)),
    (replace(STATELESS, lengths=(5, 40, 6), norm=True), (20, 31)),
    (CASE, (0, 9)),
    (CASE, (9, 1, 17, 20)),
    (replace(CASE, rotary="interleaved", R=3), (9, 0, 17, 0)),
    (replace(STATELESS, R=2), (0, 5, 1, 20)),
    (replace(CASE, lengths=(0, 3, 30, 1, 13, 0)), (9, 8, 17, 13)),
    (replace(CASE, lengths=(9, 24, 14), initial=False), (9, 0, 17, 21)),
    (replace(CASE, lengths=(2, 44, 1), final=False), (9, 8, 17, 13)),
    (replace(STATELESS, lengths=(2, 10, 5, 30)), (9, 8, 17, 13)),
]


def own_span(lengths):
    stop = list(accumulate(lengths))[dist.get_rank()]
    return slice(stop - lengths[dist.get_rank()], stop)


def piece_of(problem, lengths):
    """The returned state's gradient comes from rank 0 alone."""
    share = 1.0 * (dist.get_rank() == 0)
    cotangents = {name: share * x if name != "y" else x for name, x in problem.cotangents.items()}
    return replace(
        problem, inputs=tokens(problem.inputs, own_span(lengths)), cotangents=tokens(cotangents, own_span(lengths))
    )


def assembled(results, lengths):
    """The whole sequence's results, from every rank's."""
    everyone = [None] * len(lengths)
    dist.all_gather_object(everyone, {name: x.cpu() for name, x in results.items()})
    whole = {}
    for name in results:
        parts = [own[name].to(DEVICE) for own in everyone]
        if token_axis(name) is not None:
            whole[name] = torch.cat(parts, dim=token_axis(name))
        elif name.startswith("grad."):
            whole[name] = sum(x.double() for x in parts)
        else:
            assert all(torch.equal(x, parts[0]) for x in parts), name
            whole[name] = parts[0]
    return whole


def match_one_process(case, lengths, backend, dtype):
    problem = draw(replace(case, S=sum(lengths)), dtype)
    with kernels_if(backend):
        got = evaluate(partial(mamba3.distributed.forward, backend=backend), piece_of(problem, lengths))
    assert_close(assembled(got, lengths), truth(problem), dtype)


@pytest.mark.parametrize("case, lengths", SPLITS, ids=str)
def test_float64(case, lengths, ranks):
    ranks(len(lengths)).run(match_one_process, case, lengths, "portable", torch.float64)


def with_a_padded_tail(case, packed, lengths, backend, dtype):
    tail = torch.arange(sum(packed), sum(lengths), device=DEVICE)
    problem = draw(replace(case, lengths=(*packed[:-1], packed[-1] + len(tail))), dtype)
    problem = problem.map(lambda name, x: x.index_fill(axis, tail, torch.nan) if (axis := token_axis(name)) else x)
    problem = problem.with_options(cu_seqlens=offsets(packed))
    with kernels_if(backend):
        got = evaluate(partial(mamba3.distributed.forward, backend=backend), piece_of(problem, lengths))
    got = assembled(got, lengths)
    assert not any(x.any() for name, x in tokens(got, slice(sum(packed), None)).items() if token_axis(name))
    assert_close(got, truth(problem), dtype)


@pytest.mark.parametrize("case", [CASE, STATELESS], ids=["stateful", "stateless"])
@pytest.mark.parametrize("packed", [(3, 5, 0), (2, 4), (1, 3), (0,)], ids=str)
def test_a_padded_tail(case, packed, backend, ranks):
    ranks(2).run(with_a_padded_tail, case, packed, (6, 6), backend, torch.bfloat16)


@pytest.mark.parametrize("case, lengths", [SPLITS[0], SPLITS[10]], ids=str)
def test_float32(case, lengths, ranks):
    ranks(len(lengths)).run(match_one_process, case, lengths, "portable", torch.float32)


LONG = 2000 if GPU else 200


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    "case, lengths",
    [
        *SPLITS,
        (replace(CASE, B=1, N=128, Na=32, P=64), (LONG + 3, LONG)),
        (replace(STATELESS, lengths=(LONG // 2, 7, 2 * LONG, LONG // 2 - 7)), (LONG, 50, LONG - 50, LONG)),
    ],
    ids=str,
)
def test_the_kernels(case, lengths, backend, ranks):
    ranks(len(lengths)).run(match_one_process, replace(case, H=8 if GPU else 2), lengths, backend, torch.bfloat16)


def keep_nan_in_its_sequence():
    lengths, problem = (9, 8, 17, 13), draw(replace(CASE, lengths=(3, 12, 25, 7)), torch.float32)
    want = assembled(outputs(mamba3.distributed.forward, piece_of(problem, lengths)), lengths)
    problem.inputs["v"][0, 4] = problem.inputs["adt"][0, :, 12] = torch.nan
    got = outputs(mamba3.distributed.forward, piece_of(problem, lengths))
    span = own_span(lengths)
    spoilt = torch.arange(47)[span].lt(15) & torch.arange(47)[span].ge(3)
    assert torch.equal(got["y"][:, ~spoilt], want["y"][:, span][:, ~spoilt])
    assert got["state.ssm"][1].isnan().all() and torch.equal(got["state.ssm"][2:], want["state.ssm"][2:])


def test_nan_stays_in_its_sequence(ranks):
    ranks(4).run(keep_nan_in_its_sequence)


def exchange_summaries_only():
    """The bytes that a rank sends do not grow with its tokens, and its summary goes before its own scan."""
    sent, scan = [], mamba3.ops.scan.operators.run_checked

    def count(S):
        sent.clear()
        gather = dist.all_gather
        with (
            mock.patch.object(dist, "all_gather", lambda out, x, group: sent.append(x.nbytes) or gather(out, x, group)),
            mock.patch.object(mamba3.ops.scan.operators, "run_checked", lambda *a: sent.append("scan") or scan(*a)),
        ):
            evaluate(mamba3.distributed.forward, draw(replace(STATELESS, B=1, S=S), torch.float32))
        return list(sent)

    H, P, N, R, Na = 2, 32, 32, 4, 7
    assert count(5) == count(90) == [1024, 4 * H * (Na + P * N + R * N + P + 2), "scan", 4 * H * (P * N + Na)]


def test_only_summaries_travel(ranks):
    ranks(2).run(exchange_summaries_only)


def repeat_under_checkpointing():
    problem = piece_of(draw(replace(STATELESS, S=30), torch.float32), (30, 0))
    want = evaluate(mamba3.distributed.forward, problem)
    got = evaluate(partial(checkpoint, mamba3.distributed.forward, use_reentrant=False), problem)
    assert_same_bits(got, want)
    with torch.inference_mode():
        assert_same_bits(want, outputs(mamba3.distributed.forward, problem))


def test_checkpointing_with_an_empty_piece(ranks):
    ranks(2).run(repeat_under_checkpointing)


def refuse_on_every_rank():
    rank, given = dist.get_rank(), keywords(draw(Case(B=1, S=6), torch.float32))
    wider = keywords(draw(Case(B=1, S=6, P=32), torch.float32))
    for second, error, message in [
        (wider, ValueError, "disagree about P: rank 0 has 64, and rank 1 has 32"),
        (given | {"v": given["v"].double()}, ValueError, "disagree about v's dtype"),
        (given | {"norm_eps": 1.0}, ValueError, "disagree about norm_eps"),
        (given | {"return_state": True}, ValueError, "disagree about return_state"),
        (given | {"q": given["q"].clone().requires_grad_()}, ValueError, "disagree about whether gradients"),
        (given | {"cu_seqlens": offsets((12,))}, ValueError, "disagree about cu_seqlens"),
        (given | {"dt": None}, TypeError if rank else ValueError, "dt must be a tensor"),
    ]:
        with pytest.raises(error, match=message):
            mamba3.distributed.forward(**second if rank else given)
    with pytest.raises(TypeError, match="group must be a process group"):
        mamba3.distributed.forward(**given, group="cp")
    assert mamba3.distributed.forward(**given).isfinite().all()  # the group still works


def test_ranks_that_disagree_get_an_error(ranks):
    ranks(2).run(refuse_on_every_rank)


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        mamba3.distributed.forward(**keywords(draw(Case(S=2), torch.float32)))


def split_the_layer(boundaries):
    """Two sequences of pieces side by side, on the second dimension of a 2 × 2 mesh."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
    torch.manual_seed(mesh["dp"].get_local_rank())
    layer = mamba3.Mamba3(32, d_state=16, headdim=16, is_mimo=True, is_outproj_norm=True).to(DEVICE)
    u, dy = torch.randn(2, 1 if boundaries == "cu_seqlens" else 3, 20, 32).to(DEVICE)
    span = slice(7, 20) if mesh["cp"].get_local_rank() else slice(0, 7)
    seq_idx = torch.tensor([[0] * 20, [0] * 7 + [1] * 13, [5] * 3 + [0] * 9 + [5] * 8], device=DEVICE)
    whole = {"seq_idx": {"seq_idx": seq_idx}, "cu_seqlens": {"cu_seqlens": offsets((3, 9, 8))}}.get(boundaries, {})
    own = {"seq_idx": seq_idx[:, span]} if boundaries == "seq_idx" else whole

    def results(y, dy):
        grads = torch.autograd.grad(y, [u, *layer.parameters()], dy)
        return {f"grad.{i}": grad for i, grad in enumerate(grads)}

    y = layer(u.requires_grad_(), **whole)
    part = layer(u[:, span], **own, group=mesh["cp"])
    got = results(part, dy[:, span])
    for grad in got.values():
        dist.all_reduce(grad, group=mesh["cp"].get_group())
    assert_close(got | {"y": part}, results(y, dy) | {"y": y[:, span]}, torch.float32)
    with pytest.raises(ValueError, match="d_model = 32"):
        layer(u[..., mesh["cp"].get_local_rank() :], group=mesh["cp"])
    other = mamba3.Mamba3(32, d_state=16, headdim=16, ngroups=1 + mesh["cp"].get_local_rank()).to(DEVICE)
    with pytest.raises(ValueError, match="disagree about num_bc_heads"):
        other(u, group=mesh["cp"])
    with pytest.raises(ValueError, match="one dimension of a mesh"):
        layer(u, group=mesh)


@pytest.mark.parametrize("boundaries", ["none", "seq_idx", "cu_seqlens"])
def test_the_layer_on_a_mesh(boundaries, ranks):
    ranks(4).run(split_the_layer, boundaries)


def split_with_a_hooked_norm(backend):
    """The scan then returns each rank's output. The last tokens are padding."""
    torch.manual_seed(0)
    options = {"d_state": 16, "headdim": 16, "is_mimo": True, "is_outproj_norm": True, "backend": backend}
    layer = mamba3.Mamba3(32, **options, dtype=torch.bfloat16).to(DEVICE)
    layer.norm.register_forward_hook(lambda module, inputs, output: 2 * output)
    u, dy = torch.randn(2, 1, 40, 32).to(DEVICE, torch.bfloat16)
    span, cu_seqlens = slice(17, 40) if dist.get_rank() else slice(0, 17), offsets((3, 30))
    with kernels_if(backend):
        y = layer(u.requires_grad_(), cu_seqlens=cu_seqlens)
        part = layer(u[:, span], cu_seqlens=cu_seqlens, group=dist.group.WORLD)
        (got,), (want,) = torch.autograd.grad(part, u, dy[:, span]), torch.autograd.grad(y, u, dy)
    assert_close({"y": part, "grad.u": got[:, span]}, {"y": y[:, span], "grad.u": want[:, span]}, torch.bfloat16)


def test_the_layer_with_a_hooked_norm(backend, ranks):
    ranks(2).run(split_with_a_hooked_norm, backend)
