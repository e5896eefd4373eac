"""Whatever stops one rank before a collective raises on all of them, and leaves the group in step."""

import re
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.device_mesh import DeviceMesh

from harness import DEVICE, Case, draw, keywords, mamba3, needs_gpu
from lm_ranks import cpu_model, on_cpu, shard
from models import LAYER
from recording import replayed

det = mamba3.det


@contextmanager
def all_raise(message, errors=ValueError):
    """A rank that went on alone would pair its next collective with the wrong one."""
    with pytest.raises(errors, match=message):
        yield
    total = torch.ones(())
    dist.all_reduce(total)
    assert total == dist.get_world_size()


def out_of_memory(*_):
    raise torch.OutOfMemoryError("no room " + "\N{ROCKET}" * 400)


# What is done to one rank's layer, and the message on every rank.
SPOILT = {
    "bfloat16": (lambda layer: layer.bfloat16(), "dtype|the parameters"),
    "in_proj": (lambda layer: layer.in_proj.double(), "dtype|the parameters"),
    "out_proj": (lambda layer: layer.out_proj.double(), "disagree about the parameters: .* 1 in float64 on cpu"),
    "device": (lambda layer: layer.out_proj.to("meta"), "disagree about the parameters: .* on meta"),
    "shape": (lambda layer: setattr(layer, "out_proj", nn.Linear(5, 32, False)), "disagree about the parameters"),
    "backend": (lambda layer: setattr(layer, "backend", "cuda"), "backend='cuda' cannot serve.*CUDA kernels"),
    "no backend": (lambda layer: setattr(layer, "backend", "triton"), "backend must be 'auto'"),
    "chunk_size": (lambda layer: setattr(layer, "chunk_size", 0), "chunk_size must be positive"),
    "A_floor": (lambda layer: setattr(layer, "A_floor", 0.5), "disagree about (A_floor|the layers' settings)"),
}


def _spoilt(whole, name):
    spoil, message = SPOILT[name]
    model = cpu_model()
    layer = model.backbone.layers[1].mixer
    if dist.get_rank():
        spoil(layer)
    with all_raise(message, (ValueError, RuntimeError)):
        if whole == "model":
            model(on_cpu(1, 4), group=dist.group.WORLD)
        else:
            layer(torch.randn(1, 4, 32), group=dist.group.WORLD)


@pytest.mark.parametrize("name", SPOILT)
@pytest.mark.parametrize("whole", ["layer", "model"])
def test_one_ranks_layer_differs(ranks, whole, name):
    ranks(2).run(_spoilt, whole, name)


def _refused_beside_an_empty_piece(whole):
    model, S = cpu_model(), 4 * dist.get_rank()
    layer = model.backbone.layers[1].mixer
    layer.backend = "cuda"
    module, x = (layer, torch.randn(1, S, 32)) if whole == "layer" else (model, on_cpu(1, S))
    with all_raise("backend='cuda' cannot serve"):
        (shard(module) if whole == "sharded" else module)(x, group=dist.group.WORLD)


@pytest.mark.parametrize("whole", ["layer", "model", "sharded"])
def test_a_rank_without_tokens_refuses_what_the_others_do(ranks, whole):
    ranks(2).run(_refused_beside_an_empty_piece, whole)


def _failing_projection():
    layer = mamba3.Mamba3(32, **LAYER)
    if dist.get_rank():
        layer.in_proj.register_forward_hook(out_of_memory)
    there = (torch.OutOfMemoryError, "^no room")
    error, message = (
        there if dist.get_rank() else (RuntimeError, "rank 1 of the group failed with OutOfMemoryError: no")
    )
    with all_raise(message, error):
        layer(torch.randn(1, 4, 32), group=dist.group.WORLD)


def _autocast():
    with all_raise("disagree about the projection's dtype"), torch.autocast("cpu", enabled=dist.get_rank() == 1):
        mamba3.Mamba3(32, **LAYER)(torch.randn(1, 4, 32), group=dist.group.WORLD)


def _tangent():
    given = scan_inputs(DEVICE)
    with forward_ad.dual_level(), all_raise("no forward-mode derivative", RuntimeError):
        if dist.get_rank():
            given["v"] = forward_ad.make_dual(given["v"].clone(), given["v"].clone())
        mamba3.distributed.forward(**given | {"return_state": True})


def _long_message():
    with all_raise("rotary must be"):
        mamba3.distributed.forward(
            **scan_inputs(DEVICE) | {"rotary": "\N{ROCKET}" * 400 if dist.get_rank() else "half"}
        )


def _checkpointing_keyword():
    model = cpu_model()
    model.gradient_checkpointing_enable({"determinism_check": "all"} if dist.get_rank() else None)
    with all_raise("disagree about gradient checkpointing"):
        model(on_cpu(1, 4), group=dist.group.WORLD)


def _no_sequence():
    with all_raise("cu_seqlens must"):
        cpu_model()(on_cpu(1, 4 * dist.get_rank()), cu_seqlens=torch.tensor([0]), group=dist.group.WORLD)


def _bad_ids():
    model, good = cpu_model().to(DEVICE), on_cpu(1, 4).to(DEVICE)
    bad = good + 100 * dist.get_rank()
    for input_ids, labels, message in ((bad, good, "input_ids must be"), (good, bad, "labels must be")):
        with all_raise(message):
            model(input_ids, labels, group=dist.group.WORLD)
    with all_raise("neither attention_mask nor inputs_embeds"):
        model(good, attention_mask=good if dist.get_rank() else None, group=dist.group.WORLD)


