"""The files that hold a checkpoint's weights: a pickle or safetensors, whole or in shards with an index."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

CONFIG, PICKLE, SAFETENSORS, INDEX = "config.json", "pytorch_model.bin", "model.safetensors", ".index.json"
WEIGHTS = (SAFETENSORS, PICKLE, SAFETENSORS + INDEX, PICKLE + INDEX)  # in order of preference
ABSENT = f"neither {PICKLE} nor {SAFETENSORS}, nor an index of their shards"
SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors|pytorch_model-\d{5}-of-\d{5}\.bin")


class Files(NamedTuple):
    config: Path
    weights: Path  # one of WEIGHTS
    shards: tuple[Path, ...] = ()  # if that is an index


class Format(NamedTuple):
    """The arguments of `save_pretrained` that choose the files."""

    safe_serialization: bool = False
    max_shard_size: int | str | None = None

    def check(self) -> None:
        if not isinstance(self.safe_serialization, bool):
            raise TypeError(f"safe_serialization must be True or False, got {self.safe_serialization!r}")
        size = self.max_shard_size
        if not (size is None or (type(size) is int and size > 0) or re.fullmatch(r"(?i)[\d.]+ ?[KMGT]B", str(size))):
            raise ValueError(f"max_shard_size must be a positive number of bytes or a size like '5GB', got {size!r}")


def weight_names(config: Path) -> tuple[str, ...]:
    """WEIGHTS, in the order of whoever wrote `config`: transformers leaves an earlier pickle beside its shards."""
    if b'"mamba3_lm"' in config.read_bytes():  # the model_type
        return SAFETENSORS, SAFETENSORS + INDEX, PICKLE, PICKLE + INDEX
    return WEIGHTS


def shard_names(weights: Path) -> list[str]:
    """The files that an index lists, which lie beside it. A whole file has none."""
    if not weights.name.endswith(INDEX):
        return []
    try:
        names = sorted(set(json.loads(weights.read_bytes())["weight_map"].values()))
        plain = all(name == Path(name).name and not name.startswith(".") for name in names)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{weights} must be JSON whose weight_map gives each tensor's file: {error!r}") from None
    if not (names and plain):
        raise ValueError(f"{weights} must name files in its own folder, got {names!r:.200}")
    return names


def write(folder: Path, weights: dict[str, Tensor], form: Format) -> None:
    """Write the weights into an empty folder. Those that fit in one shard get no index."""
    name = SAFETENSORS if form.safe_serialization else PICKLE
    write_file = _write_safetensors if form.safe_serialization else _write_pickle
    if form.max_shard_size is None:
        write_file(folder / name, weights)
        return
    from huggingface_hub import split_torch_state_dict_into_shards

    pattern = name.replace(".", "{suffix}.")
    split = split_torch_state_dict_into_shards(weights, filename_pattern=pattern, max_shard_size=form.max_shard_size)
    for shard, names in split.filename_to_tensors.items():
        write_file(folder / shard, {key: weights[key] for key in names})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / (name + INDEX)).write_text(json.dumps(index, indent=4) + "\n", encoding="utf-8")


def _write_pickle(path: Path, weights: dict[str, Tensor]) -> None:
    try:
        with open(path, "wb") as file:
            torch.save(weights, file)
    except RuntimeError as error:
        # After a failed write torch.save still tries to end the archive, and that error hides the first.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def _write_safetensors(path: Path, weights: dict[str, Tensor]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    owners = {x.data_ptr(): name for name, x in weights.items()}  # the format has no shared tensors
    separate = {name: (x if owners[x.data_ptr()] == name else x.clone()).contiguous() for name, x in weights.items()}
    try:
        save_file(separate, path, metadata={"format": "pt"})
    except SafetensorError as error:
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), str(error)) from None
        raise
