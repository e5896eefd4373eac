"""The language model's part in context parallelism: what its ranks agree on, and what crosses their edges."""

import inspect
import json
import zlib
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from ..distributed.pieces import Pieces, agree
from ..precision import autocast_dtype
from ..scan.checks import check_offsets
from .cache import Cache
from .inputs import check_inputs
from .loss import check_labels

if TYPE_CHECKING:
    from .model import Mamba3LM


@torch._disable_dynamo  # it reads values on the host
def agree_on_call(
    model: "Mamba3LM",
    group: Any,
    input_ids: Tensor,
    labels: Tensor | None,
    cu_seqlens: Tensor | None,
    cache: Cache | None,
    last_only: bool,
) -> Pieces:
    """Raises on every rank for whatever would stop one alone, or change the collectives that it runs."""
    config, offsets = model.config, None

    def describe() -> tuple[int, dict[str, Any]]:
        nonlocal offsets
        if cache is not None:
            raise ValueError("a cache cannot be used with group, since no rank holds the whole sequence")
        check_inputs(input_ids, labels, cu_seqlens, None, model.device)
        _check_ids(input_ids, config.padded_vocab_size)
        if labels is not None:
            check_labels(labels, config.padded_vocab_size)
        if cu_seqlens is not None:
            if cu_seqlens.dim() != 1 or len(cu_seqlens) == 0:
                raise ValueError(f"cu_seqlens must have shape (n + 1,), got {tuple(cu_seqlens.shape)}")
            offsets = cu_seqlens.cpu()
        for index, block in enumerate(model.backbone.layers):
            _check_mixer(index, block.mixer)
        checkpointing, trained = model.backbone.checkpointing, [p.requires_grad for p in model.parameters()]
        return input_ids.shape[1], {
            "the batch size": len(input_ids),
            "whether labels are given": labels is not None,
            "cu_seqlens": None if offsets is None else f"{len(offsets)} offsets with {_checksum(offsets.tolist())}",
            "last_only": bool(last_only),
            "the config": _checksum({name: x for name, x in vars(config).items() if name != "extra"}),
            "the dtype": autocast_dtype(model.backbone.embedding.weight) or model.dtype,
            "the gradient mode": torch.is_grad_enabled(),
            "which parameters are trained": f"{sum(trained)} with {_checksum(trained)}",
            "gradient checkpointing": checkpointing and f"use_reentrant={checkpointing['use_reentrant']}",
        }

    pieces = agree(group, model.device, describe)
    if offsets is not None:
        check_offsets(offsets, pieces.total)
    return pieces


def last_positions(hidden: Tensor, cu_seqlens: Tensor | None, pieces: Pieces) -> Tensor:
    """Each sequence's last position, (n, 1, d), on every rank. An empty sequence gets zeros."""
    S = hidden.shape[1]
    offsets = torch.tensor([0, pieces.total], device=hidden.device) if cu_seqlens is None else cu_seqlens.long()
    last = offsets[1:] - 1 - pieces.start
    last = torch.where((offsets[1:] > offsets[:-1]) & (last >= 0) & (last < S), last, S)  # S is the padding
    return pieces.add_up(functional.pad(hidden, (0, 0, 0, 1))[:, last].flatten(0, 1)[:, None])


def _check_ids(input_ids: Tensor, size: int) -> None:
    """Values on a GPU are not read back."""
    if input_ids.is_cpu and len(bad := input_ids[(input_ids < 0) | (input_ids >= size)]):
        raise ValueError(f"input_ids must be from 0 to {size - 1}, got {int(bad[0])}")


def _check_mixer(index: int, mixer: Any) -> None:
    """One that swallowed the keyword in **kwargs would silently take its piece for the whole sequence."""
    for wrapped in ("_orig_mod", "_checkpoint_wrapped_module", "_orig_mod"):  # torch's wrappers, in either order
        mixer = getattr(mixer, wrapped, mixer)
    if "group" not in inspect.signature(mixer.forward).parameters:
        raise TypeError(
            f"layer {index}'s {type(mixer).__name__} cannot run a split sequence: its forward has no parameter `group`"
        )


def _checksum(x: Any) -> str:
    return f"checksum {zlib.crc32(json.dumps(x, sort_keys=True, default=lambda y: type(y).__name__).encode()):08x}"
