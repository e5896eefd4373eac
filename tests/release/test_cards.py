"""The cards that a build serves: its binary, `get_kernel`'s check, and the way out for the others."""

import json
import platform
import shutil
import subprocess
import sys

import kernels
import pytest
import torch
from kernels._internals.variants import parse_variant

from harness import mamba3, needs_gpu
from strangers import MAIN_JOB, ROOT, compiled_variant, run

needs_kernels = pytest.mark.skipif(compiled_variant() is None, reason="needs a build with the CUDA kernels")
CARDS = [(7, 0), (7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (11, 0), (12, 0), (12, 1), (13, 0)]


@pytest.fixture
def library():
    return next(compiled_variant().glob("*.so"))


@needs_kernels
def test_no_kernel_needs_more_shared_memory_than_its_card_has(recipe, library, monkeypatch):
    checks = recipe.check_binary
    static, asked = checks.static_bytes(library), checks.dynamic_bytes(library)
    if not static:
        pytest.skip("this build has PTX alone")
    assert len(checks.check(compiled_variant())) > len(static)
    assert {name for name in next(iter(static.values())) if "gradients_kernel<mamba3::Config" in name} < set(asked)
    assert 64 * 1024 < max(size for name, size in asked.items() if checks.HOPPER_ONLY not in name) <= 99 * 1024

    monkeypatch.setattr(checks, "CARD_KIB", dict.fromkeys(checks.CARD_KIB, 64))
    with pytest.raises(checks.Fault, match=r"needs \d+ bytes of shared memory, and a card for sm_\w+ may have 64 KiB"):
        checks.check(compiled_variant())


@pytest.mark.parametrize("arch, listed", [("80", 0), ("120", 1024)])
def test_a_kernel_may_have_all_of_its_cards_shared_memory_and_no_more(recipe, arch, listed):
    checks, asked = recipe.check_binary, {"kernel": 99 * 1024}
    (row,) = checks.check_shared_memory({arch: {"kernel": listed}}, asked)
    assert "99.0 of 99 KiB" in row
    with pytest.raises(checks.Fault, match="needs 101377 bytes"):
        checks.check_shared_memory({arch: {"kernel": listed + 1}}, asked)


def test_hoppers_own_kernels_count_only_there(recipe):
    checks, asked = recipe.check_binary, {"kernel": 1024, "mamba3::sm90::kernel": 228 * 1024}
    assert len(checks.check_shared_memory({"80": dict.fromkeys(asked, 0)}, asked)) == 1
    with pytest.raises(checks.Fault, match="sm90::kernel needs"):
        checks.check_shared_memory({"90a": dict.fromkeys(asked, 0)}, asked)


@pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")
def test_an_exported_static_variable_is_found(recipe, tmp_path):
    source = "namespace mamba3 { template <int> int& once() { static int x; return x; } }"
    source += "int f() { return mamba3::once<1>(); }"
    command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "a.so"]
    subprocess.run([*command, "-fvisibility=hidden"], input=source, text=True, check=True)
    recipe.check_binary.check_exports(tmp_path / "a.so")
    subprocess.run(command, input=source, text=True, check=True)
    with pytest.raises(recipe.check_binary.Fault, match="internal symbols are exported"):
        recipe.check_binary.check_exports(tmp_path / "a.so")


def test_an_architecture_that_is_named_must_be_in_the_binary(recipe):
    checks = recipe.check_binary
    checks.check_archs(["7.5", "8.0+PTX", "9.0a"], {"80", "90a"}, {"80"})
    for missing in ("9.0a+PTX", "12.0"):
        with pytest.raises(checks.Fault, match="has no such code"):
            checks.check_archs([missing], {"80", "90a"}, {"80"})


@pytest.fixture
def admits(monkeypatch):
    """Whether get_kernel would load the compiled variant in this folder on a GPU of this capability."""

    def ask(folder, capability):
        monkeypatch.setattr(torch.version, "cuda", str(parse_variant(compiled_variant().name).backend.version))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
        monkeypatch.setenv("LOCAL_KERNELS", f"org/mamba3={folder}")
        return kernels.has_kernel("org/mamba3", version=1)

    return ask


