"""The measurements. Each runs in a worker process and returns fields of a JSON record."""

import functools
import time
from pathlib import Path
from typing import Any

import torch

from . import meters, peer
from .cases import HOST_CASE, Case
from .inputs import make_arguments, make_call
from .package import DEVICE, load_package


def start() -> dict[str, Any]:
    """What is being measured, and how long it takes to load. The first task of a process."""
    torch.zeros(1, device=DEVICE).item()
    began = time.perf_counter()
    package = load_package()
    return {
        "get_kernel_s": time.perf_counter() - began,
        "on_gpu": DEVICE.type == "cuda",
        "card": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU",
        "torch": str(torch.__version__),
        "variant": Path(str(package.__file__)).parent.name,
        "build": package.__name__,
    }


def host(backend: str) -> dict[str, Any]:
    """The host's share of a small call. `first_call_s` holds only if no other task has called `forward`."""
    arguments = make_arguments(HOST_CASE, DEVICE)
    forward = functools.partial(load_package().forward, **arguments, backend=backend)
    operator = functools.partial(torch.add, arguments["v"], arguments["z"])
    with torch.no_grad():
        return {
            "first_call_s": meters.wall_ms(forward, DEVICE) / 1e3,
            "forward_us": meters.host_us(forward, DEVICE),
            "operator_us": meters.host_us(operator, DEVICE),
        }


def scan(case: Case, direction: str, backend: str, profile: bool) -> dict[str, Any]:
    package = load_package()
    forward = functools.partial(
        package.ssd.mamba_chunk_scan_combined if case.mamba2 else package.forward, backend=backend
    )
    call = make_call(forward, make_arguments(case, DEVICE), direction)
    if not all(result.isfinite().all() for result in call()):
        raise ArithmeticError("a result is not finite")
    eager = meters.eager_ms(call, DEVICE)
    fields: dict[str, Any] = {f"{direction}_eager_ms": eager}
    if DEVICE.type == "cuda" and direction == "both":
        fields["peak_mib"] = meters.peak_mib(call)
    fields[f"{direction}_ms"] = meters.graph_ms(call, DEVICE) if DEVICE.type == "cuda" else eager
    if profile:
        fields[f"{direction}_kernels_ms"] = meters.kernel_ms(call, DEVICE)
    return fields


def peer_scan(case: Case, direction: str) -> dict[str, Any]:
    """The lower of its median time and the sum of its kernels, which leaves its Python out."""
    call = make_call(peer.load_forward(case), make_arguments(case, DEVICE), direction)
    call()
    median = meters.cold_cache_ms(call, DEVICE)
    fields = {"peak_mib": meters.peak_mib(call)} if direction == "both" else {}
    # A profiler that may not read the GPU reports no kernel.
    fields[f"{direction}_ms"] = min(median, sum(meters.kernel_ms(call, DEVICE).values()) or median)
    return fields


def device_is_sound() -> bool:
    """False after a faulting kernel or a broken capture, either of which would fail every later task."""
    if DEVICE.type != "cuda":
        return True
    try:
        torch.cuda.empty_cache()
        torch.randn(1, device=DEVICE).item()
        return not torch.cuda.is_current_stream_capturing()
    except RuntimeError:
        return False
