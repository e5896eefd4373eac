"""The choice between an operator's kernels and its PyTorch form.

A backend gives a *refusal*: why it cannot take a call, or None. `choose` alone acts on one.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import compiled, jit
from .op import tensors_in
from .warnings import warn_once


def check_backend(backend: str) -> None:
    if backend not in ("auto", "cuda", "portable"):
        raise ValueError(f"backend must be 'auto', 'cuda' or 'portable', got {backend!r}")


def choose(
    refusal: str | None, backend: str, warn: bool, fallback: str = "mamba3 falls back to its slower portable backend"
) -> bool:
    """Whether the kernels run. If they refuse, backend "cuda" raises, and with `warn` each reason is told once."""
    if refusal is None:
        return True
    if backend == "cuda":
        raise RuntimeError(f"backend='cuda' cannot serve this call: {refusal}")
    if warn:
        warn_once(f"{fallback}: {refusal}")
    return False


def use_cuda(
    backend: str, x: Tensor, refusal: Callable[..., str | None], *args: Any, warn: bool = True, warn_device: bool = True
) -> bool:
    """Whether the compiled kernels take a call whose main tensor is x.

    `refusal(*args)` is asked only on a device that they serve. Nobody expects them on a CPU, in float64 or for an empty
    x, so those calls do not warn. What runs beside a scan and has no `backend` leaves the device's warning to that
    scan, with `warn_device=False`: the user may have asked it for "portable".
    """
    if backend == "portable" or x.numel() == 0:
        return False
    if (reason := compiled.unavailable(x.device)) is not None:
        warn = warn and warn_device
    elif (reason := refusal(*args)) is None:
        return True
    return choose(reason, backend, warn and x.is_cuda and x.dtype is not torch.float64)


def use_triton(device: torch.device, user: str) -> bool:
    """Whether Triton kernels run on this device. On an accelerator where they do not, each `user` warns once."""
    reason = jit.unavailable(device)
    return reason is None or choose(
        reason, "auto", device.type != "cpu", f"{user} falls back to its slower PyTorch form"
    )


class TritonForms(NamedTuple):
    """Two modules with the same functions: PyTorch, and Triton kernels that must have something to read."""

    user: str  # what the caller called, for the warning
    portable: ModuleType
    kernels: Callable[[], ModuleType]  # imports them, and with them triton
    first_decides: bool = False  # in `fill`, only the first tensor has to have elements

    def pick(self, x: Tensor, *others: Tensor) -> ModuleType:
        """The form for a call that reads these tensors."""
        readable = x.numel() and all(map(Tensor.numel, others))
        return self.kernels() if readable and use_triton(x.device, self.user) else self.portable

    def fill(self, function: str) -> Callable[..., None]:
        """An operator's `fill` that calls `function` of either form. float64 is left to PyTorch."""

        def fill(*operands: Any) -> None:
            x, *_ = tensors = tensors_in(*operands)
            wide = torch.float64 in [tensor.dtype for tensor in tensors]
            form = self.portable if wide else self.pick(x) if self.first_decides else self.pick(*tensors)
            if form is not self.portable:
                return getattr(form, function)(*operands)
            with torch.autocast(x.device.type, enabled=False):
                getattr(form, function)(*operands)

        return fill
