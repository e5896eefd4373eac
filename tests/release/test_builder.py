"""What kernel-builder needs of build.toml, the tests and the Hub's page."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import tomlkit
from kernels._internals.variants import parse_variant
from kernels._rust import Backend, Build

from harness import GPU, mamba3
from strangers import KERNELS, ROOT, run

CONFIG = tomlkit.loads((ROOT / "build.toml").read_text()).unwrap()
REPO_ID = CONFIG["general"]["hub"]["repo-id"]
SOURCES = {name for section in (CONFIG["torch"], *CONFIG["kernel"].values()) for name in section["src"]}


def test_the_builders_parser_accepts_build_toml(tmp_path):
    assert set(Build.open(ROOT).general.backends) == {Backend.CPU, Backend.CUDA, Backend.ROCm}
    (tmp_path / "build.toml").write_text((ROOT / "build.toml").read_text().replace("cuda-flags", "nvcc-flags"))
    with pytest.raises(ValueError):
        Build.open(tmp_path)


def test_build_toml_lists_every_native_source_and_no_other():
    """The builder copies these alone, headers too."""
    paths = (path for folder in ("kernel-src", "torch-ext") for path in (ROOT / folder).rglob("*"))
    native = {".cu", ".cuh", ".cpp", ".cc", ".h", ".hpp"}
    assert {path.relative_to(ROOT).as_posix() for path in paths if path.suffix in native} == SOURCES


def test_every_backend_has_a_kernel_section():
    languages = {kernel["language"] for kernel in CONFIG["kernel"].values()}
    assert languages == {f"cpp-{backend}" for backend in CONFIG["general"]["backends"]}


@pytest.mark.slow
def test_kernels_ci_runs_from_the_builders_copy_under_another_organisation(tmp_path):
    """That copy has no data files and no scripts, and its Python has only torch's and flake.nix's packages."""
    python = (path.relative_to(ROOT) for folder in ("torch-ext", "tests") for path in (ROOT / folder).rglob("*.py"))
    for name in (*python, *SOURCES):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "build.toml").write_text((ROOT / "build.toml").read_text().replace(REPO_ID, "another/mamba3"))
    added = re.findall(r"packages\.(\w+)", (ROOT / "flake.nix").read_text())
    absent = {"matplotlib", "numpy", "safetensors", "transformers", "triton"} - {*added, *["triton"] * GPU}
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); sys.exit(pytest.main())"
    arguments = "tests", "-q", "-m", "kernels_ci", "-p", "no:cacheprovider"
    path = os.pathsep.join([str(Path(mamba3.__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    runner = {"LOCAL_KERNELS": f"another/mamba3={ROOT}/build", "PYTHONPATH": path, "PATH": os.environ["PATH"]}
    output = run(tmp_path, "-c", script, *arguments, **runner, HF_HUB_OFFLINE=1)
    assert re.search(r"^\d+ passed", output, re.MULTILINE)


def test_the_workflow_tests_each_variant_in_either_form_of_name(recipe, tmp_path):
    torches = {
        "torch-stable-abi211-cpu-x86_64-linux": ("cpu", "3.12"),
        "torch-stable-abi211-cu126-x86_64-linux": ("cu126", "3.12"),
        "torch-stable-abi211-rocm72-x86_64-linux": None,
        "torch-stable-abi-2.11-cpu-cpython-3.9-abi3-x86_64-linux": ("cpu", "3.12"),
        "torch-stable-abi-2.11-cuda-13.2-cpython-3.9-abi3-x86_64-linux": ("cu132", "3.12"),
        "torch-stable-abi-2.11-cuda-13.4-cpython-3.15-abi3t-x86_64-linux": ("cu134", "3.15"),
        "torch-stable-abi-2.11-rocm-10.0-cpython-3.9-abi3-x86_64-linux": None,
    }
    for name in torches:
        assert parse_variant(name).variant_str == name
        (tmp_path / name).mkdir()
    rows = {row["variant"]: (row["torch"], row["python"]) for row in recipe.matrix.rows(tmp_path)}
    assert rows == {name: torch for name, torch in torches.items() if torch}

    (tmp_path / "torch-stable-abi-2.11-cuda_14-x86_64-linux").mkdir()
    with pytest.raises(SystemExit, match="cuda_14"):
        recipe.matrix.rows(tmp_path)
    (tmp_path / "few/torch-cpu").mkdir(parents=True)
    with pytest.raises(SystemExit, match="no variant for CUDA"):
        recipe.matrix.rows(tmp_path / "few")


@pytest.mark.slow
def test_kernels_benchmark_runs_the_one_file_that_is_uploaded(tmp_path):
    (tmp_path / "kernel/benchmarks").mkdir(parents=True)
    (tmp_path / "kernel/build").symlink_to(ROOT / "build")
    for path in ROOT.glob("benchmarks/benchmark*.py"):
        shutil.copy(path, tmp_path / "kernel/benchmarks")
    run(tmp_path, *KERNELS, "benchmark", "./kernel", "--iterations", 2, "--warmup", 1, "--output", "results.json")
    verified = {
        x["workload"]: x.get("verified") for x in json.loads((tmp_path / "results.json").read_text())["results"]
    }
    assert verified == {f"{x}.{way}": way == "forward" or None for x in ("Mimo", "Siso") for way in ("forward", "both")}


def test_only_build_toml_names_the_organisation():
    """Elsewhere in the tree `org/mamba3` is an alias for a local build, or stands in for the reader's id."""
    patterns = (".github/**/*.yml", "CARD.md", "flake.nix", "pyproject.toml", "scripts/**/*.py", "torch-ext/**/*.py")
    paths = [path for pattern in patterns for path in ROOT.glob(pattern)]
    assert {ROOT / "CARD.md", ROOT / ".github/workflows/release.yml"} < set(paths)
    assert [path for path in paths if re.search(rf"{REPO_ID}|org/mamba3", path.read_text())] == []


def test_the_card_uses_only_names_that_the_builder_fills_in():
    from jinja2 import Environment, StrictUndefined

    given = {"repo_id": "another/mamba3", "version": 1, "license": "apache-2.0", "source": None}
    card = Environment(undefined=StrictUndefined, trim_blocks=True).from_string((ROOT / "CARD.md").read_text())
    assert card.render(given).startswith("---\nlibrary_name: kernels\nlicense: apache-2.0\n")
    assert 'get_kernel("another/mamba3", version=1' in card.render(given)
