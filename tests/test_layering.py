"""Imports form no circle, and the layers reach an operator through its api. Imports for types count, and lazy ones."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "torch-ext/mamba3"


def import_graph(package):
    """The modules of the package that each of them names in a relative import."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in package.rglob("*.py")
    }

    modules = {*paths, f"{package.name}._ops"}  # which the build writes

    def targets(name, path):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                parent = name if path.stem == "__init__" else name.rpartition(".")[0]
                source = resolve_name("." * node.level + (node.module or ""), parent)
                yield from (f"{source}.{x.name}" if f"{source}.{x.name}" in modules else source for x in node.names)

    return {name: set(targets(name, path)) for name, path in paths.items()}


def past_an_api(graph):
    """An operator of one file is its own api."""
    folders = {name.rpartition(".")[0] for name in graph}
    return [
        f"{name} imports {target}"
        for name, targets in graph.items()
        for target in targets
        if name.split(".")[1:2] == ["nn"] and (parts := target.split("."))[1:2] == ["ops"]
        if target in folders or parts[3:] not in ([], ["api"])
    ]


def test_imports_form_no_circle():
    TopologicalSorter(import_graph(PACKAGE)).prepare()


def test_the_layers_use_only_the_operators_api():
    graph = import_graph(PACKAGE)
    assert "mamba3.ops.scan.api" in graph["mamba3.nn.functional"]
    assert past_an_api(graph) == []


def test_breaches_are_found(tmp_path):
    sources = {
        "nn/model.py": "from . import saving\nfrom ..ops import loss, scan\nfrom ..ops.scan.api import forward",
        "nn/saving.py": "if TYPE_CHECKING:\n    from .model import Model\ndef f():\n    from ..ops.scan import cuda",
        **dict.fromkeys(["ops/loss.py", "ops/scan/__init__.py", "ops/scan/api.py", "ops/scan/cuda.py"], ""),
    }
    for name, text in sources.items():
        (tmp_path / "p" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "p" / name).write_text(text)
    graph = import_graph(tmp_path / "p")
    assert sorted(past_an_api(graph)) == ["p.nn.model imports p.ops.scan", "p.nn.saving imports p.ops.scan.cuda"]
    with pytest.raises(CycleError):
        TopologicalSorter(graph).prepare()
