"""What a bug report needs."""

import importlib.metadata
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import torch

from ._runtime import build, compiled, jit
from ._runtime.checks import check_count
from ._runtime.precision import FLOATS
from .ops.scan import cuda as scan_kernels
from .ops.scan.checks import record
from .ops.scan.state import State
from .ops.step import cuda as step_kernels
from .ops.step.args import checked

_PACKAGES = ("triton", "kernels", "huggingface_hub", "transformers")


def report(
    *,
    B: int = 1,
    S: int = 2048,
    H: int = 32,
    P: int = 64,
    N: int = 128,
    R: int = 4,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str | int | None = None,
    file: TextIO | None = None,
) -> None:
    """Print the variant, the versions, the device, and which backend a scan of this shape gets, and why.

    `B`, `S`, `H`, `P`, `N` and `R` are `forward`'s sizes, and `dtype` is v's. `step`'s answer is for a state that
    `State.zeros` made. Mamba-2's scan chooses as R = 1 does. `device` defaults to the current GPU, or else the CPU, and
    `file` to standard output. No scan is run.
    """
    sizes = {"B": B, "S": S, "H": H, "P": P, "N": N, "R": R}
    for name, size in sizes.items():
        check_count(name, size)
    if dtype not in FLOATS:
        raise TypeError(f"dtype must be one of {', '.join(map(str, FLOATS))}, got {dtype!r}")
    place = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    if place.type == "cuda" and not (torch.cuda.is_available() and (place.index or 0) < torch.cuda.device_count()):
        raise ValueError(f"device is {place}, but torch finds no such GPU")
    # Line by line, so that a GPU in a bad state does not cost the lines before its own.
    for lines in (_build(), _versions(), _device(place), _backends(sizes, dtype, place)):
        for label, text in lines:
            print(f"{label + ':':15}{text}", file=file, flush=True)


Lines = Iterator[tuple[str, str]]


def _build() -> Lines:
    metadata = build.METADATA
    yield "mamba3", f"version {metadata.get('version', 'unknown')}, build {metadata.get('id', 'unknown')}"
    yield "variant", build.FOLDER.name if __package__ == metadata.get("id") else "installed package"
    yield "folder", str(build.FOLDER)  # in the Hub's cache it names the commit
    yield "CUDA kernels", "loaded" if compiled.OPS else f"not loaded: {compiled.ABSENT}"
    if build.ARCHS:
        yield "GPUs admitted", ", ".join(build.ARCHS)


def _versions() -> Lines:
    yield "python", f"{platform.python_version()} on {platform.platform()}"
    toolkit = f"CUDA {torch.version.cuda}" if torch.version.cuda else torch.version.hip and f"ROCm {torch.version.hip}"
    yield "torch", f"{torch.__version__} for {toolkit}" if toolkit else torch.__version__
    yield "packages", ", ".join(f"{name} {_installed(name)}" for name in _PACKAGES)


def _installed(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "absent"


def _device(device: torch.device) -> Lines:
    if device.type != "cuda":
        yield "device", str(device)
        return
    driver = Path("/proc/driver/nvidia/version")
    if driver.is_file():
        yield "driver", " ".join(driver.read_text().partition("\n")[0].split())
    gpu = torch.cuda.get_device_properties(device)
    details = f"capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    yield "device", f"{device}, {gpu.name}, {details} ({torch.cuda.device_count()} visible)"


def _backends(sizes: dict[str, int], dtype: torch.dtype, device: torch.device) -> Lines:
    yield "shape", ", ".join([*(f"{name} = {size}" for name, size in sizes.items()), str(dtype)])
    for name, refusal in (("forward", _forward_refusal), ("step", _step_refusal)):
        reason = compiled.unavailable(device) or refusal(dtype, device, **sizes)
        yield name, f"portable: {reason}" if reason else "cuda: the compiled kernels serve this device, dtype and shape"
    reason = jit.unavailable(device)
    yield "companions", f"PyTorch: {reason}" if reason else "Triton, for mhc, det and the stages of ssd"


def _forward_refusal(
    dtype: torch.dtype, device: torch.device, B: int, S: int, H: int, P: int, N: int, R: int
) -> str | None:
    one = torch.empty((), dtype=dtype, device=device)
    q, v = one.expand(B, S, R, 1, N), one.expand(B, S, H, P)
    return scan_kernels.refusal(record((q, q, v, *[None] * 12), None, None, "half", 0, None))


def _step_refusal(dtype: torch.dtype, device: torch.device, P: int, N: int, R: int, **others: int) -> str | None:
    """One head of one sequence stands for all."""
    state = State.zeros(1, H=1, P=P, N=N, R=R, Na=N // 2, dtype=dtype, device=device)
    q, bias, scalar = state.k, state.k.view(1, R, N), state.v[..., 0]
    tensors = (q, q, state.v, bias, bias, None, None, state.angle, scalar, scalar, scalar, None, None, None, None)
    return step_kernels.refusal(checked(tensors, state, None, "half", 0))
