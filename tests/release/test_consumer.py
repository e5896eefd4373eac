"""From the Hub to a running scan, with the real clients and a stand-in for the Hub."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from harness import mamba3
from printed import reported
from stand_in_hub import Hub
from strangers import KERNELS, MAIN_JOB, ROOT, run

VARIANT = Path(mamba3.__file__).parent.name


def published(checkout):
    paths = (path for path in checkout.glob("build/torch*/**/*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(checkout).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture
def hub(tmp_path):
    with Hub("org/mamba3", "kernel") as hub:
        hub.first = hub.push("v1", published(ROOT))
        hub.run = lambda *arguments, **changes: run(tmp_path, *arguments, HF_ENDPOINT=hub.endpoint, **changes)
        yield hub


@pytest.fixture
def later(recipe, tmp_path):
    """The files of a later build, without CUDA kernels, which has the name LATER."""

    def build(version):
        root = tmp_path / "later"
        with (shutil.copytree(ROOT / "torch-ext", root / "torch-ext") / "mamba3/__init__.py").open("a") as file:
            file.write("LATER = True\n")
        recipe.plan.build(
            replace(recipe.project.Project.read(ROOT), root=root, version=version), "none", recipe.steps.Workers(1)
        )
        return published(root)

    return build


def test_get_kernel_fetches_one_variant_and_then_loads_it_offline(hub):
    hub.commits[hub.first]["build/torch-stable-abi211-rocm71-x86_64-linux/metadata.json"] = b"{}"
    script = MAIN_JOB + "import kernels; m = kernels.get_kernel('org/mamba3', version=1); main_job(m); m.report()"
    online = reported(hub.run("-c", script))
    assert online["variant"] == VARIANT
    assert online["folder"].endswith(f"snapshots/{hub.first}/build/{VARIANT}")
    assert {name.split("/")[1] for _, name in hub.files_asked} == {VARIANT}

    hub.requests.clear()
    assert reported(hub.run("-c", script, HF_HUB_OFFLINE=1)) == online
    assert hub.requests == []


def test_each_torch_chooses_among_kernel_builders_variants(hub):
    names = ("cpu", "cu126", "cu130", "cu132", "rocm71", "rocm72")
    hub.push("v1", {f"build/torch-stable-abi211-{name}-x86_64-linux/metadata.json": b"{}" for name in names})
    chosen = {"cpu": "cpu", "12.6": "cu126", "12.8": "cu126", "13.0": "cu130", "13.2": "cu132", "rocm": "rocm72"}
    script = f"""
import json, platform, kernels, torch
platform.machine = lambda: "x86_64"
best = {{}}
for kind in {list(chosen)}:
    torch.version.cuda, torch.version.hip = {{"cpu": (None, None), "rocm": (None, "7.2.0")}}.get(kind, (kind, None))
    first = kernels.get_kernel_variants("org/mamba3", version=1)[0]
    best[kind] = isinstance(first, kernels.VariantAccepted) and first.variant.variant_str.split("-")[3]
print(json.dumps(best))
"""
    assert json.loads(hub.run("-c", script)) == chosen


@pytest.mark.slow
def test_a_lock_holds_its_commit_after_v1_moves(hub, later, tmp_path):
    project = shutil.copytree(ROOT / "examples/downstream", tmp_path / "downstream")
    for path in (project / "app.py", project / "pyproject.toml"):
        path.write_text(re.sub(r'"[\w.-]+/mamba3"', f'"{hub.repo_id}"', path.read_text()))
    hub.run(*KERNELS, "lock", project)
    assert hub.first in (project / "kernels.lock").read_text()

    moved = hub.push("v1", later(1))
    lines = reported(hub.run(project / "app.py"))
    assert f"snapshots/{hub.first}/" in lines["folder"]
    before, after = map(float, lines["loss"].split(" -> "))
    assert after < 0.9 * before

    hub.run(*KERNELS, "lock", project)
    hub.run(*KERNELS, "download", project)
    assert f"snapshots/{moved}/" in reported(hub.run(project / "app.py", HF_HUB_OFFLINE=1))["folder"]


@pytest.mark.slow
def test_two_versions_share_a_process_and_a_publisher_needs_trust(hub, later):
    hub.push("v2", later(2))
    hub.trusted = False
    script = f"""{MAIN_JOB}
import kernels
try:
    kernels.get_kernel("org/mamba3", version=1)
except ValueError as error:
    print(error)
one, two = (kernels.get_kernel("org/mamba3", version=v, trust_remote_code=True) for v in (1, 2))
assert two.LATER and not hasattr(one, "LATER") and not set(one.FAKE_OPS) & set(two.FAKE_OPS)
first = main_job(one)
assert torch.equal(main_job(two, "portable"), main_job(one, "portable")) and torch.equal(main_job(one), first)
assert kernels.get_kernel("org/mamba3", revision="{hub.first}", trust_remote_code=True) is one
"""
    assert "not from a trusted publisher" in hub.run("-c", script)
