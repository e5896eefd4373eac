"""Each way to install with pip, into a fresh environment outside the checkout."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from email import message_from_bytes

import pytest
from packaging.requirements import Requirement

from harness import GPU
from printed import reported
from strangers import MAIN_JOB, ROOT, compiled_variant, environment, run

ALONE = f"""{MAIN_JOB}
import importlib.util, sys, mamba3
assert mamba3.__file__.startswith(sys.prefix) and not any(map(importlib.util.find_spec, ("triton", "kernels", "numpy")))
main_job(mamba3, sys.argv[1])
mamba3.report()
"""
BESIDE_THE_HUB = f"""{MAIN_JOB}
import sys, kernels
sys.path.insert(0, sys.argv[1])
import mamba3
hub = kernels.get_kernel("org/mamba3", version=1)
assert not set(hub.FAKE_OPS) & set(mamba3.FAKE_OPS) and all(x.startswith("_mamba3_wheel_") for x in mamba3.FAKE_OPS)
assert torch.equal(main_job(hub), main_job(mamba3)) and torch.equal(main_job(mamba3), main_job(hub))
"""


def link_with_requirements(name, extras, site, seen):
    """Install a distribution of this environment, and all that it needs but triton, as links."""
    if name == "triton" or (name, extras) in seen:
        return
    seen.add((name, extras))
    distribution = importlib.metadata.distribution(name)
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (site / top).is_symlink():
            (site / top).symlink_to(distribution.locate_file(top))
    for needed in map(Requirement, distribution.requires or ()):
        if needed.marker is None or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            link_with_requirements(needed.name, frozenset(needed.extras), site, seen)


class Environment:
    """A new virtual environment that has torch alone."""

    def __init__(self, home):
        venv.create(home / "env", symlinks=True)
        self.home, self.python = home, home / "env/bin/python"
        (self.site,) = home.glob("env/lib/python*/site-packages")
        link_with_requirements("torch", frozenset(), self.site, set())

    def pip(self, *arguments, **changes):
        command = [sys.executable, "-m", "pip", "--python", self.python, *arguments, "--no-index", "--no-deps"]
        compilers = {name: os.environ.get(name) for name in ("PATH", "NVCC", "CUDA_HOME", "CXX")}
        env = environment(self.home, PYTHONPATH=None, PIP_NO_CACHE_DIR=1, **compilers | changes)
        result = subprocess.run(command, cwd=self.home, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def report(self, backend):
        return reported(run(self.home, "-c", ALONE, backend, python=self.python, PYTHONPATH=None))


@pytest.fixture
def fresh(tmp_path):
    return Environment(tmp_path)


@pytest.fixture
def hooks(recipe, monkeypatch):
    monkeypatch.chdir(ROOT)
    return recipe.wheel


@pytest.mark.slow
@pytest.mark.parametrize("source", ["folder", "git"])
def test_without_nvcc_the_package_runs_and_says_so(fresh, hooks, tmp_path, source):
    """The repository holds the source distribution's files, so this shows too that they are enough."""
    if source == "git":
        if shutil.which("git") is None:
            pytest.skip("needs git")
        subprocess.run(["tar", "xzf", hooks.build_sdist(tmp_path)], cwd=tmp_path, check=True)
        git = ["git", "-C", tmp_path / "mamba3-1.0", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "all"]):
            subprocess.run([*git, *arguments], check=True)
    place = ROOT if source == "folder" else f"git+{(tmp_path / 'mamba3-1.0').as_uri()}"
    assert "Successfully installed mamba3-1.0+portable." in fresh.pip("install", place, NVCC="/nowhere/nvcc")
    lines = fresh.report("auto")
    assert lines["variant"] == "installed package"
    assert lines["forward"].startswith("portable: this build has no CUDA kernels: /nowhere/nvcc does not run")

    if source == "git":
        with (tmp_path / "mamba3-1.0/torch-ext/mamba3/__init__.py").open("a") as file:
            file.write("LATER = True\n")
        subprocess.run([*git, "commit", "-qam", "later"], check=True)
        fresh.pip("install", place, NVCC="/nowhere/nvcc")
        assert "LATER" in (fresh.site / "mamba3/__init__.py").read_text()


@pytest.mark.slow
def test_a_wheel_has_the_kernels_and_works_beside_the_hubs_copy(fresh, recipe, tmp_path):
    """It is for the GPU, by default. Without one it is for the architectures of build/, whose objects it shares."""
    if compiled_variant() is None or shutil.which("nvcc") is None:
        pytest.skip("needs nvcc, and a build with the CUDA kernels")
    admitted = json.loads((compiled_variant() / "metadata.json").read_text())["backend"]["archs"]
    settings = [] if GPU else [f"-Carchs={name}" for name in admitted if not name.startswith("7.")]
    fresh.pip("wheel", ROOT, "--no-build-isolation", *settings, "--wheel-dir", tmp_path)
    (wheel,) = tmp_path.glob("mamba3-1.0+cu*-cp39-abi3-linux_*.whl")
    fresh.pip("install", wheel)
    assert recipe.check_binary.check(fresh.site / "mamba3")[1].startswith("sm_")
    lines = fresh.report("cuda" if GPU else "auto")
    assert lines["forward"].startswith("cuda") if GPU else lines["GPUs admitted"] == ", ".join(admitted)
    run(tmp_path, "-c", BESIDE_THE_HUB, fresh.site, LOCAL_KERNELS=f"org/mamba3={ROOT}")


def test_the_wheels_metadata(hooks, tmp_path):
    name = hooks.build_wheel(tmp_path, {"archs": "none"})
    stem = re.fullmatch(r"(mamba3-1\.0\+portable\.h[0-9a-f]{10})-py3-none-any\.whl", name)[1]
    with zipfile.ZipFile(tmp_path / name) as wheel:
        metadata = message_from_bytes(wheel.read(f"{stem}.dist-info/METADATA"))
        record = wheel.read(f"{stem}.dist-info/RECORD").decode().splitlines()
        assert [line.partition(",")[0] for line in record] == wheel.namelist()
    assert [needed for needed in metadata.get_all("Requires-Dist") if "extra" not in needed] == ["torch>=2.11"]
    assert (metadata["Requires-Python"], metadata["License-Expression"]) == (">=3.10", "Apache-2.0")


def test_the_build_asks_for_torch_only_if_it_will_compile(hooks, monkeypatch, tmp_path):
    nvcc = tmp_path / "nvcc"
    monkeypatch.setenv("NVCC", str(nvcc))
    assert hooks.get_requires_for_build_wheel() == []
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.6, V12.6.85'\n")
    nvcc.chmod(0o755)
    assert hooks.get_requires_for_build_wheel() == ["torch>=2.11"]
    assert hooks.get_requires_for_build_wheel({"archs": "none"}) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"arch": "9.0a"}, "settings are archs and jobs, got arch"),
        ({"jobs": "0"}, "jobs must be a whole number of at least 1, got '0'"),
        ({"archs": ["8.0", "9.0a"]}, "/nowhere/nvcc does not run"),
    ],
)
def test_settings_that_cannot_be_met_stop_the_build(hooks, monkeypatch, tmp_path, settings, message):
    monkeypatch.setenv("NVCC", "/nowhere/nvcc")
    with pytest.raises(SystemExit, match=message):
        hooks.build_wheel(tmp_path, settings)
    assert list(tmp_path.iterdir()) == []
