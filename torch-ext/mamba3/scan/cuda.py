"""The scan on the compiled CUDA kernels."""

from torch import Tensor

from .args import ScanArgs
from .state import State

COMPILED_OPS: tuple[str, ...] = ()
_MISSING = "this build has no CUDA kernels"


def refusal(args: ScanArgs) -> str | None:
    return _MISSING


def saved_size(args: ScanArgs) -> int:
    raise RuntimeError(_MISSING)


def forward(args: ScanArgs, return_state: bool, save: bool) -> tuple[Tensor, State | None, Tensor | None]:
    raise RuntimeError(_MISSING)


def backward(args: ScanArgs, saved: Tensor, dy: Tensor, dstate: tuple[Tensor | None, ...]) -> list[Tensor | None]:
    raise RuntimeError(_MISSING)
