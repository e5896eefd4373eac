"""Which mixer each layer of a language model gets, and the states of a model's mixers."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .._runtime.warnings import warn
from .attention import MHA
from .block import Device
from .config import Mamba3Config, layer_arguments
from .layer import Mamba3
from .mamba2 import Mamba2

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
    """A copy of `config` whose attn_layer_idx also has the layers of `mixers`."""
    layers = list(mixers or ())
    if stray := [i for i in layers if i not in range(config.n_layer)]:
        raise ValueError(f"the keys of mixers must be layers from 0 to {config.n_layer - 1}, got {stray}")
    if built_in := [i for i in config.attn_layer_idx if i not in layers]:
        _check_attention(config.attn_cfg, built_in)
    return replace(config, attn_layer_idx=[*layers, *built_in])


def _check_attention(options: Mapping[str, Any], layers: list[int]) -> None:
    """A key that MHA does not know is refused, since it was meant for another mixer, with other results."""
    unknown = sorted(options.keys() - list(inspect.signature(MHA).parameters)[1:])
    if unknown or options.get("num_heads") is None:
        fault = f"has {', '.join(unknown)}, which MHA does not take" if unknown else "lacks MHA's num_heads"
        raise ValueError(
            f"attn_layer_idx asks for attention in layers {layers}, but attn_cfg {fault}; "
            "pass a mixer of your own in `mixers`"
        )
    for name in ("causal", "qkv_proj_bias", "out_proj_bias", "rotary_emb_interleaved"):
        if not isinstance(options.get(name), bool | None):
            raise TypeError(f"attn_cfg.{name} must be true or false, got {options[name]!r:.80}")
    if options.get("causal") is None:
        warn("attn_cfg leaves out `causal`, which means false as in mamba_ssm, so each token sees the later ones")


def state_space_layer(config: Mamba3Config) -> type[nn.Module]:
    """The class of the mixers outside attn_layer_idx."""
    return Mamba2 if config.ssm_cfg["layer"] == "Mamba2" else Mamba3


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
    if i in config.attn_layer_idx:
        return MHA(config.d_model, **{name: x for name, x in config.attn_cfg.items() if x is not None} | place)
    if state_space_layer(config) is Mamba2:
        if batch_invariant:
            raise ValueError("batch_invariant is for Mamba3 layers, but ssm_cfg.layer is 'Mamba2'")
        return Mamba2(config.d_model, **layer_arguments(config), **place, backend=backend)
    return Mamba3(config.d_model, **layer_arguments(config), **place, backend=backend, batch_invariant=batch_invariant)


def check_settings(i: int, mixer: nn.Module, built: nn.Module) -> None:
    """Compares layer `i` with the one that its config builds, in what changes results and shows in no shape."""
    name = "dt_limit" if isinstance(built, Mamba2) else "A_floor"
    if (found := getattr(mixer, name)) != (given := getattr(built, name)):
        raise ValueError(f"layer {i} has {name} = {found}, but the config gives {given}")


def allocate_states(
    mixers: Sequence[Any],
    batch_size: int,
    max_seqlen: int | None,
    dtype: torch.dtype,
    ssm_dtype: torch.dtype | None,
    delayed_writes: Any = False,
) -> dict[int, Any]:
    """The empty state of each of a model's `mixers`, by its layer."""
    states = {}
    for index, mixer in enumerate(mixers):
        if not hasattr(mixer, "allocate_inference_cache"):
            raise TypeError(f"layer {index}'s {type(mixer).__name__} needs an allocate_inference_cache method")
        if getattr(mixer, "layer_idx", index) != index:
            raise ValueError(f"layer {index}'s mixer must have layer_idx={index}, got {mixer.layer_idx}")
        options = {"ssm_dtype": ssm_dtype} if isinstance(mixer, (Mamba3, Mamba2)) else {}
        # A subclass may read its state, so it gets a DelayedPool only if the caller insists.
        if options and delayed_writes and (delayed_writes != "auto" or type(mixer) in (Mamba3, Mamba2)):
            options["delayed_writes"] = delayed_writes
        states[index] = mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **options)
    return states
