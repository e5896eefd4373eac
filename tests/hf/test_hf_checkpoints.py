"""Checkpoints between `mamba_ssm`, Mamba3LM and the classes of transformers."""

import json
import math
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from harness import DEVICE, error, mamba3
from hf_models import KINDS, hf, tiny, twin
from models import FIXTURES, HYBRID, ids, small

ROOT = Path(__file__).parents[2]
load = hf.Mamba3ForCausalLM.from_pretrained


def same(got, want):
    got, want = got.state_dict(), want.state_dict()
    return got.keys() == want.keys() and all(
        got[name].dtype == x.dtype and torch.equal(got[name].cpu(), x.cpu()) for name, x in want.items()
    )


@pytest.mark.parametrize("name", ["lm_mimo", "lm_siso_norm", "lm_hybrid", "lm_mamba2"])
@torch.no_grad()
def test_the_checkpoints_of_mamba_ssm(name, tmp_path):
    model, report = load(FIXTURES / name, dtype=torch.bfloat16, output_loading_info=True)
    plain = mamba3.Mamba3LM.from_pretrained(FIXTURES / name, dtype=torch.bfloat16)
    assert not any(report.values()) and same(model, plain)
    assert (model.lm_head.weight is model.backbone.embedding.weight) == plain.config.tie_embeddings
    recorded = load_file(FIXTURES / name / "expected.safetensors", DEVICE)
    assert error(model.to(DEVICE)(recorded["input_ids"]).logits, recorded["logits"]) < 0.03

    model.save_pretrained(tmp_path, max_shard_size="300KB")
    again = mamba3.Mamba3LM.from_pretrained(tmp_path)
    assert same(again, plain) and again.config == plain.config and same(load(tmp_path), plain)


@pytest.mark.parametrize("kind", KINDS)
def test_the_auto_classes(kind, tmp_path):
    model, tokens = tiny(kind), ids(1, 5)
    model.save_pretrained(tmp_path)
    hf.register(), hf.register()
    made = transformers.AutoModelForCausalLM.from_config(hf.Mamba3Config(d_model=32, n_layer=1, vocab_size=8))
    assert type(made) is hf.Mamba3ForCausalLM
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert (config.model_type, config.hidden_size, config.num_hidden_layers) == ("mamba3_lm", 32, 2)
    assert (config.vocab_size, config.architecture()) == (56, small(**KINDS[kind]).config)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, backend="portable")
    assert type(loaded) is hf.Mamba3ForCausalLM and same(loaded, model)
    assert loaded.backbone.layers[0].mixer.backend == "portable"
    base = transformers.AutoModel.from_pretrained(tmp_path).to(DEVICE)
    assert torch.equal(base(tokens).last_hidden_state, model.backbone(tokens).last_hidden_state)


def test_shards_of_mamba3lm_and_an_untied_copy_of_the_head(tmp_path):
    plain = small()
    plain.save_pretrained(tmp_path, safe_serialization=True, max_shard_size="40KB")
    assert same(load(tmp_path), plain)
    plain.save_pretrained(tmp_path)
    untied = load(tmp_path, tie_word_embeddings=False)
    assert same(untied, plain) and untied.lm_head.weight is not untied.backbone.embedding.weight
    untied.save_pretrained(tmp_path / "untied")
    assert not mamba3.Mamba3LM.from_pretrained(tmp_path / "untied").config.tie_embeddings


def test_a_copy_saved_by_mamba3lm_has_its_code_and_its_own_dtype(tmp_path):
    saved, copy, name = tmp_path / "saved", tmp_path / "copy", "modeling_mamba3_lm.py"
    tiny().bfloat16().save_pretrained(saved)
    plain = mamba3.Mamba3LM.from_pretrained(saved, dtype=torch.float32)
    plain.save_pretrained(copy)
    assert sorted(os.listdir(copy)) == ["config.json", name, "pytorch_model.bin"]
    assert (copy / name).read_text() == (saved / name).read_text()
    assert same(load(copy), plain)

    (copy / name).write_text("# edited")
    plain.save_pretrained(copy)
    assert (copy / name).read_text() == "# edited"


def test_shards_saved_over_a_pickle_are_the_checkpoint(tmp_path):
    small(seed=1).save_pretrained(tmp_path)
    pickled = (tmp_path / "config.json").read_bytes()
    tuned = tiny()
    tuned.save_pretrained(tmp_path, max_shard_size="40KB")
    assert same(mamba3.Mamba3LM.from_pretrained(tmp_path), tuned) and same(load(tmp_path), tuned)

    (tmp_path / "config.json").write_bytes(pickled)  # as `mamba_ssm` leaves the folder, if it saves last
    assert same(mamba3.Mamba3LM.from_pretrained(tmp_path), small(seed=1))


