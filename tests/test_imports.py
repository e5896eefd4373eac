"""What the package's sources may import, and from where."""

import ast
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

PACKAGE = Path(__file__).parents[1] / "torch-ext/mamba3"

# What each part may import, besides itself and `_runtime`.
BELOW = {
    "layers": {"nn", "distributed", "ssd", "ops"},
    "hf": {"nn", "layers", "ops"},
    "vllm": {"nn", "ops"},
    "diagnosis": {"ops"},
    "nn": {"distributed", "ssd", "ops", "graphs", "mhc"},
    "distributed": {"ops"},
    "ssd": {"ops"},
    "mhc": {"ops"},
    "det": {"ops"},
    "graphs": set(),
    "ops": {"distributed"},
    "_runtime": set(),
}


class Import(NamedTuple):
    source: tuple  # the importing file's path in the package, without its suffix
    target: tuple  # the dotted name; from the package's top if it is relative
    relative: bool
    lazy: bool  # inside a function

    def __repr__(self):
        return f"{'/'.join(self.source)}.py imports {'.'.join(self.target)}"


def imports_under(node, source, lazy=False):
    if isinstance(node, ast.Import):
        yield from (Import(source, tuple(alias.name.split(".")), False, lazy) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level <= len(source), f"{source} reaches out of the package"
        module = (*source[: -node.level], *(node.module.split(".") if node.module else ()))
        yield from (Import(source, (*module, alias.name), node.level > 0, lazy) for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imports_under(child, source, lazy or isinstance(node, ast.FunctionDef))


@pytest.fixture(scope="module")
def imports():
    found = []
    for path in PACKAGE.rglob("*.py"):
        found += imports_under(ast.parse(path.read_bytes()), path.relative_to(PACKAGE).with_suffix("").parts)
    assert {x.source[0] for x in found if len(x.source) > 1} == BELOW.keys() - {"layers", "diagnosis"}
    return found


def test_imports_point_one_way(imports):
    def allowed(source, target):
        return source in (target, "__init__") or target in ("_ops", "_runtime", *BELOW[source])

    assert [x for x in imports if x.relative and not allowed(x.source[0], x.target[0])] == []


def test_the_package_imports_itself_relatively(imports):
    """Each build is loaded under a name of its own."""
    assert [x for x in imports if not x.relative and x.target[0] == PACKAGE.name] == []


def test_loading_needs_only_the_standard_library_and_torch(imports):
    known = {*sys.stdlib_module_names, "torch"}
    foreign = [x for x in imports if not (x.relative or x.lazy or x.target[0] in known)]
    foreign = [x for x in foreign if not (x.source[0] == "hf" and x.target[0] in ("transformers", "kernels"))]
    foreign = [x for x in foreign if not (x.source[0] == "vllm" and x.target[0] in ("transformers", "vllm"))]
    assert [x for x in foreign if not (x.target[0] == "triton" and "kernels" in x.source)] == []
    assert [x for x in imports if x.relative and x.target[0] in ("hf", "vllm") and x.source[0] != x.target[0]] == []


def test_triton_kernels_are_imported_lazily(imports):
    entering = [x for x in imports if x.relative and "kernels" in x.target and "kernels" not in x.source]
    assert entering and [x for x in entering if not x.lazy] == []
