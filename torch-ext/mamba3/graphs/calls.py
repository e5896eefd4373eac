"""What identifies a call, and whether it can be captured."""

from collections.abc import Container, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import torch_compat
from .._runtime.warnings import warn
from . import cuda
from .layout import overlaps
from .trees import Tree


class Call(NamedTuple):
    tree: Tree  # of (args, kwargs)
    tensors: list[Tensor]
    copied: list[int]  # the tensors that go through buffers; the others are read in place
    device: torch.device
    stream: int

    def key(self) -> Hashable:
        """Equal for two calls only if one's graph serves the other."""
        tensors, copied = self.tensors, self.copied
        addresses = list(map(Tensor.data_ptr, tensors))
        for i in copied:
            addresses[i] = -1
        kinds = [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in tensors]
        shared = overlaps([tensors[i] for i in copied])
        return self.tree, *kinds, *addresses, shared, self.device, self.stream, settings(self.device)


def describe(tree: Tree, tensors: list[Tensor], resident: Container[int], device: torch.device) -> Call:
    """`resident` has the storages that the function also reaches without its arguments. A copy would split them."""
    copied = [i for i, x in enumerate(tensors) if type(x) is Tensor and torch_compat.storage_address(x) not in resident]
    return Call(tree, tensors, copied, device, cuda.claim_stream(device))


def settings(device: torch.device) -> tuple[Any, ...]:
    """The switches of torch that choose kernels."""
    backends = torch.backends.cuda
    return (
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch_compat.fp32_precision("cuda", "matmul"),
        torch_compat.fp32_precision("cuda", "conv"),
        backends.flash_sdp_enabled(),
        backends.mem_efficient_sdp_enabled(),
        backends.cudnn_sdp_enabled(),
    )


def sole_gpu(devices: set[torch.device], name: str) -> torch.device | None:
    """The GPU of a call with tensors on `devices`. None if it must run eagerly, with a warning if it uses a GPU."""
    if not any(map(cuda.serves, devices)):
        return None
    if len(devices) == 1:
        return next(iter(devices))
    listed = " and ".join(sorted(map(str, devices)))
    warn(f"{name} runs eagerly, because its tensors are on {listed}", RuntimeWarning)
    return None