@pytest.mark.parametrize(
    "case", [_failing_projection, _autocast, _tangent, _long_message, _checkpointing_keyword, _no_sequence, _bad_ids]
)
def test_one_ranks_call_fails(ranks, case):
    ranks(2).run(case)


def scan_inputs(device):
    given = keywords(draw(Case(B=1, S=6), torch.float32))
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in given.items()}


def state(*shape, device="cpu"):
    bins = torch.ones(*shape, 3, dtype=torch.int64, device=device)
    return bins, torch.full(shape, 280, dtype=torch.int32, device=device)


CALLS = {
    "scan": lambda device, group: mamba3.distributed.forward(**scan_inputs(device), group=group),
    "layer": lambda device, group: mamba3.Mamba3(32, **LAYER).to(device)(torch.ones(1, 4, 32).to(device), group=group),
    "model": lambda device, group: cpu_model().to(device)(on_cpu(1, 4).to(device), group=group),
    "det": lambda device, group: det.det_all_reduce(state(2, 3, device=device), group),
}


@contextmanager
def as_if_only_nccl():
    """The group's gather takes only what was moved to "cuda". Such a tensor in fact stays on the CPU."""
    moved, to, gather = set(), torch.Tensor.to, dist.all_gather

    def move(x, *args, **kwargs):
        if args and args[0] == torch.device("cuda"):
            return moved.add(x.data_ptr()) or x
        return to(x, *args, **kwargs)

    def all_gather(everyone, x, group):
        if x.data_ptr() not in moved:
            raise RuntimeError("No backend type associated with device type cpu")
        gather(everyone, x, group)

    with (
        mock.patch.object(torch.Tensor, "to", move),
        mock.patch.multiple(dist, all_gather=all_gather, get_backend_config=lambda group: "cuda:nccl"),
    ):
        yield


NO_BACKEND = "the tensors are on cpu, for which the group has no backend"


def _mocked_group(call):
    with all_raise(NO_BACKEND), as_if_only_nccl() if dist.get_rank() else nullcontext():
        CALLS[call]("cpu", dist.group.WORLD)


@pytest.mark.parametrize("call", CALLS)
def test_cpu_tensors_for_a_group_that_seems_to_have_only_nccl(ranks, call):
    ranks(2).run(_mocked_group, call)


def _one_rank_on_the_cpu(call):
    device, group = "cpu" if dist.get_rank() else "cuda", dist.new_group(backend="cuda:gloo")
    with all_raise(NO_BACKEND):
        CALLS[call](device, group)
    with all_raise("disagree about the kind of device: rank 0 has cuda, and rank 1 has cpu"):
        CALLS[call](device, dist.group.WORLD)
    CALLS[call]("cuda", group)


@needs_gpu
@pytest.mark.parametrize("call", CALLS)
def test_one_rank_on_the_cpu_and_one_on_the_gpu(ranks, call):
    ranks(2).run(_one_rank_on_the_cpu, call)


@pytest.fixture
def nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@needs_gpu
def test_cpu_tensors_for_nccl(nccl):
    for call in CALLS.values():
        with pytest.raises(ValueError, match=NO_BACKEND):
            call("cpu", nccl)
        call("cuda", nccl)


@needs_gpu
def test_a_cuda_graph_holds_det_all_reduce(nccl):
    bins, tags = state(2, 3, device="cuda")
    replay = replayed(lambda: det.det_all_reduce((bins, tags)))
    bins += 4
    assert torch.equal(replay()[0], bins)


def _outside_the_group(call):
    for group in (dist.new_group([0]), DeviceMesh("cpu", [0])):
        with all_raise("rank 1 is not one of them") if dist.get_rank() else nullcontext():
            CALLS[call]("cpu", group)
        if not dist.get_rank():
            dist.all_reduce(torch.ones(()))


@pytest.mark.parametrize("call", CALLS)
def test_a_rank_outside_the_group(ranks, call):
    ranks(2).run(_outside_the_group, call)


def _states_differ(shape, compiled):
    reduce = torch.compile(det.det_all_reduce, backend="aot_eager", fullgraph=True) if compiled else det.det_all_reduce
    assert torch.equal(reduce(state(2, 3))[0], 2 * state(2, 3)[0])
    with all_raise(re.escape(f"disagree about the state's shape: rank 0 has (2, 3), and rank 1 has {shape}")):
        reduce(state(*shape if dist.get_rank() else (2, 3)))


@pytest.mark.parametrize(
    ("shape", "compiled"), [((3, 2), False), ((2, 4), False), ((), False), ((3, 2), True)], ids=str
)
def test_det_all_reduce_of_different_shapes(ranks, shape, compiled):
    ranks(2).run(_states_differ, shape, compiled)


def _bad_state():
    bins, tags = state(2, 3)
    for bad, message in (((bins, tags.long()), "tags of state must be"), (None, "state must be a pair")):
        with all_raise(message, TypeError if dist.get_rank() else ValueError):
            det.det_all_reduce(bad if dist.get_rank() else (bins, tags))


def test_det_all_reduce_of_one_bad_state(ranks):
    ranks(2).run(_bad_state)
