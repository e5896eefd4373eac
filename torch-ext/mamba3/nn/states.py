"""How the mixers check a call's input, and find their state in its cache."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .._runtime.checks import INTEGERS, Shapes, Sizes, Spec, check_tensor, check_unexpanded
from ..ops.delayed.api import DelayedPool, Place, is_compiled
from ..ops.pools.api import checked_indices
from .cache import Cache

Delays = bool | Literal["auto"]

_INDICES = Shapes({"state_indices": Spec("n", INTEGERS)})


def check_input(name: str, x: Tensor, width: int) -> None:
    if check_tensor(name, x).dim() != 3 or x.shape[2] != width:
        raise ValueError(f"{name} must have shape (B, S, {width}), got {tuple(x.shape)}")


def find_state(params: Any, layer_idx: int | None, allocate: Callable[[], Any]) -> tuple[Any, Tensor | None]:
    """The layer's state in a `Cache` or in `mamba_ssm`'s InferenceParams, and the call's state_indices."""
    if layer_idx is None:
        raise ValueError("inference_params needs a layer that was built with layer_idx, got layer_idx=None")
    states, indices = params.key_value_memory_dict, getattr(params, "state_indices", None)
    if layer_idx not in states:
        if indices is not None:
            raise ValueError(f"state_indices needs a pool, but the cache has none for layer {layer_idx}")
        states[layer_idx] = allocate()
    elif not isinstance(params, Cache) and params.seqlen_offset == 0:  # `mamba_ssm` leaves the old states in it
        Cache({layer_idx: states[layer_idx]}).clear(indices)
    return states[layer_idx], indices


def check_state(
    shapes: Shapes, sizes: Sizes, state: Sequence[Tensor], indices: Tensor | None, n: int, x: Tensor
) -> Tensor | None:
    """Checks a state, whose first axis is "slots", for n sequences of x. Returns the indices to use."""
    names, beside = [name for name, *_ in shapes.entries], ("the input", x.device)
    if not isinstance(state, (tuple, list)) or len(state) != len(names):
        raise TypeError(f"the state must be ({', '.join(names)}), as allocate_inference_cache returns it")
    slots = shapes.check(*state, sizes=sizes, beside=beside)["slots"]
    for name, field in zip(names, state, strict=True):
        check_unexpanded(name, field)
    if indices is None:
        if slots != n:
            raise ValueError(f"without state_indices the cache needs a slot for each of the {n} sequences, got {slots}")
        return None
    _INDICES.check(indices, sizes={"n": n}, beside=beside)
    return checked_indices(indices, slots, True) if indices.is_cpu else indices


def delays_writes(delays: Delays, steps: bool, sizes: dict[str, Any], device: Any) -> bool:
    """Whether a state of `DelayedPool.zeros`' `sizes` is one. "auto" needs a layer that `steps` on the kernels."""
    if delays is True or delays is False:
        return delays
    if delays != "auto":
        raise ValueError(f"delayed_writes must be True, False or 'auto', got {delays!r}")
    if not steps or torch.float64 in (sizes["dtype"], sizes["ssm_dtype"]) or sizes["ssm_dtype"] is torch.float16:
        return False
    return is_compiled(DelayedPool.zeros(0, **sizes, device="meta").layout, torch.device(device))


def is_draft(params: Any) -> bool:
    return isinstance(params, Cache) and params._drafts


def delayed_place(params: Any, pool: DelayedPool, indices: Tensor | None, cu_seqlens: Tensor | None) -> Place:
    if not isinstance(params, Cache):
        return Place(pool.pages, pool.marks, indices, -1, cu_seqlens)
    return Place(pool.pages, pool.marks, indices, -1, cu_seqlens, params._accepted, params._reads_early)
