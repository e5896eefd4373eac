"""When a kernel may read a submodule's weight in place of calling it."""

from typing import TypeGuard

import torch
from torch import nn

from .._runtime.torch_compat import has_global_hooks


def is_hooked(module: nn.Module) -> bool:
    """Whether calling it does more than its class says. Offloading libraries replace an instance's `forward`."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    return "forward" in module.__dict__ or (not torch.compiler.is_compiling() and has_global_hooks())


def is_bare_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether calling it only multiplies by its weight."""
    return type(module) is nn.Linear and module.bias is None and not is_hooked(module)
