"""The checks that the layer, the model and its configuration share."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from .._runtime.checks import INTEGERS, check_tensor
from .._runtime.warnings import warn
from .cache import Cache


def check_inputs(
    input_ids: Tensor, labels: Tensor | None, cu_seqlens: Tensor | None, cache: Cache | None, device: torch.device
) -> None:
    """The arguments of `Mamba3LM.forward`, for a model on `device`. It reads no values."""
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in INTEGERS:
        found = getattr(input_ids, "dtype", type(input_ids).__name__)
        raise TypeError(f"input_ids must be an int32 or int64 tensor, got {found}")
    for name, x in (("input_ids", input_ids), ("labels", labels), ("cu_seqlens", cu_seqlens)):
        if x is not None and check_tensor(name, x, INTEGERS).device != device:
            raise ValueError(f"{name} must be on the model's device, {device}, got {x.device}")
    shape = tuple(input_ids.shape)
    if len(shape) != 2:
        raise ValueError(f"input_ids must have shape (B, S), got {shape}")
    if labels is not None and labels.shape != shape:
        raise ValueError(f"labels must have the shape of input_ids, {shape}, got {tuple(labels.shape)}")
    if cu_seqlens is not None and shape[0] != 1:
        raise ValueError(f"cu_seqlens needs input_ids of shape (1, S), got {shape}")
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
