"""Every private name of torch that the package uses.

Write `torch_compat.storage_address(x)` where it is needed, and do not import the name: it is looked up on first use, so
a torch that lacks it costs only the feature beside it.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch.autograd import forward_ad

from .warnings import warn_slower

F = TypeVar("F", bound=Callable[..., Any])

_GRAPHS, _PIECEWISE, _SHORTCUT = "mamba3.graphs", "a piecewise capture", "the eager shortcut"
_THREADS = "a capture beside other threads"
# Our name: the path under `torch`, and what needs it.
_PRIVATE = {
    "count_dispatch_modes": ("_C._len_torch_dispatch_stack", _SHORTCUT),
    "in_function_mode": ("_C._is_torch_function_mode_enabled", _SHORTCUT),
    "function_modes": ("overrides._get_current_function_mode_stack", _SHORTCUT),
    "DeviceContext": ("utils._device.DeviceContext", _SHORTCUT),
    "in_functorch": ("_C._are_functorch_transforms_active", _SHORTCUT),
    "in_jit_trace": ("_C._is_tracing", _SHORTCUT),
    "dual_level": ("autograd.forward_ad._current_level", _SHORTCUT),  # a variable, which `is_intercepted` reads anew
    "call_boxed": ("_C._dispatch_call_boxed", "a quick launch"),
    "find_schema": ("_C._dispatch_find_schema_or_throw", "a quick launch"),
    "any_global_hook": ("nn.modules.module._has_any_global_hook", "a layer's fused kernels"),
    "lazy_disable": ("_disable_dynamo", "a quick import"),
    "unsafe_view": ("ops.aten._unsafe_view.default", "training with mamba3.mhc"),
    "resolve_process_group": ("distributed.distributed_c10d._resolve_process_group", "a traced det_all_reduce"),
    "storage_address": ("_C._storage_address", _GRAPHS),
    "fp32_precision": ("_C._get_fp32_precision_getter", _GRAPHS),
    "current_raw_stream": ("_C._cuda_getCurrentRawStream", _GRAPHS),
    "begin_allocate_to_pool": ("_C._cuda_beginAllocateCurrentStreamToPool", _GRAPHS),
    "end_allocate_to_pool": ("_C._cuda_endAllocateToPool", _GRAPHS),
    "release_pool": ("_C._cuda_releasePool", _GRAPHS),
    "synchronize_cuda": ("_C._cuda_synchronize", _THREADS),
    "synchronize_accelerator": ("_C._accelerator_synchronizeDevice", _THREADS),
    "pytree_nodes": ("utils._pytree.SUPPORTED_NODES", "a captured call with a dataclass or a registered type"),
    "register_pytree_node": ("utils._pytree.register_pytree_node", "wrapping a Mamba3LM"),
    "tree_leaves": ("utils._pytree.tree_leaves", "Cache.clear"),
    "tree_map": ("utils._pytree.tree_map", "an offloaded model's cache, and that of mamba3.hf"),
    "TensorGuards": ("_C._dynamo.guards.TensorGuards", _GRAPHS),
    "OpOverload": ("_ops.OpOverload", _PIECEWISE),
    "OpOverloadPacket": ("_ops.OpOverloadPacket", _PIECEWISE),
    "RecompileLimitHit": ("_dynamo.exc.FailOnRecompileLimitHit", _PIECEWISE),
    "maybe_mark_dynamic": ("_dynamo.maybe_mark_dynamic", _PIECEWISE),
}


def __getattr__(name: str) -> Any:
    if name not in _PRIVATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if reason := missing(name):
        raise RuntimeError(reason)
    return globals().setdefault(name, _find(name))


def missing(name: str) -> str | None:
    """Why this torch cannot supply one of the names above, or None."""
    path, feature = _PRIVATE[name]
    return f"{feature} needs torch.{path}, which torch {torch.__version__} lacks" if _find(name) is None else None


def is_intercepted(function_modes: bool = True) -> bool:
    """Whether a mode, a transform, `torch.jit.trace` or forward-mode autograd is active. True if torch cannot say."""
    if (probes := _probes()) is None:
        return True
    dispatch_modes, in_function_mode, in_functorch, in_jit_trace = probes
    active = dispatch_modes() or in_functorch() or in_jit_trace() or (function_modes and in_function_mode())
    return bool(active) or forward_ad._current_level >= 0


def is_transformed() -> bool:
    """`is_intercepted`, but for the modes."""
    if (probes := _probes()) is None:
        return True
    _, _, in_functorch, in_jit_trace = probes
    return bool(in_functorch() or in_jit_trace()) or forward_ad._current_level >= 0


def overrides_functions() -> bool:
    """Whether a function mode is active, other than that of a default device. True if torch cannot say."""
    if (probes := _probes()) is not None and not probes[1]():
        return False
    modes = _find("function_modes")
    return modes is None or any(type(mode) is not _find("DeviceContext") for mode in modes())


def has_global_hooks() -> bool:
    """Whether a hook is registered for all modules. True if torch cannot say."""
    return (probe := _global_hook_probe()) is None or bool(probe())


def dispatching(operator: Any) -> Callable[..., Any]:
    """An operator's only overload, called without a search of its arguments for `__torch_function__`.

    That search takes a fifth of the call where there are dozens of arguments. Dispatch modes still see the call.
    """
    if reason := missing("call_boxed") or missing("find_schema"):
        warn_slower(reason)
        return cast("Callable[..., Any]", operator.default)
    return functools.partial(_find("call_boxed"), _find("find_schema")(operator.default.name(), ""))


def constant_to_dynamo(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_to_dynamo
def is_exporting() -> bool:
    """`torch.compiler.is_exporting`. Called directly, that is true under any `torch.compile` in torch 2.11."""
    return torch.compiler.is_exporting()


def disable_dynamo(function: F) -> F:
    """`torch.compiler.disable`, without the seconds that it takes to import dynamo."""
    return cast(F, (_find("lazy_disable") or torch.compiler.disable)(function))


@contextmanager
def wrapped(name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replaces one of the functions in torch._C by `wrap` of it. One that this torch lacks is left out."""
    attribute, original = _PRIVATE[name][0].removeprefix("_C."), _find(name)
    if original is None:
        yield
        return
    setattr(torch._C, attribute, wrap(original))
    try:
        yield
    finally:
        setattr(torch._C, attribute, original)


def _find(name: str) -> Any:
    found: Any = torch
    for part in _PRIVATE[name][0].split("."):
        found = getattr(found, part, None)
    return found


@functools.cache
def _global_hook_probe() -> Callable[[], Any] | None:
    if reason := missing("any_global_hook"):
        warn_slower(reason)
    return cast("Callable[[], Any] | None", _find("any_global_hook"))


@functools.cache
def _probes() -> tuple[Callable[[], int], ...] | None:
    names = ("count_dispatch_modes", "in_function_mode", "in_functorch", "in_jit_trace")
    if reason := next(filter(None, map(missing, (*names, "dual_level"))), None):
        warn_slower(reason)
        return None
    return tuple(map(_find, names))
