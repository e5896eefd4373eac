"""What the tests of the language model on several ranks share. They compare with one process, on every rank."""

import os
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from harness import GPU, assert_close, mamba3
from models import ids, small


@contextmanager
def kernels_if(backend):
    """In a rank without a GPU, "cuda" is the emulator that the test's fixture has built."""
    if GPU or backend != "cuda":
        yield
        return
    torch.ops.load_library(Path(__file__).resolve().parents[2] / "build/.objects/emulated/library.so")
    emulated = {"ops": torch.ops._mamba3_emulated, "unavailable": lambda device: None}
    with (
        mock.patch.multiple(mamba3._runtime.compiled, **emulated),
        mock.patch.dict(os.environ, EMULATED_PROCESSORS="3"),
    ):
        yield


def on_cpu(*shape, seed=0):
    """Ranks that share a GPU use gloo, which lacks FSDP's collectives for CUDA tensors."""
    return ids(*shape, seed=seed).cpu()


def cpu_model(dtype=torch.float32, **changed):
    return small(("portable", dtype), **changed).cpu()


@cache
def mesh(*shape):
    """(data,) or (data, context) ranks."""
    shape = shape or (dist.get_world_size(),)
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "cp")[: len(shape)])


def shard(model, **options):
    for module in (*model.backbone.layers, model):
        fully_shard(module, **{"mesh": mesh()} | options)
    return model


def full(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def own_rows(x):
    return x.chunk(dist.get_world_size())[dist.get_rank()]


def averaged(x):
    total = x.detach().clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


def results(model, loss):
    """The loss and each gradient, which is then cleared."""
    loss.backward()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    names = {name: name.removeprefix("module.").replace("_checkpoint_wrapped_module.", "") for name in trained}
    gradients = {f"grad.{names[name]}": full(p.grad) for name, p in trained.items()}
    model.zero_grad()
    return {"loss": loss.detach()} | gradients


def assert_matches(got, want, dtype=torch.float32):
    """In bfloat16 both sides are rounded, in different places."""
    assert got.keys() == want.keys()
    assert_close(got, want, dtype, limit=0.03 if dtype == torch.bfloat16 else None)


def assert_trains_alike(wrapped, single, dtype=torch.float32):
    """Two steps, since the wrappers arrange their collectives anew after the first."""
    for seed in range(2):
        batch = on_cpu(2 * dist.get_world_size(), 12, seed=seed)
        got = results(wrapped, wrapped(own_rows(batch), own_rows(batch)).loss)
        assert_matches(got | {"loss": averaged(got["loss"])}, results(single, single(batch, batch).loss), dtype)
