"""A file's tensors: reading them, checking them against a model, and putting them in it."""

import errno
import os
import pickle
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from ..._runtime.precision import FLOATS
from ..fsdp import HOW_TO_GATHER, is_shard
from ..wrappers import plain_name
from .formats import Files

EMBEDDING, HEAD, LAYERS = "backbone.embedding.weight", "lm_head.weight", "backbone.layers."
_LFS_POINTER = b"version https://git-lfs"
_ZIP = b"PK\x03\x04"  # torch.load tells the two formats of a pickle apart by these first bytes
# torch reports a failed mapping or allocation as a plain RuntimeError.
_NO_MEMORY = (os.strerror(errno.ENOMEM), "can't allocate memory", "not enough memory", "bad_alloc", "allocation failed")

Weights = dict[str, Tensor]


def read(files: Files) -> Weights:
    """The tensors, mapped from their files where the format allows."""
    weights: Weights = {}
    for path in files.shards or (files.weights,):
        shard = _read_file(path)
        if twice := shard.keys() & weights.keys():
            raise ValueError(f"{path} and another shard both hold {_some(twice)}")
        weights |= shard
    return weights


def _read_file(path: Path) -> Weights:
    with open(path, "rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise ValueError(f"{path} is a Git LFS pointer and not the weights; run `git lfs pull`")
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            weights = load_file(path)
        else:
            mappable = start.startswith(_ZIP) and _check_archive(path)
            weights = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except ImportError:
        raise
    except pickle.UnpicklingError as error:
        raise ValueError(f"{path} is damaged, or holds objects other than tensors, which are not loaded") from error
    except Exception as error:  # each reader has its own kinds
        if isinstance(error, (MemoryError, torch.OutOfMemoryError)) or any(text in str(error) for text in _NO_MEMORY):
            raise
        raise ValueError(f"{path} is truncated or damaged: {error or type(error).__name__}") from error

    if not isinstance(weights, Mapping):
        raise ValueError(f"{path} must hold a dictionary of tensors, got {type(weights).__name__}")
    for name, x in weights.items():
        if not (isinstance(name, str) and isinstance(x, Tensor)):
            raise ValueError(f"{path} must hold a dictionary of tensors, but its {name!r} is {type(x).__name__}")
        if x.is_meta or x.layout != torch.strided or x.nbytes > x.untyped_storage().nbytes():
            raise ValueError(f"{path} does not hold the values of {name}, whose shape is {tuple(x.shape)}")
    return under_plain_names(weights)


def _check_archive(path: Path) -> bool:
    """Test the zip's checksums, which torch.load does not. Returns whether it can be mapped: nothing is compressed."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        # After torch.serialization.set_crc32_options(False), every checksum is written as 0.
        if any(member.CRC for member in members) and (damaged := archive.testzip()):
            raise zipfile.BadZipFile(f"its record {damaged} does not match its checksum")
    return all(member.compress_type == zipfile.ZIP_STORED for member in members)


def under_plain_names(state_dict: Mapping[str, Tensor]) -> Weights:
    """A checkpoint does not depend on which modules were wrapped, when it was saved or when it is loaded."""
    weights = {plain_name(name): x for name, x in state_dict.items()}
    if len(weights) < len(state_dict):
        twice = {plain_name(name) for name in state_dict.keys() - weights.keys()}
        raise ValueError(f"there are tensors both inside and outside a wrapper among {_some(twice)}")
    return weights


def count_layers(weights: Weights) -> int:
    return len({name.removeprefix(LAYERS).partition(".")[0] for name in weights if name.startswith(LAYERS)})


def tie(weights: Weights) -> None:
    """Give the embedding and the head one tensor. A file may hold it under either name, or both."""
    found = [weights[name] for name in (EMBEDDING, HEAD) if name in weights]
    if found:
        a, b = found[0], found[-1]
        if a is not b and not (a.is_set_to(b) or torch.equal(a, b.to(a.dtype))):
            raise ValueError(f"tie_embeddings is true, but {HEAD} differs from {EMBEDDING}")
        weights[EMBEDDING] = weights[HEAD] = a


def check(weights: Weights, expected: Mapping[str, Tensor]) -> None:
    """Raises ValueError unless `weights` has the names and shapes of the state dictionary `expected`."""
    expected = under_plain_names(expected)
    for name, want in expected.items():
        x = weights.get(name)
        if x is not None and x.shape != want.shape:
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but must have {tuple(want.shape)}")
        if x is not None and want.is_floating_point() and x.dtype not in FLOATS:
            raise ValueError(f"{name} is {x.dtype}, but must be bfloat16, float16, float32 or float64")
    if missing := expected.keys() - weights.keys():
        raise ValueError(f"missing {_some(missing)}")
    if unknown := weights.keys() - expected.keys():
        raise ValueError(f"the model has no place for {_some(unknown)}")


def _some(names: Collection[str], shown: int = 3) -> str:
    return ", ".join(sorted(names)[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def assign(model: nn.Module, weights: Weights, device: torch.device, convert: bool) -> None:
    """Replace the model's tensors by copies of these, in the model's dtypes if `convert`. Shared ones stay shared."""
    old = model.state_dict(keep_vars=True)
    copies: dict[int, Tensor] = {}
    for name, x in old.items():
        if id(x) in copies:
            continue
        source = weights[plain_name(name)].detach()
        copy = torch.empty(x.shape, dtype=x.dtype if convert else source.dtype, device=device).copy_(source)
        if isinstance(x, nn.Parameter):
            copy = nn.Parameter(copy, x.requires_grad)
            vars(copy).update(vars(x))  # marks such as _no_weight_decay
        copies[id(x)] = copy
    model.load_state_dict({name: copies[id(x)] for name, x in old.items()}, assign=True)


def gather(state_dict: Mapping[str, Tensor]) -> Weights:
    """The tensors on the CPU, each with a storage of just its size. Shared ones stay shared."""
    weights: Weights = {}
    copies: dict[int, Tensor] = {}
    for name, x in state_dict.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"state_dict must hold tensors, but its {name!r} is {type(x).__name__}")
        if is_shard(x):
            raise ValueError(f"{name} is sharded, so this rank has only a part of it: {HOW_TO_GATHER}")
        if x.is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values to save")
        if id(x) not in copies:
            copies[id(x)] = x.detach().to("cpu", copy=x.nbytes != x.untyped_storage().nbytes())
        weights[name] = copies[id(x)]
    return under_plain_names(weights)
