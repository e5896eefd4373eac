"""The variants in build/, and the recipe in scripts/, which is tried on a toy project."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kernels import get_local_kernel
from kernels._rust import Digest, DigestAlgorithm, Metadata

from strangers import ROOT

TOY = {
    "build.toml": """
[general]
name = "toy"
version = 1
edition = 6
license = "Apache-2.0"
backends = ["cpu", "cuda"]
cuda.minver = "12.8"

[torch]
stable-abi = "2.11"
include = ["kernel-src"]
cxx-flags = ["-fvisibility=hidden"]
src = ["torch-ext/torch_binding.cpp"]

[kernel.toy]
language = "cpp-cuda"
depends = ["torch"]
cuda-capabilities = ["8.0", "9.0a"]
cuda-flags = ["-Xcompiler=-fvisibility=hidden"]
src = ["kernel-src/answer.cu", "kernel-src/answer.h", "kernel-src/fill.cu"]

[kernel.older]
language = "cpp-cuda"
depends = ["torch"]
cuda-capabilities = ["2.0", "7.5"]
src = ["kernel-src/empty.cu"]
""",
    "kernel-src/empty.cu": "",
    "kernel-src/answer.h": "constexpr int kAnswer = 42;\nint answer();\n",
    "kernel-src/answer.cu": '#include "answer.h"\nint answer() { return kAnswer; }\n',
    "kernel-src/fill.cu": "__global__ void fill(int* x) { *x = 1; }\nvoid launch(int* x) { fill<<<1, 1>>>(x); }\n",
    "torch-ext/torch_binding.cpp": """
#include <cuda_runtime_api.h>
#include <torch/csrc/stable/library.h>
#include "answer.h"
#include "registration.h"

