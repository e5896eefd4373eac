"""These tests run vLLM's real engine on the CPU, in the environment that `make test-vllm` makes.

With VLLM_TARGET_DEVICE=cuda and a whole installation, only the tests of CUDA graphs and of the server run.
"""

import os
import sys
from pathlib import Path

import pytest

# Before anything imports vLLM, which would report its use, and aim a socket at a public address to learn its own.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_DO_NOT_TRACK="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
)
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # a process more would import everything again
GPU_ONLY = "test_vllm_graphs.py"
ON_GPU = (GPU_ONLY, "test_vllm_server.py")
if os.environ.get("VLLM_TARGET_DEVICE") == "cuda":
    collect_ignore = [path.name for path in Path(__file__).parent.glob("test_*.py") if path.name not in ON_GPU]
else:
    collect_ignore = [GPU_ONLY]
    os.environ.update(
        VLLM_TARGET_DEVICE="cpu",
        TRITON_INTERPRET="1",
        CUDA_VISIBLE_DEVICES="",  # with which vLLM accepts a Triton that has no GPU
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        OMP_NUM_THREADS="1",
        VLLM_CACHE_ROOT=str(Path(sys.prefix, "cache")),
        PYTHONPATH=str(Path(__file__).parent),  # for cpu_worker, in vLLM's own processes
    )
pytest.register_assert_rewrite("engines")