@needs_kernels
@pytest.mark.parametrize("form", ["abi211-cu{0}{1}", "abi-2.11-cuda-{0}.{1}-cpython-3.9-abi3"])
def test_either_form_of_name_is_checked_and_admitted(recipe, admits, tmp_path, monkeypatch, form):
    toolkit = parse_variant(compiled_variant().name).backend.version.release
    variant = tmp_path / f"torch-stable-{form.format(*toolkit)}-{platform.machine()}-linux"
    variant.symlink_to(compiled_variant())
    checked = []
    monkeypatch.setattr(recipe.check_binary, "check", lambda folder: checked.append(folder) or [])
    monkeypatch.setattr(sys, "argv", ["check_binary.py", str(tmp_path)])
    recipe.check_binary.main()
    assert checked == [variant] and admits(tmp_path, (7, 5))


@needs_kernels
def test_get_kernel_admits_a_t4(admits):
    assert admits(ROOT, (7, 5)) and not admits(ROOT, (6, 1))


@needs_kernels
@pytest.mark.parametrize("archs", ["7.5 8.0+PTX 9.0a 10.0 12.0", "7.5 9.0a", "8.6 10.0f 12.0+PTX"])
def test_the_package_and_get_kernel_agree_on_which_cards_have_code(admits, tmp_path, archs):
    folder = tmp_path / compiled_variant().name
    folder.mkdir()
    metadata = json.loads(shutil.copy(compiled_variant() / "metadata.json", folder / "metadata.json").read_text())
    (folder / "metadata.json").write_text(json.dumps(metadata | {"backend": {"type": "cuda", "archs": archs.split()}}))
    covered = [mamba3._runtime.build.covers(archs.split(), card) for card in CARDS]
    assert covered == [admits(tmp_path, card) for card in CARDS]


def test_the_release_covers_every_card_from_8_0_under_either_toolkit(recipe):
    listed = recipe.project.Project.read(ROOT).archs
    for newest, expected in (((12, 1), "8.0+PTX 9.0a 10.0 12.0"), ((9, 0), "8.0+PTX 9.0a")):
        archs = recipe.archs.choose_archs("all", listed, [card for card in CARDS if card <= newest], [])
        assert " ".join(map(str, archs)) == expected
        assert all(mamba3._runtime.build.covers(expected.split(), card) for card in CARDS if card >= (8, 0))


@needs_gpu
def test_a_wheel_from_a_later_toolkit_than_torchs_needs_its_driver(monkeypatch):
    refusal, major = mamba3._runtime.compiled._device_refusal.__wrapped__, int(torch.version.cuda.partition(".")[0])
    monkeypatch.setattr(torch.version, "cuda", f"{major - 1}.8")
    monkeypatch.setattr(mamba3._runtime.build, "TOOLKIT", (major, 0))
    assert refusal(torch.device("cuda")) is None
    monkeypatch.setattr(mamba3._runtime.build, "TOOLKIT", (99, 0))
    assert "needs a driver for CUDA 99" in refusal(torch.device("cuda"))


@needs_gpu
@pytest.mark.parametrize(
    ("capability", "reason"),
    [((7, 5), "need compute capability 8.0 or later, got 7.5"), ((8, 6), "has no code for compute capability 8.6")],
)
def test_a_card_without_code_gets_the_portable_backend_and_one_warning(tmp_path, capability, reason):
    """This GPU poses as that card."""
    script = f"""{MAIN_JOB}
import warnings, kernels
torch.cuda.init()
torch.cuda.get_device_capability = lambda device=None: {capability}
m = kernels.get_kernel("org/mamba3", version=1, check_arch={capability < (8, 0)})
m._runtime.build.ARCHS[:] = ["7.5", "9.0a"]
with warnings.catch_warnings(record=True) as caught, torch.profiler.profile() as profile:
    warnings.simplefilter("always")
    assert torch.equal(main_job(m, "auto"), main_job(m, "portable"))
    config = m.Mamba3Config(d_model=64, n_layer=2, vocab_size=32, d_intermediate=128, ssm_cfg={{"layer": "Mamba3"}})
    model, ids = m.Mamba3LM(config, "cuda", torch.float16), torch.ones(2, 9, dtype=torch.long, device="cuda")
    model(ids, labels=ids).loss.backward()
    assert model.generate(ids, 8).shape == (2, 17)
    x = torch.ones(1, 64, 16, dtype=torch.float16, device="cuda")
    m.ssd.rmsnorm_fn(m.ssd.causal_conv1d_fn(x, x[0, :, :4]), x[0, 0], None)
assert not [event.name for event in profile.events() if "::cuda_" in event.name]
print(*(w.message for w in caught if "mamba3" in str(w.message)), sep="\\n")
"""
    (warning,) = run(tmp_path, "-c", script, LOCAL_KERNELS=f"org/mamba3={ROOT}").splitlines()
    assert "portable backend" in warning and reason in warning
