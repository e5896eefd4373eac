"""The checks that the layer, the model and its configuration share."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from .._runtime.checks import INTEGERS, check_tensor
from .._runtime.precision import FLOATS
from .._runtime.warnings import warn
from .cache import Cache


def check_batch(
    input_ids: Tensor | None, inputs_embeds: Tensor | None, d_model: int, device: torch.device | None
) -> tuple[int, int]:
    """Returns B and S. `device` is the model's, or None if hooks move the inputs. No check here reads values."""
    if (input_ids is None) == (inputs_embeds is None):
        raise TypeError(f"give either input_ids or inputs_embeds, got {'neither' if input_ids is None else 'both'}")
    if inputs_embeds is not None:
        _check_device("inputs_embeds", check_tensor("inputs_embeds", inputs_embeds, FLOATS), device)
        if inputs_embeds.dim() != 3 or inputs_embeds.shape[2] != d_model:
            raise ValueError(f"inputs_embeds must have shape (B, S, {d_model}), got {tuple(inputs_embeds.shape)}")
        return inputs_embeds.shape[0], inputs_embeds.shape[1]
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in INTEGERS:
        found = getattr(input_ids, "dtype", type(input_ids).__name__)
        raise TypeError(f"input_ids must be an int32 or int64 tensor, got {found}")
    _check_device("input_ids", input_ids, device)
    if input_ids.dim() != 2:
        raise ValueError(f"input_ids must have shape (B, S), got {tuple(input_ids.shape)}")
    return input_ids.shape[0], input_ids.shape[1]


def check_tokens(name: str, x: Tensor | None, shape: tuple[int, int], device: torch.device | None) -> None:
    """An optional integer for each token, such as its label."""
    if x is not None:
        _check_device(name, check_tensor(name, x, INTEGERS), device)
        if x.shape != shape:
            raise ValueError(f"{name} must have the shape of input_ids, {shape}, got {tuple(x.shape)}")


def check_mask(mask: Tensor | None, shape: tuple[int, int], continued: bool, device: torch.device | None) -> None:
    """A call that has `continued` from a cache may also be given the columns of the earlier calls."""
    if mask is None:
        return
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor, got {type(mask).__name__}")
    _check_device("attention_mask", mask, device)
    B, S = shape
    if mask.dim() != 2 or len(mask) != B or (mask.shape[1] < S if continued else mask.shape[1] != S):
        raise ValueError(f"attention_mask must have the shape of input_ids, {shape}, got {tuple(mask.shape)}")


def check_inputs(
    shape: tuple[int, int],
    labels: Tensor | None,
    cu_seqlens: Tensor | None,
    cache: Cache | None,
    device: torch.device | None,
) -> None:
    """These arguments of `Mamba3LM.forward`, for a batch of this `shape`."""
    check_tokens("labels", labels, shape, device)
    if cu_seqlens is not None:
        _check_device("cu_seqlens", check_tensor("cu_seqlens", cu_seqlens, INTEGERS), device)
        if shape[0] != 1:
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


def _check_device(name: str, x: Tensor, device: torch.device | None) -> None:
    if device is not None and x.device != device:
        raise ValueError(f"{name} must be on the model's device, {device}, got {x.device}")
