"""Hub ids, through huggingface_hub and a server on loopback."""

import hashlib
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch
from safetensors.torch import save

from harness import mamba3
from models import FIXTURES

COMMIT = "1" * 40
RECORDED = torch.load(FIXTURES / "lm_mimo/pytorch_model.bin", weights_only=True)


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repo, _, rest = self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        self.server.requests.append((revision, name))
        known = repo == "/org/model"
        body = self.server.files.get(name) if known else None
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
        else:
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {name: (FIXTURES / "lm_mimo" / name).read_bytes() for name in ("config.json", "pytorch_model.bin")}
    server.requests = []
    server.load = partial(mamba3.Mamba3LM.from_pretrained, cache_dir=tmp_path, token=False)
    download = partial(huggingface_hub.hf_hub_download, endpoint=f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def assert_recorded(model):
    assert all(torch.equal(x, RECORDED[name]) for name, x in model.state_dict().items())


@pytest.mark.parametrize("weights", ["pytorch_model.bin", "model.safetensors"])
def test_both_files_come_from_one_commit_and_then_from_the_cache(hub, weights):
    if weights == "model.safetensors":
        hub.files[weights] = save({name: x for name, x in RECORDED.items() if name != "lm_head.weight"})
    assert_recorded(hub.load("org/model", revision="v2"))
    assert set(hub.requests) == {("v2", "config.json"), (COMMIT, "model.safetensors"), (COMMIT, weights)}
    hub.requests.clear()
    assert_recorded(hub.load("org/model", revision="v2", local_files_only=True))
    assert not hub.requests


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = hub.files["config.json"].replace(b"Mamba3", b"Mamba2")
    with pytest.raises(ValueError, match=r"config\.json.*Mamba2"):
        hub.load("org/model")
    assert {name for _, name in hub.requests} == {"config.json"}


def test_what_the_hub_lacks(hub):
    with pytest.raises(FileNotFoundError, match="org/typo is not a folder, and the Hub gave no config.json"):
        hub.load("org/typo")
    del hub.files["pytorch_model.bin"]
    with pytest.raises(FileNotFoundError, match="org/model gave neither"):
        hub.load("org/model")
