"""Programs run as a user's are: in another process, outside the checkout, and with no compiler to find."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KERNELS = ["-c", "from importlib.metadata import entry_points as e; e(group='console_scripts')['kernels'].load()()"]

# Defines main_job(package): the scan with a gradient against its reference, then a step. A GPU must use its kernels.
MAIN_JOB = """
import torch

def main_job(mamba3, backend="cuda" if torch.cuda.is_available() else "portable"):
    torch.manual_seed(0)
    B, S, H, G, P, N, R, Na = 1, 24, 2, 1, 64, 32, 2, 8
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        q, k = torch.randn(2, B, S, R, G, N, dtype=torch.bfloat16)
        v = torch.randn(B, S, H, P, dtype=torch.bfloat16, requires_grad=True)
        bias, mimo = torch.randn(H, R, N), torch.randn(H, R, P)
        angles, dt = torch.randn(B, S, H, Na), torch.rand(B, H, S)
    inputs = q, k, v, bias, bias, mimo, mimo, angles, -dt, dt, dt
    y, state = mamba3.forward(*inputs, return_state=True, backend=backend)
    true_y = mamba3.reference.forward(*(x.double() for x in inputs))
    for got, true in ((y, true_y), (torch.autograd.grad(y.sum(), v)[0], torch.autograd.grad(true_y.sum(), v)[0])):
        assert (got.double() - true).norm() < 0.01 * true.double().norm()
    token = q[:, 0], k[:, 0], v[:, 0], bias, bias, mimo, mimo, angles[:, 0], -dt[..., 0], dt[..., 0], dt[..., 0]
    assert mamba3.step(*token, mamba3.State(*(x.detach() for x in state)), backend=backend).isfinite().all()
    return y.detach()
"""


def environment(home, **changes):
    """None of this machine's settings for the Hub or the compilers. A change to None removes a variable."""
    ours = ("HF_", "HUGGINGFACE_", "KERNELS_", "LOCAL_KERNELS", "CUDA_HOME", "NVCC", "CC", "CXX", "PYTHONWARNINGS")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    fresh = {"PATH": str(home / "no-programs"), "HF_HOME": str(home / "hf"), "no_proxy": "127.0.0.1"}
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    return {name: str(value) for name, value in (kept | fresh | quiet | changes).items() if value is not None}


def run(home, *arguments, python=sys.executable, **changes):
    """What Python prints for these arguments."""
    command = [python, *map(str, arguments)]
    result = subprocess.run(command, cwd=home, env=environment(home, **changes), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def compiled_variant():
    return next((path.parent for path in (ROOT / "build").glob("torch*-cu*/*.so")), None)
