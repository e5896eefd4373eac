import importlib.util
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import tomlkit
import torch

ROOT = Path(__file__).resolve().parents[1]
# The tests and the docs say org/mamba3 whatever build.toml's id is. LOCAL_KERNELS may name another build.
REPO_ID = tomlkit.loads((ROOT / "build.toml").read_text())["general"]["hub"]["repo-id"]
NAMED = re.search(r"/mamba3=([^:]+)", os.environ.get("LOCAL_KERNELS", ""))
os.environ["LOCAL_KERNELS"] = ":".join(f"{name}={NAMED[1] if NAMED else ROOT}" for name in (REPO_ID, "org/mamba3"))
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # before transformers or TRL is imported
sys.path.insert(0, str(ROOT / "tests/support"))  # here, because kernel-builder writes its own pyproject.toml
pytest.register_assert_rewrite("harness", "properties", "recording")

COMPLETE = (ROOT / "tests/fixtures").is_dir()  # kernel-builder copies only the Python files
collect_ignore = ["vllm_plugin"]  # `make test-vllm` runs these, in another environment
if not COMPLETE:  # these read data files as they are imported
    collect_ignore += ["nn/test_checkpoints.py", "nn/test_config.py", "nn/test_hub.py"]
if not COMPLETE or importlib.util.find_spec("transformers") is None:
    collect_ignore_glob = ["hf/*"]

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


def pytest_configure(config):
    """Here, because kernel-builder writes its own pyproject.toml."""
    config.addinivalue_line("markers", "kernels_ci: what kernel-builder runs on a GPU; under 60 s, and no data files")
    config.addinivalue_line(
        "markers", "slow: takes seconds on a CPU; `make test-all` runs it, and `make test` does not"
    )
    config.addinivalue_line("markers", "sanitizer: the kernels under compute-sanitizer; select with `-m sanitizer`")
    config.addinivalue_line("markers", "soak: every kernel 1,000 times on a GPU; select with `-m soak`")


def pytest_generate_tests(metafunc):
    """A test that takes `target` runs on each backend and dtype that this machine should serve."""
    chosen = any("target" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "target" in metafunc.fixturenames and not chosen:
        from harness import TARGETS

        metafunc.parametrize("target", TARGETS, ids=str)


@pytest.fixture(autouse=True)
def release_gpu_memory():
    """Workers share one card, so none keeps a large test's memory cached."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def emulated_ops():
    from filelock import FileLock

    from harness import mamba3

    if not COMPLETE:
        pytest.skip("the emulator's C++ is not in this copy of the tests")
    command = ["make", "-s", f"-j{os.cpu_count()}", "-f", "tests/emulator/Makefile"]
    with FileLock(ROOT / "build/.objects/emulated.lock"):  # pytest's workers share the objects
        subprocess.run([*command, f"TORCH={Path(torch.__file__).parent}"], cwd=ROOT, check=True)
    torch.ops.load_library(ROOT / "build/.objects/emulated/library.so")
    for name in mamba3._runtime.compiled.KERNELS:
        mamba3._runtime.op.complete_compiled(f"_mamba3_emulated::cuda_{name}")
    return torch.ops._mamba3_emulated


@pytest.fixture
def emulator(emulated_ops, monkeypatch):
    """backend="cuda" runs the CUDA sources on CPU tensors."""
    from harness import mamba3

    monkeypatch.setattr(mamba3._runtime.compiled, "ops", emulated_ops)
    monkeypatch.setattr(mamba3._runtime.compiled, "unavailable", lambda device: None)
    monkeypatch.setenv("EMULATED_PROCESSORS", "1")


@pytest.fixture(params=["cuda", "portable"])
def backend(request):
    """Each backend's name. Without a GPU, "cuda" is the kernels on the emulator."""
    if request.param == "cuda" and not torch.cuda.is_available():
        request.getfixturevalue("emulator")
    return request.param


@pytest.fixture
def triton_kernels():
    """The package's Triton kernels serve the test: on the GPU, or else in Triton's interpreter."""
    pytest.importorskip("triton")
    from triton_tools import interpreted

    with nullcontext() if torch.cuda.is_available() else interpreted():
        yield


@pytest.fixture(params=["triton", "pytorch"])
def form(request, monkeypatch):
    """Each form of what has both Triton kernels and PyTorch code."""
    from harness import mamba3

    if request.param == "triton":
        request.getfixturevalue("triton_kernels")
    else:
        monkeypatch.setattr(mamba3._runtime.backends, "use_triton", lambda device, user: False)
    return request.param


@pytest.fixture
def unwarned(monkeypatch):
    """What the package says once in a process is still to be said."""
    from harness import mamba3

    monkeypatch.setattr(mamba3._runtime.warnings, "_warned", set())


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture(scope="session")
def ranks():
    """ranks(n).run(function, *arguments) calls the function in n real processes of one gloo group."""
    from ranks import Ranks

    started = {}
    yield lambda size: started.setdefault(size, Ranks(size))
    for group in started.values():
        group.close()
