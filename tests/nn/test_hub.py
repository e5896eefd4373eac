"""Hub ids, through huggingface_hub and a server on loopback."""

from functools import partial

import huggingface_hub
import pytest
import torch
from safetensors.torch import save

from harness import mamba3
from models import FIXTURES
from stand_in_hub import Hub

RECORDED = torch.load(FIXTURES / "lm_mimo/pytorch_model.bin", weights_only=True)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub("org/model", "model") as hub:
        hub.files = {name: (FIXTURES / "lm_mimo" / name).read_bytes() for name in ("config.json", "pytorch_model.bin")}
        hub.branches["v2"] = hub.push("main", hub.files)
        hub.load = partial(mamba3.Mamba3LM.from_pretrained, cache_dir=tmp_path, token=False)
        download = partial(huggingface_hub.hf_hub_download, endpoint=hub.endpoint)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield hub


def assert_recorded(model):
    assert all(torch.equal(x, RECORDED[name]) for name, x in model.state_dict().items())


@pytest.mark.parametrize("weights", ["pytorch_model.bin", "model.safetensors"])
def test_both_files_come_from_one_commit_and_then_from_the_cache(hub, weights):
    if weights == "model.safetensors":
        hub.files[weights] = save({name: x for name, x in RECORDED.items() if name != "lm_head.weight"})
    assert_recorded(hub.load("org/model", revision="v2"))
    commit = hub.branches["v2"]
    assert set(hub.files_asked) == {("v2", "config.json"), (commit, "model.safetensors"), (commit, weights)}
    hub.requests.clear()
    assert_recorded(hub.load("org/model", revision="v2", local_files_only=True))
    assert not hub.requests


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = hub.files["config.json"].replace(b"Mamba3", b"Mamba1")
    with pytest.raises(ValueError, match=r"config\.json.*Mamba1"):
        hub.load("org/model")
    assert {name for _, name in hub.files_asked} == {"config.json"}


def test_what_the_hub_lacks(hub):
    with pytest.raises(FileNotFoundError, match="org/typo is not a folder, and the Hub gave no config.json"):
        hub.load("org/typo")
    del hub.files["pytorch_model.bin"]
    with pytest.raises(FileNotFoundError, match="org/model gave neither"):
        hub.load("org/model")


@pytest.mark.parametrize("safe", [False, True])
def test_shards(hub, safe, tmp_path):
    model = mamba3.Mamba3LM.from_pretrained(FIXTURES / "lm_mimo")
    model.save_pretrained(tmp_path / "saved", safe_serialization=safe, max_shard_size="300KB")
    files = {path.name: path.read_bytes() for path in (tmp_path / "saved").iterdir()}
    hub.branches["v3"] = hub.push("main", files)
    assert_recorded(hub.load("org/model", revision="v3"))
    hub.branches["v4"] = hub.push("main", {name: x for name, x in files.items() if "00002-of" not in name})
    with pytest.raises(FileNotFoundError, match="org/model lacks a shard"):
        hub.load("org/model", revision="v4")
