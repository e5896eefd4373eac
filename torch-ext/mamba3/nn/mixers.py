"""Which mixer each layer of a language model gets, and the states of a model's mixers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .block import Device
from .config import Mamba3Config, layer_arguments
from .layer import Mamba3

Mixers = Mapping[int, Callable[..., nn.Module]]


def check_mixers(mixers: Mixers | None) -> None:
    if mixers is not None and not isinstance(mixers, Mapping):
        raise TypeError(f"mixers must be a dictionary from layers to classes or functions, got {type(mixers).__name__}")
    for i, factory in (mixers or {}).items():
        if isinstance(factory, nn.Module) or not callable(factory):
            raise TypeError(
                f"mixers[{i}] must be a class or a function that makes a module, got {type(factory).__name__}"
            )


def with_mixers(config: Mamba3Config, mixers: Mixers | None) -> Mamba3Config:
    """A copy of `config` whose attn_layer_idx has the layers of `mixers`."""
    layers = list(mixers or ())
    if stray := [i for i in layers if i not in range(config.n_layer)]:
        raise ValueError(f"the keys of mixers must be layers from 0 to {config.n_layer - 1}, got {stray}")
    if lacking := [i for i in config.attn_layer_idx if i not in layers]:
        raise ValueError(
            f"attn_layer_idx asks for attention in layers {lacking}, which this package lacks; pass it in `mixers`"
        )
    return replace(config, attn_layer_idx=layers)


def make_mixer(
    i: int,
    config: Mamba3Config,
    mixers: Mixers | None,
    device: Device,
    dtype: torch.dtype | None,
    backend: str = "auto",
    batch_invariant: bool = False,
) -> nn.Module:
    """The mixer of layer `i`: the user's from `mixers`, or else the one that `config` describes."""
    place: dict[str, Any] = {"layer_idx": i, "device": device, "dtype": dtype}
    if mixers and i in mixers:
        return mixers[i](config.d_model, **config.attn_cfg | place)
    return Mamba3(config.d_model, **layer_arguments(config), **place, backend=backend, batch_invariant=batch_invariant)


def allocate_states(
    mixers: Sequence[Any], batch_size: int, max_seqlen: int | None, dtype: torch.dtype, ssm_dtype: torch.dtype | None
) -> dict[int, Any]:
    """The empty state of each of a model's `mixers`, by its layer."""
    states = {}
    for index, mixer in enumerate(mixers):
        if not hasattr(mixer, "allocate_inference_cache"):
            raise TypeError(f"layer {index}'s {type(mixer).__name__} needs an allocate_inference_cache method")
        if getattr(mixer, "layer_idx", index) != index:
            raise ValueError(f"layer {index}'s mixer must have layer_idx={index}, got {mixer.layer_idx}")
        options = {"ssm_dtype": ssm_dtype} if isinstance(mixer, Mamba3) else {}
        states[index] = mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **options)
    return states
