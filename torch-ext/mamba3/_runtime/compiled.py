"""The operators of the compiled extension, and the devices on which they run."""

import ctypes
import functools
from collections.abc import Callable

import torch

from .._ops import add_op_namespace_prefix, ops
from . import build
from .torch_compat import constant_to_dynamo, dispatching

KERNELS = (
    *("scan_forward", "scan_summary", "scan_backward", "step", "update_state", "move_states", "clear_padding"),
    *("add_norm", "add_norm_backward", "swiglu", "swiglu_backward", "scan_inputs", "scan_inputs_backward"),
    *("mamba2_steps", "mamba2_steps_backward", "cross_entropy", "scale", "add_rows", "matvec", "argmax"),
    *("delayed_step", "delayed_projection", "move_delayed", "conv_draft"),
    *("conv_forward", "conv_backward", "conv_update", "gated_norm_forward", "gated_norm_backward"),
)
QUERIES = ("checkpoint_layout",)  # these launch nothing, and are their own fakes
OPS: tuple[str, ...] = tuple(add_op_namespace_prefix(f"cuda_{x}") for x in KERNELS if hasattr(ops, f"cuda_{x}"))
NAMES = (*OPS, *(add_op_namespace_prefix(x) for x in QUERIES if hasattr(ops, x)))
# Why there are no kernels, if so.
if build.NOT_COMPILED:
    ABSENT = f"this build has no CUDA kernels: {build.NOT_COMPILED}"
else:
    ABSENT = "this build has no CUDA kernels" if torch.version.cuda else "the CUDA kernels need a torch built for CUDA"

REFUSED = -1  # what an operator returns in place of its workspace's size, if it does not take the arguments

# Each operator is first offered the workspace that its last call needed, which saves the host a second call. A larger
# one is not worth a guess: the GPU then takes far longer than the host.
_LARGEST_OFFER = 16 * 2**20
_offers: dict[str, int] = {}
# By the operator's id, because its own hash runs in Python. torch keeps every operator alive.
_callers: dict[int, Callable[..., int]] = {}


@constant_to_dynamo
def unavailable(device: torch.device) -> str | None:
    """Why no compiled kernel runs on this device, or None."""
    return _device_refusal(device) if OPS else ABSENT


@functools.cache
def _device_refusal(device: torch.device) -> str | None:
    if device.type != "cuda" or not torch.cuda.is_available():
        return f"the CUDA kernels need tensors on a CUDA GPU, got {device}"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"the CUDA kernels need compute capability 8.0 or later, got {major}.{minor}"
    # get_kernel checks only the current GPU, and pip none.
    if build.ARCHS and not build.covers(build.ARCHS, (major, minor)):
        return f"this build has no code for compute capability {major}.{minor}: it names {', '.join(build.ARCHS)}"
    # A driver that runs torch runs a toolkit of the same major version. Only a wheel can have a later one.
    toolkit = build.TOOLKIT[0] if build.TOOLKIT else 0
    if toolkit > int(str(torch.version.cuda).partition(".")[0]) and toolkit > (driver := _driver_major()):
        return f"this build needs a driver for CUDA {toolkit}, and this one is for CUDA {driver}"
    return None


def _driver_major() -> int:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def launch(name: str, beside: torch.Tensor, *arguments: object) -> bool:
    """Run a compiled operator, with a workspace on the device of `beside`. False if it refuses the arguments.

    An operator that is given too little workspace does nothing but say how much it needs.
    """
    packet, offered = getattr(ops, name), _offers.get(name, 0)
    operator = _callers.get(id(packet)) or _callers.setdefault(id(packet), dispatching(packet))
    needed = operator(beside.new_empty(offered, dtype=torch.uint8) if offered else None, *arguments)
    if needed > offered:
        operator(beside.new_empty(needed, dtype=torch.uint8), *arguments)
    if needed != offered:
        _offers[name] = needed if 0 < needed <= _LARGEST_OFFER else 0
    return needed != REFUSED