int64_t call() { return answer(); }
STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, m) { m.def("answer() -> int"); }
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, m) {
  m.impl("answer", TORCH_BOX(&call));
}
REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
""",
    "torch-ext/toy/__init__.py": "from ._ops import add_op_namespace_prefix, ops\n",
}


@pytest.fixture
def toy(tmp_path):
    for name, text in TOY.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.fixture
def build(recipe, toy, capsys):
    """Builds the toy, and returns what the build printed."""

    def run(archs=None, quiet=False, runnable=False):
        recipe.plan.build(recipe.project.Project.read(toy), archs, recipe.steps.Workers(2, quiet), runnable)
        return capsys.readouterr().out

    return run


@pytest.fixture
def compilers(recipe, toy):
    try:
        return recipe.toolchain.Nvcc.find(recipe.project.Project.read(toy))
    except recipe.errors.CannotCompile as reason:
        pytest.skip(str(reason))


def variants(root):
    return sorted(path.name for path in (root / "build").glob("torch*"))


def steps_run(output):
    return {Path(label).name for label in re.findall(r"^ *[\d.]+ s  (\S+)$", output, re.MULTILINE)}


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def assert_digest_holds(variant):
    recorded = Metadata.read_from_file(variant / "metadata.json").digest
    assert recorded.files == Digest.hash_variant(DigestAlgorithm.SHA256, variant).files


def test_the_built_variants_match_their_digests():
    assert "torch-cpu" in variants(ROOT)
    for name in variants(ROOT):
        assert_digest_holds(ROOT / "build" / name)


@pytest.mark.parametrize(
    ("name", "targets", "declared"),
    [
        ("9.0a", ["compute_90a,code=sm_90a"], "9.0a"),
        ("12.0+PTX", ["compute_120,code=sm_120", "compute_120,code=compute_120"], "12.0+PTX"),
        ("8.0-PTX", ["compute_80,code=compute_80"], "8.0+PTX"),
    ],
)
def test_an_architectures_flags(recipe, name, targets, declared):
    arch = recipe.archs.Arch.parse(name)
    assert (arch.flags, arch.declared) == ([f"-gencode=arch={target}" for target in targets], declared)


@pytest.fixture
def choose(recipe):
    listed = list(map(recipe.archs.Arch.parse, ["8.0+PTX", "9.0a", "10.0", "12.0"]))
    known = [(7, 5), (8, 0), (9, 0), (10, 0), (12, 0)]
    return lambda asked, gpus: " ".join(map(str, recipe.archs.choose_archs(asked, listed, known, gpus)))


@pytest.mark.parametrize(
    ("asked", "gpus", "chosen"),
    [
        (None, [], "8.0+PTX 9.0a 10.0 12.0"),
        ("all", [(9, 0)], "8.0+PTX 9.0a 10.0 12.0"),
        (None, [(9, 0), (9, 0)], "9.0a"),
        (None, [(7, 5), (8, 9), (12, 1)], "8.0+PTX 12.0"),
        (None, [(11, 0)], "8.0+PTX"),
        ("9.0a,8.0-PTX", [(10, 0)], "8.0-PTX 9.0a"),
    ],
)
def test_the_choice_of_architectures(choose, asked, gpus, chosen):
    assert choose(asked, gpus) == chosen


def test_architectures_that_cannot_be_built(recipe, choose):
    refusals = {"sm90": "'sm90' is no architecture", "7.5 9.0a": "7.5 was asked for", "14.0": "does not know 14.0"}
    for asked, message in refusals.items():
        with pytest.raises(recipe.errors.BuildError, match=message):
            choose(asked, [])
    with pytest.raises(recipe.errors.CannotCompile, match="capability 8.0 or later"):
        choose(None, [(7, 5)])


def test_a_changed_package_gets_a_new_namespace_and_loses_its_stale_files(build, toy):
    variant, extra = toy / "build/torch-cpu", toy / "torch-ext/toy/sub/extra.py"
    extra.parent.mkdir()
    extra.write_text("")
    (toy / "build/torch-stable-abi211-cu118-x86_64-linux").mkdir(parents=True)
    build("none")
    assert (variant / "sub/extra.py").exists()
    assert not any("cu118" in name for name in variants(toy))
    before = Metadata.read_from_file(variant / "metadata.json").id

    extra.unlink()
    build("none")
    assert sorted(path.name for path in variant.iterdir()) == ["__init__.py", "_ops.py", "metadata.json"]
    assert_digest_holds(variant)
    prefixed = get_local_kernel(toy, backend="cpu").add_op_namespace_prefix("op")
    assert re.fullmatch(r"_toy_cpu_\w+::op", prefixed)
    assert prefixed != f"{before}::op"


@pytest.mark.parametrize(
    ("release", "message"),
    [(None, "does not run"), ("12.4", "need 12.8"), ("12.9", "does not load"), ("13.1", "does not load")],
)
def test_a_cuda_torch_without_a_usable_nvcc_gets_a_portable_variant(recipe, build, toy, monkeypatch, release, message):
    nvcc = toy / "nvcc"
    if release is not None:
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
        nvcc.chmod(0o755)
    monkeypatch.setenv("NVCC", str(nvcc))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert message in build()
    assert variants(toy) == ["torch-cpu", "torch-cuda"]
    assert get_local_kernel(toy).add_op_namespace_prefix("op").startswith("_toy_cuda_")
    assert message in get_local_kernel(toy)._ops.NOT_COMPILED
    with pytest.raises(recipe.errors.BuildError, match=message):
        build("9.0a")


@pytest.mark.parametrize(("cuda", "expected"), [(None, ["torch-cpu"]), ("13.0", ["torch-cpu", "torch-cuda"])])
def test_without_a_gpu_the_demos_build_starts_no_compiler(recipe, build, toy, monkeypatch, cuda, expected):
    monkeypatch.setattr(recipe.plan, "local_gpus", list)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(subprocess, "Popen", None)
    assert build(quiet=True, runnable=True).splitlines() == [f"build/{name}: portable" for name in expected]
    assert variants(toy) == expected


@pytest.mark.slow
def test_that_build_keeps_compiled_kernels_until_a_source_changes(recipe, build, toy, compilers, monkeypatch):
    monkeypatch.setattr(recipe.plan, "local_gpus", list)
    edit(toy / "kernel-src/fill.cu", "*x = 1;", "int unused; *x = 1;")
    announcement, *written = build("8.0", quiet=True, runnable=True).splitlines()
    assert announcement.startswith("Compiling 4 sources") and [x.partition(":")[0][6:] for x in written] == variants(
        toy
    )
    assert "unused" in next((toy / "build/.objects").rglob("fill.cu.o.log")).read_text()

    compiled = variants(toy)
    assert steps_run(build(runnable=True)) == set() and variants(toy) == compiled
    edit(toy / "kernel-src/answer.h", "42", "43")
    assert steps_run(build(runnable=True)) == set() and not list(toy.glob("build/torch*/*.so"))


def test_only_compiling_writes_to_the_checkout(recipe, toy, compilers):
    (toy / "build").write_text("in the way, as a read-only folder would be")
    project = recipe.project.Project.read(toy)
    assert "__init__.py" in recipe.plan.for_cuda(project, "wheel", "none", recipe.steps.Workers(1)).files()
    with pytest.raises(recipe.errors.BuildError, match="the build must write to"):
        recipe.plan.for_cuda(project, "wheel", "8.0", recipe.steps.Workers(1))


def test_a_missing_source_is_named(toy):
    (toy / "kernel-src/fill.cu").unlink()
    result = subprocess.run([sys.executable, ROOT / "scripts/build.py", "--root", toy], capture_output=True, text=True)
    assert result.returncode == 1
    assert "do not exist: kernel-src/fill.cu" in result.stderr


@pytest.mark.slow
def test_the_cuda_variant_loads_and_rebuilds_only_what_changed(recipe, build, toy, compilers, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", ".".join(map(str, compilers.version)))
    (toy / "a space").symlink_to(Path(torch.__file__).parent)
    monkeypatch.setattr(torch, "__file__", str(toy / "a space/__init__.py"))
    binding = {"torch_binding.cpp", "link"}

    assert steps_run(build("8.0+PTX")) == {"answer.cu", "empty.cu", "fill.cu"} | binding
    (variant,) = (toy / "build").glob("torch-stable-abi211-cu*-linux")
    assert json.loads((variant / "metadata.json").read_text())["backend"]["archs"] == ["7.5", "8.0+PTX"]
    assert "registers" in next((toy / "build/.objects").rglob("fill.cu.o.log")).read_text()
    first = get_local_kernel(toy)
    assert compilers.version == first._ops.TOOLKIT

    os.utime(toy / "kernel-src/answer.h")
    assert steps_run(build("8.0+PTX")) == set()

    edit(toy / "torch-ext/toy/__init__.py", "\n", "  # changed\n")
    assert steps_run(build("8.0+PTX")) == binding

    edit(toy / "kernel-src/answer.h", "42", "43")
    assert steps_run(build("8.0+PTX")) == {"answer.cu"} | binding
    assert_digest_holds(variant)
    (library,) = variant.glob("*.so")
    exported = subprocess.check_output(["nm", "--dynamic", "--defined-only", "-j", library], text=True).split()
    # As under kernel-builder, the linker's marks and the standard library's templates are exported too.
    ours = [name for name in exported if not re.match(r"__bss_start$|_edata$|_end$|_Z(N|NK|TI|TS|TV)?St", name)]
    assert ours == [f"PyInit_{library.name.removesuffix('.abi3.so')}"]
    second = get_local_kernel(shutil.copytree(variant, toy / "second/build" / variant.name).parents[1])
    assert (first.ops.answer(), second.ops.answer()) == (42, 43)

    edit(toy / "kernel-src/answer.cu", "answer()", "renamed()")
    with pytest.raises(recipe.errors.BuildError, match=r"in no listed source.*\n  answer\(\)"):
        build("8.0+PTX")

    edit(toy / "kernel-src/answer.cu", "return", "retrun")
    with pytest.raises(recipe.errors.BuildError, match="did not compile"):
        build("8.0+PTX")
