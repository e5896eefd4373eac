import inspect
import subprocess
import sys

import pytest

from harness import mamba3

pytestmark = pytest.mark.kernels_ci


def test_reference_takes_the_arguments_of_forward():
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(mamba3.reference.forward) == [p for p in parameters(mamba3.forward) if p[0] != "backend"]


def test_loading_the_package_imports_nothing_heavy():
    script = "import sys, kernels, torch; known = set(sys.modules); kernels.get_kernel('org/mamba3', version=1)\n"
    script += "print(*set(sys.modules) - known)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert any(name.endswith(".nn.model") for name in imported)
    assert not {"torch._dynamo", "safetensors", "triton", "transformers"} & set(imported)
