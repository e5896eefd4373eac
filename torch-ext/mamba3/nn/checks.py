"""The checks that the layer, the model and its configuration share."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from .._runtime.notices import warn
from ..ops.scan.api import check_integers
from .cache import Cache


def check_inputs(
    input_ids: Tensor, labels: Tensor | None, cu_seqlens: Tensor | None, cache: Cache | None, device: torch.device
) -> None:
    """The arguments of `Mamba3LM.forward`, for a model on `device`. It reads no values."""
    for name, x in (("input_ids", input_ids), ("labels", labels)):
        if x is None and name == "labels":
            continue
        if not isinstance(x, Tensor) or x.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be an int32 or int64 tensor, got {getattr(x, 'dtype', type(x).__name__)}")
        if x.device != device:
            raise ValueError(f"{name} must be on the model's device, {device}, got {x.device}")
    if input_ids.dim() != 2:
        raise ValueError(f"input_ids must have shape (B, S), got {tuple(input_ids.shape)}")
    if labels is not None and labels.shape != input_ids.shape:
        raise ValueError(
            f"labels must have the shape of input_ids, {tuple(input_ids.shape)}, got {tuple(labels.shape)}"
        )
    if cu_seqlens is not None:
        check_integers("cu_seqlens", cu_seqlens, device, "the model")
        if len(input_ids) != 1:
            raise ValueError(f"cu_seqlens needs input_ids of shape (1, S), got {tuple(input_ids.shape)}")
    if cache is not None and not hasattr(cache, "key_value_memory_dict"):
        raise TypeError(f"cache must be a Cache, as allocate_inference_cache returns, got {type(cache).__name__}")


def check_ids(input_ids: Tensor, size: int) -> None:
    """Values on a GPU are not read back."""
    if input_ids.is_cpu and len(bad := input_ids[(input_ids < 0) | (input_ids >= size)]):
        raise ValueError(f"input_ids must be from 0 to {size - 1}, got {int(bad[0])}") from None


def warn_unknown(owner: str, given: Iterable[str], known: Collection[str] = ()) -> None:
    """For keywords that are accepted for the sake of `mamba_ssm`'s callers, and have no effect."""
    unknown = [name for name in given if name not in known]
    if unknown and not torch.compiler.is_compiling():  # a warning would break the graph
        warn(f"{owner} ignores the unknown keyword{'s' * (len(unknown) > 1)} {', '.join(map(repr, unknown))}")
