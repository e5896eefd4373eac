"""What the model must know of accelerate, whose hooks move a module's inputs and bring in its offloaded weights."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime import torch_compat


def is_hooked(module: nn.Module) -> bool:
    return hasattr(module, "_hf_hook")


def execution_device(module: nn.Module) -> torch.device:
    """Where its first parameter is, or is brought for a call. An offloaded one rests on the meta device."""
    for part in module.modules():
        for p in part.parameters(recurse=False):
            if not (p.is_meta and is_hooked(part)):
                return p.device
            hook: Any = part._hf_hook
            devices = [getattr(each, "execution_device", None) for each in getattr(hook, "hooks", [hook])]
            return torch.device(next((device for device in devices if device is not None), p.device))
    return torch.get_default_device()


def onloaded(block: nn.Module) -> Callable[..., Any]:
    """A hook acts when its module is called, but a mixer hands the weights of its norms and convolution to a kernel."""
    from accelerate.utils import align_module_device

    def call(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for name, module in block.named_modules():
                if name.startswith("mixer.") and not isinstance(module, nn.Linear):
                    stack.enter_context(align_module_device(module))
            return block(*args, **kwargs)

    return call


def placed(states: dict[int, Any], mixers: Sequence[nn.Module]) -> dict[int, Any]:
    """Empty states, with those that an offloaded mixer made on the meta device where that mixer runs."""

    def place(state: Any, device: torch.device) -> Any:
        def real(x: Any) -> Any:
            return torch.zeros_like(x, device=device) if isinstance(x, Tensor) and x.is_meta else x

        return torch_compat.tree_map(real, state)

    return {i: place(state, execution_device(mixers[i])) for i, state in states.items()}
