"""Seeing through the wrappers of torch.compile, activation checkpointing and offloading, and the first FSDP."""

from typing import Any

from torch import nn

_INNER = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")  # what each calls the module inside it


def is_wrapper(module: nn.Module) -> bool:
    return any(name in _INNER for name in module._modules)


def unwrapped(module: Any) -> Any:
    while is_wrapper(module):
        module = next(inner for name, inner in module._modules.items() if name in _INNER)
    return module


def plain_name(name: str) -> str:
    """The name that a parameter or a buffer would have without any wrapper."""
    return ".".join(part for part in name.split(".") if part not in _INNER)
