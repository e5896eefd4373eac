"""The kernels under compute-sanitizer. Select with `-m sanitizer`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import needs_gpu

pytestmark = [pytest.mark.sanitizer, needs_gpu]


@pytest.mark.parametrize(
    "tool, clean",
    [("memcheck", "ERROR SUMMARY: 0 errors"), ("racecheck", "(0 errors, 0 warnings)")],
    ids=["mem", "race"],
)
def test_clean_on_ragged_shapes(tool, clean):
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit / "bin")
    assert sanitizer, "compute-sanitizer is neither on PATH nor in $CUDA_HOME/bin"
    command = [sanitizer, "--tool", tool, "--error-exitcode", "1", "--print-limit", "20", "--kernel-name", "kns=mamba3"]
    if tool == "racecheck":  # it reports every hand-over at which one lane arrives for its warp: see hopper.md
        command += ["--kernel-name-exclude", "kns=sm90"]
    result = subprocess.run(
        [*command, sys.executable, str(Path(__file__).parent / "support/ragged.py")],
        # With torch's cache off, each tensor is an allocation of its own, and an overrun leaves it.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode != 0 or "ran every case" not in result.stdout or clean not in result.stdout:
        pytest.fail(f"{tool} exited with {result.returncode}:\n{result.stdout}", pytrace=False)