def test_an_infinite_limit_is_saved(tmp_path):
    plain = small(**HYBRID | {"ssm_cfg": HYBRID["ssm_cfg"] | {"dt_limit": (0.001, math.inf)}})
    twin(plain).save_pretrained(tmp_path)
    assert mamba3.Mamba3LM.from_pretrained(tmp_path).config == load(tmp_path).config.architecture() == plain.config


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(("size", "multiple", "rows"), [(61, None, 61), (61, 16, 64), (40, None, 40)])
def test_resizing(tied, size, multiple, rows, tmp_path):
    model, tokens = tiny(tie_embeddings=tied), ids(2, 5) % 40
    before = model(tokens).logits
    model.resize_token_embeddings(size, multiple, mean_resizing=False)
    assert (model.lm_head.weight is model.backbone.embedding.weight) == tied
    tokens[:, -1] = rows - 1
    output = model(tokens, labels=tokens)
    assert output.logits.shape[2] == rows and output.loss.isfinite()
    assert error(output.logits[:, :-1, :40], before[:, :-1, :40]) < 1e-5
    model.save_pretrained(tmp_path)
    assert same(load(tmp_path), model) and same(mamba3.Mamba3LM.from_pretrained(tmp_path), model)


def test_a_missing_weight_is_drawn_and_its_neighbours_are_kept(tmp_path):
    plain, name = small(), "backbone.layers.0.mixer.D"
    plain.save_pretrained(tmp_path)
    torch.save({key: x for key, x in plain.state_dict().items() if key != name}, tmp_path / "pytorch_model.bin")
    model, report = load(tmp_path, output_loading_info=True)
    assert set(report["missing_keys"]) == {name} and same(model, plain)


@pytest.mark.parametrize(
    ("changed", "message"),
    [({"ssm_cfg": {}}, "means 'Mamba1'"), ({"d_model": None}, "lacks d_model"), ({"n_layer": 0}, "n_layer must be")],
    ids=str,
)
def test_another_models_config_is_refused(changed, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(small().config.to_dict() | changed))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("kind", ["mamba3", "hybrid"])
@torch.no_grad()
def test_a_device_map_that_offloads(kind, tmp_path):
    pytest.importorskip("accelerate")
    plain, tokens = tiny(kind), ids(2, 6)
    plain.save_pretrained(tmp_path)
    places = dict.fromkeys(["lm_head", "backbone.embedding", "backbone.norm_f"], DEVICE) | {"backbone.layers": "disk"}
    model = load(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    assert all(p.is_meta for p in model.backbone.layers.parameters())
    assert error(*(m(tokens, tokens > 9, labels=tokens).loss for m in (model, plain))) < 1e-5
    assert torch.equal(*(m.generate(tokens, max_new_tokens=4) for m in (model, plain)))


def test_a_saved_folder_names_the_repository_that_the_package_came_from(tmp_path, monkeypatch):
    loaded = SimpleNamespace(module=mamba3, repo_info=SimpleNamespace(repo_id="fork/mamba3"))
    other = SimpleNamespace(module=torch, repo_info=SimpleNamespace(repo_id="other/kernel"))
    monkeypatch.setattr("kernels.get_loaded_kernels", lambda: [other, loaded])
    hf.Mamba3Config().save_pretrained(tmp_path)
    assert "get_kernel('fork/mamba3', version=1," in (tmp_path / "modeling_mamba3_lm.py").read_text()


COLLEAGUE = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("saved", trust_remote_code=True)
torch.save(model(torch.arange(5)[None]).logits.detach(), "logits.pt")
model.save_pretrained("again")
print(type(model).__module__)
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["hub", "wheel"])
def test_a_saved_folder_opens_in_a_fresh_process(source, tmp_path):
    model = tiny().cpu()
    model.save_pretrained(tmp_path / "saved")
    env = os.environ | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    if source == "wheel":
        build = f"from recipe import wheel; print(wheel.build_wheel({str(tmp_path)!r}, {{'archs': 'none'}}))"
        subprocess.run([sys.executable, "-c", build], cwd=ROOT, env=env | {"PYTHONPATH": "scripts"}, check=True)
        with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
            wheel.extractall(tmp_path)  # the working directory is on the path
        del env["LOCAL_KERNELS"]
    result = subprocess.run([sys.executable, "-c", COLLEAGUE], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip() == ("mamba3.hf.model" if source == "wheel" else type(model).__module__)
    assert error(torch.load(tmp_path / "logits.pt"), model(torch.arange(5)[None]).logits) < 1e-5
    assert sorted(os.listdir(tmp_path / "again")) == sorted(os.listdir(tmp_path / "saved"))
    files = [(tmp_path / folder / "modeling_mamba3_lm.py").read_text() for folder in ("saved", "again")]
    assert files[0] == files[1]
