"""What the build recorded about this copy of the package."""

import json
from pathlib import Path
from typing import Any

from .. import _ops

FOLDER = Path(__file__).parents[1]
# A local build's nvcc, why it has no CUDA kernels, and its place on the Hub. kernel-builder's `_ops` has none of them.
TOOLKIT: tuple[int, int] | None = getattr(_ops, "TOOLKIT", None)
NOT_COMPILED: str | None = getattr(_ops, "NOT_COMPILED", None)
REPO_ID: str | None = getattr(_ops, "REPO_ID", None)


def _read_metadata() -> dict[str, Any]:
    try:
        return json.loads((FOLDER / "metadata.json").read_text(encoding="utf-8"))
    except FileNotFoundError:  # installed from the project that `kernel-builder create-pyproject` writes
        return {}


METADATA = _read_metadata()
ARCHS: list[str] = METADATA.get("backend", {}).get("archs") or []


def covers(archs: list[str], gpu: tuple[int, int]) -> bool:
    """Whether code for one of these, named as in metadata.json, runs on a GPU of this capability."""
    for name in archs:
        major, minor = name.removesuffix("+PTX").rstrip("af").split(".")
        target = int(major), int(minor)
        if gpu == target or (gpu > target and "a" not in name and (gpu[0] == target[0] or name.endswith("+PTX"))):
            return True
    return False
