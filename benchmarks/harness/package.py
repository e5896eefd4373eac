"""The package in build/, and the device and stream on which it is measured."""

import functools
import os
import tomllib
from pathlib import Path
from types import ModuleType

import torch

ROOT = Path(__file__).resolve().parents[2]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

if DEVICE.type == "cuda":
    # The default stream cannot be captured, and autograd ties a leaf to the stream that first used it.
    torch.cuda.set_stream(torch.cuda.Stream())


@functools.cache
def load_package() -> ModuleType:
    from kernels import get_kernel  # imported here so that `tasks.start` times it

    general = tomllib.loads((ROOT / "build.toml").read_text(encoding="utf-8"))["general"]
    os.environ.setdefault("LOCAL_KERNELS", f"{general['hub']['repo-id']}={ROOT}")
    return get_kernel(general["hub"]["repo-id"], version=general["version"])
