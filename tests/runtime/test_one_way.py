"""One file registers operators, one names torch's private parts, and no fall back comes from a caught error."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from harness import mamba3

PACKAGE = Path(__file__).parents[2] / "torch-ext/mamba3"
torch_compat = mamba3._runtime.torch_compat


def torch_names(source):
    """Every dotted name under torch that this source imports or reads."""
    nodes, aliases = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            aliases |= {x.asname or x.name: x.name for x in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            aliases |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}
    read = [ast.unparse(node).split(".") for node in nodes if isinstance(node, ast.Attribute)]
    names = [*aliases.values(), *(".".join([aliases.get(first, ""), *rest]) for first, *rest in read)]
    return {name for name in names if name.partition(".")[0] == "torch"}


def is_private(name):
    return any(part.startswith("_") and not part.endswith("__") for part in name.split("."))


def catches_runtime_errors(source):
    """Whether a handler takes a RuntimeError, and goes on."""
    return any(
        isinstance(node, ast.ExceptHandler)
        and "RuntimeError" in ast.unparse(node.type)
        and not any(isinstance(x, ast.Raise) for x in ast.walk(node))
        for node in ast.walk(ast.parse(source))
    )


def files_where(found):
    return sorted(str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py") if found(path.read_bytes()))


def test_one_file_registers_operators():
    assert files_where(lambda x: any(n.startswith("torch.library") for n in torch_names(x))) == ["_runtime/op.py"]


def test_one_file_names_torchs_private_parts():
    assert files_where(lambda x: any(map(is_private, torch_names(x)))) == ["_runtime/torch_compat.py"]


def test_no_path_is_chosen_by_a_caught_error():
    assert files_where(catches_runtime_errors) == []


def test_breaches_are_found():
    for source in ("import torch\ntorch._C.f()", "from torch.utils import _pytree", "from torch import nn as n\nn._x"):
        assert any(map(is_private, torch_names(source)))
    assert catches_runtime_errors("try: f()\nexcept (OSError, RuntimeError): g()")


def test_this_torch_has_every_private_name():
    on_gpu_only = [name for name, (path, _) in torch_compat._PRIVATE.items() if "_cuda_" in path]
    names = torch_compat._PRIVATE.keys() - (() if torch.version.cuda else on_gpu_only)
    assert [reason for name in names if (reason := torch_compat.missing(name))] == []


@pytest.mark.kernels_ci
def test_a_missing_name_costs_only_its_feature():
    script = """
import kernels, pytest, torch
del torch._C._storage_address, torch._C._len_torch_dispatch_stack
mamba3 = kernels.get_kernel("org/mamba3", version=1)
with pytest.warns(UserWarning, match="slower path: the eager shortcut needs torch._C._len_torch_dispatch_stack"):
    mamba3.Mamba3(32, d_state=16, headdim=16)(torch.ones(1, 3, 32)).sum().backward()
with pytest.raises(RuntimeError, match="mamba3.graphs needs torch._C._storage_address, which torch .* lacks"):
    mamba3.graphs.layout.overlaps([torch.ones(1)])
"""
    subprocess.run([sys.executable, "-c", script], check=True)
