"""The language model's part in context parallelism: what its ranks agree on before a call."""

import inspect
from typing import Any

import torch
from torch import Tensor

from .._runtime.agreement import checksum
from .._runtime.precision import autocast_dtype
from .._runtime.torch_compat import disable_dynamo
from ..distributed.pieces import Pieces, agree
from ..ops.loss import check_labels
from ..ops.scan.api import count_packed
from . import functional
from .base import LanguageModel
from .cache import Cache
from .checks import check_batch, check_ids, check_inputs
from .layer import Mamba3


@disable_dynamo  # it reads values on the host
def agree_on_call(
    model: LanguageModel,
    group: Any,
    input_ids: Any,
    labels: Tensor | None,
    cu_seqlens: Tensor | None,
    cache: Cache | None,
    last_only: bool,
    has_mask_or_embeds: bool,
) -> Pieces:
    """Raises on every rank for whatever would stop one alone, or change the collectives that it runs."""
    config, embedding, offsets = model.config, model.backbone.embedding.weight, None

    def describe() -> tuple[int, dict[str, Any]]:
        nonlocal offsets
        if cache is not None:
            raise ValueError("a cache cannot be used with group, since no rank holds the whole sequence")
        if has_mask_or_embeds:
            raise ValueError("group takes input_ids and cu_seqlens, but neither attention_mask nor inputs_embeds")
        shape = check_batch(input_ids, None, config.d_model, embedding.device)
        check_inputs(shape, labels, cu_seqlens, None, embedding.device)
        # On a GPU a bad id would end this rank alone, with a device-side assertion.
        check_ids(input_ids.cpu(), config.padded_vocab_size)
        if labels is not None:
            check_labels(labels.cpu(), config.padded_vocab_size)
        if cu_seqlens is not None:
            count_packed(cu_seqlens, len(input_ids), input_ids.shape[1], embedding.device, "the model")
            offsets = cu_seqlens.cpu()
        mixers = model.backbone.mixers()
        for index, mixer in enumerate(mixers):
            # One that swallowed the keyword in **kwargs would silently take its piece for the whole sequence.
            if "group" not in inspect.signature(mixer.forward).parameters:
                name = f"layer {index}'s {type(mixer).__name__}"
                raise TypeError(f"{name} cannot run a split sequence: its forward has no parameter `group`")
        dtype = autocast_dtype(embedding) or embedding.dtype
        checkpointing, trained = model.backbone.checkpointing, [p.requires_grad for p in model.parameters()]
        return input_ids.shape[1], {
            "the batch size": len(input_ids),
            "whether labels are given": labels is not None,
            "cu_seqlens": None if offsets is None else f"{len(offsets)} offsets with {checksum(offsets.tolist())}",
            "last_only": bool(last_only),
            "the config": checksum({name: x for name, x in vars(config).items() if name != "extra"}),
            "the dtype": dtype,
            "the gradient mode": torch.is_grad_enabled(),
            "which parameters are trained": f"{sum(trained)} with {checksum(trained)}",
            "gradient checkpointing": checkpointing
            and f"use_reentrant={checkpointing['use_reentrant']} with {checksum(checkpointing)}",
            "the parameters": functional.describe_parameters(model, embedding.device),
            **_describe_layers(mixers, input_ids, dtype),
        }

    pieces = agree(group, embedding.device, describe)
    return pieces if offsets is None else pieces.packed(offsets)


def _describe_layers(mixers: list[Any], input_ids: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    """The layers make no exchange of their own, so whatever one of them refuses must be refused on every rank.

    A refusal is compared and not raised, since FSDP may give a layer another dtype than the model shows.
    """
    layers = {index: mixer for index, mixer in enumerate(mixers) if isinstance(mixer, Mamba3)}
    B, S = input_ids.shape
    refusals = [
        f"layer {index} ({refusal})"
        for index, layer in layers.items()
        if (refusal := functional.foresee_refusal(layer, B, S, dtype, input_ids.device))
    ]
    return {
        "the layers' settings": checksum({i: str(functional.describe_settings(layer)) for i, layer in layers.items()}),
        "what backend='cuda' cannot serve": f"{refusals[0][:160]} with {checksum(refusals)}" if refusals else "nothing",
    }
