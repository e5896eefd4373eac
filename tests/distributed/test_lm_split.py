"""The language model on a sequence that is split across ranks, against one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel

from harness import BFLOAT16, FLOAT32, offsets
from lm_ranks import assert_matches, averaged, cpu_model, mesh, on_cpu, results, shard
from models import Attention, ids, small

# Each rank's length, and the packed sequences' lengths.
LAYOUTS = [
    ((9, 14), None),
    ((0, 7), None),
    ((6, 9), (6, 0, 4, 5)),  # a boundary on the edge
    ((5, 0, 1, 8), None),
    ((4, 0, 9, 0), (3, 2, 8)),  # boundaries on either side of an edge, across an empty piece
    ((3, 3, 1, 4), (1, 6, 4)),
]


def piece(x, lengths, rank=None):
    return x.split(lengths, dim=1)[dist.get_rank() if rank is None else rank]


def mean_over_ranks(got):
    return {name: averaged(x.float()) if name.startswith("grad.") else x for name, x in got.items()}


def _compare(lengths, packed, target=FLOAT32, reentrant=None):
    model, input_ids = small(target), ids(1 if packed else 3, sum(lengths))
    labels, cu_seqlens = ids(*input_ids.shape, seed=1), packed and offsets(packed)
    labels[0, 2] = labels[1:2, lengths[0]] = -100
    single = model(input_ids, labels, cu_seqlens)
    want = {"y": piece(single.logits, lengths)} | results(model, single.loss)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    output = model(piece(input_ids, lengths), piece(labels, lengths), cu_seqlens, group=dist.group.WORLD)
    assert_matches({"y": output.logits} | mean_over_ranks(results(model, output.loss)), want, target.dtype)


@pytest.mark.parametrize(("lengths", "packed"), LAYOUTS, ids=str)
def test_the_logits_the_loss_and_every_gradient_match(ranks, lengths, packed):
    ranks(len(lengths)).run(_compare, lengths, packed)


@pytest.mark.parametrize(
    ("lengths", "packed"), [((6, 6), (3, 5, 0)), ((6, 6), (2, 4)), ((4, 0, 3, 5), (3,)), ((3, 3), (0,))], ids=str
)
def test_a_padded_tail(ranks, lengths, packed):
    ranks(len(lengths)).run(_compare, lengths, packed)


def _in_bfloat16(lengths, packed):
    _compare(lengths, packed, BFLOAT16)


@pytest.mark.parametrize("packed", [None, (30, 90, 40)], ids=str)
def test_in_bfloat16(ranks, packed):
    ranks(2).run(_in_bfloat16, (70, 90), packed)


def _recomputed(reentrant):
    _compare(*LAYOUTS[4], reentrant=reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_gradient_checkpointing(ranks, reentrant):
    ranks(4).run(_recomputed, reentrant)


def _last_only(lengths, packed):
    model, input_ids, cu_seqlens = small(FLOAT32), ids(1 if packed else 2, sum(lengths)), packed and offsets(packed)
    single = model(input_ids, cu_seqlens=cu_seqlens, last_only=True).logits
    want = {"y": single} | results(model, single.square().mean())
    logits = model(piece(input_ids, lengths), cu_seqlens=cu_seqlens, last_only=True, group=dist.group.WORLD).logits
    assert_matches({"y": logits} | mean_over_ranks(results(model, logits.square().mean())), want)


@pytest.mark.parametrize(("lengths", "packed"), [((7, 0), None), LAYOUTS[2]], ids=str)
def test_every_rank_gets_the_last_positions(ranks, lengths, packed):
    ranks(2).run(_last_only, lengths, packed)


def _compiled():
    model, batch = cpu_model(n_layer=1), on_cpu(2, 9)
    want, own = results(model, model(batch, batch).loss), piece(batch, (4, 5))
    loss = torch.compile(model, backend="aot_eager")(own, own, group=dist.group.WORLD).loss
    assert_matches(mean_over_ranks(results(model, loss)), want)


def test_under_torch_compile(ranks):
    ranks(2).run(_compiled)


def _no_labels():
    model = small(FLOAT32)
    for S in (0, 4):
        got = results(model, model(ids(2, S), torch.full_like(ids(2, S), -100), group=dist.group.WORLD).loss)
        assert not any(x.any() for x in got.values())


def test_the_loss_is_zero_if_no_label_counts(ranks):
    ranks(2).run(_no_labels)


def _wrapped(wrapper, shape, lengths, reentrant):
    model, single, dtype, grid = cpu_model(), cpu_model(), torch.float32, mesh(*shape)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if wrapper == "fsdp-bfloat16":
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        model, single, dtype = shard(model, mp_policy=policy), single.bfloat16(), torch.bfloat16
    elif wrapper == "ddp":  # small buckets, so that their collectives fall between those of the layers
        model = DistributedDataParallel(model, bucket_cap_mb=0.001)
    else:
        model = shard(model, mesh=grid if wrapper == "hsdp" else mesh())
    replica, rank = grid.get_coordinate()
    for seed in range(2):
        batch = on_cpu(2 * shape[0], sum(lengths), seed=seed)
        rows = batch.chunk(shape[0])[replica]
        own = piece(rows, lengths, rank)
        want = results(single, single(batch, batch).loss) | {"loss": single(rows, rows).loss}
        assert_matches(results(model, model(own, own, group=grid["cp"]).loss), want, dtype)


@pytest.mark.parametrize(
    ("wrapper", "shape", "lengths", "reentrant"),
    [
        ("ddp", (1, 2), (0, 9), None),
        ("ddp", (2, 2), (5, 8), False),
        ("fsdp", (1, 2), (9, 0), False),
        ("fsdp", (2, 2), (5, 8), None),
        ("fsdp", (2, 2), (0, 8), True),
        ("hsdp", (2, 2), (5, 8), False),
        ("fsdp-bfloat16", (2, 2), (15, 18), None),
    ],
    ids=str,
)
def test_the_average_of_ddp_or_fsdp_is_the_gradient_of_one_process(ranks, wrapper, shape, lengths, reentrant):
    ranks(shape[0] * shape[1]).run(_wrapped, wrapper, shape, lengths, reentrant)


def _hyper_connected(wrapper, lengths, reentrant):
    model, single = cpu_model(mhc_mult=3), cpu_model(mhc_mult=3)
    # While the copies are equal, the head's gradient is a difference of nearly equal numbers.
    for name, p in (*model.named_parameters(), *single.named_parameters()):
        if name.endswith(".scale"):
            nn.init.ones_(p)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model, batch = wrapper(model), on_cpu(2, sum(lengths))
    own = piece(batch, lengths)
    got = results(model, model(own, own, group=dist.group.WORLD).loss)
    assert_matches(got, results(single, single(batch, batch).loss))


@pytest.mark.parametrize(
    ("wrapper", "lengths", "reentrant"),
    [(DistributedDataParallel, (0, 9), None), (shard, (9, 0), False), (shard, (4, 5), True)],
)
def test_with_hyper_connections(ranks, wrapper, lengths, reentrant):
    ranks(2).run(_hyper_connected, wrapper, lengths, reentrant)


def _disagreements():
    model, row, frozen, recomputing = cpu_model(), on_cpu(1, 4), cpu_model(), cpu_model()
    frozen.backbone.layers[0].requires_grad_(False)
    recomputing.gradient_checkpointing_enable()
    usual = {"input_ids": row, "labels": row, "cu_seqlens": torch.tensor([0, 3, 8]), "group": dist.group.WORLD}
    rows = {"input_ids": on_cpu(2, 4), "labels": on_cpu(2, 4), "cu_seqlens": None}
    for other, changed, message in [
        (model, rows, "disagree about the batch size: rank 0 has 1, and rank 1 has 2"),
        (model, {"labels": None}, "disagree about whether labels are given"),
        (model, {"cu_seqlens": None}, "disagree about cu_seqlens"),
        (model, {"cu_seqlens": torch.tensor([0, 5, 8])}, "disagree about cu_seqlens"),
        (model, {"last_only": True}, "disagree about last_only"),
        (cpu_model(n_layer=1), {}, "disagree about the config"),
        (cpu_model(torch.bfloat16), {}, "disagree about the dtype"),
        (torch.no_grad()(model), {}, "disagree about the gradient mode"),
        (frozen, {}, "disagree about which parameters are trained"),
        (recomputing, {}, "disagree about gradient checkpointing"),
        (model, {"labels": row + 100}, "labels must be -100 or from 0 to 55"),
        (model, {"input_ids": row - 100}, "input_ids must be from 0 to 55"),
        (model, {"input_ids": row.float()}, "input_ids must be an int32 or int64 tensor"),
        (model, {"cache": model.allocate_inference_cache(2)}, "a cache cannot be used with group"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            other(**usual | changed) if dist.get_rank() else model(**usual)
    with pytest.raises(ValueError, match="cu_seqlens must run from 0 to at most S = 8"):
        model(**usual | {"cu_seqlens": torch.tensor([0, 9])})
    assert model(**usual).loss.isfinite()  # the ranks are still in step


def test_ranks_that_disagree_or_have_bad_input_all_raise(ranks):
    ranks(2).run(_disagreements)


class RunningSum(nn.Module):
    def __init__(self, d_model, **_):
        super().__init__()

    def forward(self, u, group=None):
        if group is None:
            return u.cumsum(1)
        earlier = torch.arange(len(group.lengths))[:, None, None, None]
        return u.cumsum(1) + group.add_up((earlier > group.rank) * u.sum(1, keepdim=True))[group.rank]


class Swallowing(RunningSum):
    def forward(self, u, **kwargs):
        return u.cumsum(1)


def _hybrids():
    batch, model = on_cpu(2, 9), cpu_model(mixers={1: RunningSum})
    own = piece(batch, (4, 5))
    want = results(model, model(batch, batch).loss)
    assert_matches(mean_over_ranks(results(model, model(own, own, group=dist.group.WORLD).loss)), want)
    for mixer in (Attention, Swallowing):
        with pytest.raises(TypeError, match=f"layer 1's {mixer.__name__} cannot run a split sequence"):
            cpu_model(mixers={1: mixer})(own, group=dist.group.WORLD)


def test_a_hybrid_splits_only_if_its_mixers_take_the_group(ranks):
    ranks(2).run(_hybrids)
