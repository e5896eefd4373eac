"""Loading and saving a whole model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..._runtime.precision import FLOATS
from ..._runtime.warnings import warn
from ..base import LanguageModel
from ..config import Mamba3Config, read_config
from ..mixers import check_settings, state_space_layer
from . import folder, weights
from .formats import Files, Format

Model = TypeVar("Model", bound=LanguageModel)


def outline(files: Files, build: Callable[..., Model], dtype: torch.dtype | None) -> tuple[Model, weights.Weights]:
    """The model that `build` makes on the meta device, and the file's tensors, which are known to fit it."""
    config, tensors = read_config(files.config), weights.read(files)
    mismatch = f"{files.weights} does not match {files.config}"
    with _explained(mismatch):
        layers = weights.count_layers(tensors)
        if layers != config.n_layer:  # even on the meta device, an absurd number of layers takes hours to build
            raise ValueError(f"it holds {layers} layers, but n_layer is {config.n_layer}")
        if config.tie_embeddings:
            weights.tie(tensors)

    embedding = tensors.get(weights.EMBEDDING)
    if dtype is None:
        dtype = embedding.dtype if embedding is not None and embedding.dtype in FLOATS else torch.float32
    try:
        model = build(config, "meta", dtype)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:  # torch's, for sizes past 64 bits
        raise ValueError(f"cannot build the model of {files.config}: {str(error).partition(chr(10))[0]}") from error
    with _explained(mismatch):
        weights.check(tensors, model.state_dict())
    return model, tensors


def save(
    model: LanguageModel,
    path: Path,
    plain: Callable[..., LanguageModel],
    state_dict: Mapping[str, Tensor] | None,
    form: Format,
) -> None:
    """Refuses a model that `plain` could not load back, before it touches the checkpoint that is there."""
    form.check()
    mixers, kind = model.backbone.mixers(), state_space_layer(model.config)
    foreign = [i for i, mixer in enumerate(mixers) if i in model.config.attn_layer_idx or not isinstance(mixer, kind)]
    tensors = weights.gather(model.state_dict(keep_vars=True)) if state_dict is None else _given(model, state_dict)
    tied = tensors.get(weights.HEAD) is tensors.get(weights.EMBEDDING)
    config = replace(model.config, attn_layer_idx=foreign, tie_embeddings=tied)

    def check(config: Mamba3Config, tensors: weights.Weights) -> None:
        loaded = plain(config, "meta", mixers=dict.fromkeys(foreign, nn.Identity))
        unknown = tuple(f"{weights.LAYERS}{i}.mixer." for i in foreign)
        weights.check({name: x for name, x in tensors.items() if not name.startswith(unknown)}, loaded.state_dict())
        for i, (mixer, built) in enumerate(zip(mixers, loaded.backbone.mixers(), strict=True)):
            if i not in foreign:
                check_settings(i, mixer, built)

    def read_back(files: Files) -> None:
        with _explained(f"the new checkpoint would not load, so {path} is left as it was"):
            config, tensors = read_config(files.config), weights.read(files)
            if config.tie_embeddings:
                weights.tie(tensors)
            check(config, tensors)

    with _explained(f"the model no longer matches its config, so {path} would not load"):
        check(config, tensors)
    if replaced := [i for i in foreign if i not in model.config.attn_layer_idx]:
        warn(f"layers {replaced} are no longer {kind.__name__}, so from_pretrained will need them in `mixers`")
    if tied and form.safe_serialization:  # the format has no shared tensors, and a reader ties the head again
        del tensors[weights.HEAD]
    entries = config.to_dict()
    if "dtype" in entries:  # transformers wrote it, and would cast the weights to it
        entries["dtype"] = str(tensors[weights.EMBEDDING].dtype).removeprefix("torch.")
    folder.write(path, entries, tensors, form, read_back)


def _given(model: LanguageModel, state_dict: Mapping[str, Tensor]) -> weights.Weights:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dictionary of tensors, got {type(state_dict).__name__}")
    if not state_dict:
        raise ValueError("state_dict is empty, as a gathered one is on every rank but 0; save from rank 0 alone")
    # DistributedDataParallel and DataParallel call the model `module`.
    tensors = {name.removeprefix("module."): x for name, x in weights.gather(state_dict).items()}
    if model._tied():  # gathering makes a copy for each name
        weights.tie(tensors)
    return tensors


@contextmanager
def _explained(context: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{context}: {error}") from error.__cause__
