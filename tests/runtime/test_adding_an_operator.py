"""The manual's example, added to a copy of the package as the manual says, and the runtime's options beside it."""

import importlib.util
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad, gradcheck

import pages
from harness import mamba3
from recording import opcheck


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    """Once a process, since its operators stay registered. Under xdist a module's fixture may be made again."""
    folder = tmp_path_factory.mktemp("package") / "extended"
    shutil.copytree(Path(mamba3.__file__).parent, folder, ignore=shutil.ignore_patterns("*.so"))
    (folder / "_ops.py").write_text(
        "import torch\n"
        "ops = torch.ops._mamba3_extended\n"
        "def add_op_namespace_prefix(name): return f'_mamba3_extended::{name}'\n"
    )
    (example,) = pages.python_blocks(pages.ROOT / "docs/internals/adding-an-operator.md")
    (folder / "ops/gate.py").write_text(example.code)
    listing = folder / "ops/__init__.py"
    listing.write_text(listing.read_text().replace("_MODULES = (", '_MODULES = ("gate",'))
    spec = importlib.util.spec_from_file_location("mamba3_extended", folder / "__init__.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True) for shape in shapes]


def compiled(function):
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


def test_the_example_is_listed(package):
    added = {x.partition("::")[2] for x in package.FAKE_OPS} - {x.partition("::")[2] for x in mamba3.FAKE_OPS}
    assert added == {"gate", "gate_backward"}


@pytest.mark.parametrize("way", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_the_example_and_its_gradients(package, way, fresh_compiler):
    gate, (x, z, bias) = way(package.ops.gate.gate), leaves((2, 3, 5), (2, 3, 5), (5,))
    assert torch.equal(gate(x, z, bias), x * torch.sigmoid(z + bias))
    assert gradcheck(gate, (x, z, bias), fast_mode=True) and gradcheck(gate, (x, z), fast_mode=True)


def test_the_example_exports_and_passes_opcheck(package):
    class Model(torch.nn.Module):
        def forward(self, x, z):
            return package.ops.gate.gate(x, z)

    x, z = leaves((3, 5), (3, 5))
    assert torch.equal(torch.export.export(Model(), (x, z), strict=True).module()(x, z), x * torch.sigmoid(z))
    opcheck(torch.ops._mamba3_extended.gate.default, (x, z, None), True)
    opcheck(torch.ops._mamba3_extended.gate_backward.default, (x, z, None, x), False)


def test_the_example_refuses_other_derivatives(package):
    gate, (x, z) = package.ops.gate.gate, leaves((3, 5), (3, 5))
    (dx,) = torch.autograd.grad(gate(x, z).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="gate has no double backward"):
        dx.sum().backward()
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="gate has no forward-mode derivative"):
        gate(x, forward_ad.make_dual(z, x))


class Pair(NamedTuple):
    first: Tensor
    second: Tensor


@pytest.fixture(scope="session")
def multiples(package):
    """Records and absent values among the results, and a gradient that is a plain function."""
    Results = tuple[Tensor, Pair | None, Tensor]

    def run(x: Tensor, both: bool) -> Results:
        return 2 * x, Pair(3 * x, 4 * x) if both else None, x + 1

    def gradient(shape: torch.Size, dtwice: Tensor, dpair: Pair | None, needs_x: bool) -> dict:
        assert needs_x and dtwice.shape == shape
        return {"x": 2 * dtwice + sum(k * x for k, x in zip((3, 4), dpair or (), strict=False) if x is not None)}

    operator = package._runtime.op.Operator("multiples", run, fake=run, results=("twice", "pair", "kept"))
    operator.differentiate(gradient, keep=lambda x, *others: {"shape": x.shape})
    return operator


@pytest.mark.parametrize("way", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_absent_and_unused_results(multiples, way, fresh_compiler):
    (x,), call = leaves((3,)), way(lambda x, both: multiples(x, both=both))
    twice, pair, kept = call(x, False)
    assert pair is None and not kept.requires_grad and torch.autograd.grad(twice.sum(), x)[0].tolist() == [2] * 3
    _, pair, _ = call(x, True)
    assert torch.autograd.grad(pair.second.sum(), x)[0].tolist() == [4] * 3


def test_a_gradient_that_asks_for_an_unknown_name(multiples):
    def gradient(y: Tensor) -> dict: ...

    with pytest.raises(TypeError, match=r"asks for \['y'\]"):
        multiples.differentiate(gradient)


def test_a_mutation_is_seen_by_autograd_and_the_compiler(package, fresh_compiler):
    @package._runtime.op.operator("overwrite", fake=lambda pair, x: None, mutates=("pair",))
    def overwrite(pair: Pair, x: Tensor) -> None:
        for field in pair:
            field.data.copy_(x)  # unseen, like a kernel's writes

    (x,), pair = leaves((3,)), Pair(torch.zeros(3), torch.zeros(3))
    loss = (pair.second * x).sum()
    overwrite(pair, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    compiled(lambda pair, x: overwrite(pair, 2 * x))(pair, x)
    assert torch.equal(pair.second, 2 * x.float()) and not pair.second.requires_grad
