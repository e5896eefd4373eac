"""What the plugin does before an engine starts."""

import importlib.metadata
import json
import subprocess
import sys

import pytest
import torch
from packaging.requirements import Requirement
from transformers import LlamaConfig
from vllm import EngineArgs
from vllm.config import CompilationMode
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.transformers_utils.config import get_config

import mamba3.vllm
from engines import DRAFTS, FIXTURES, running, written_by_mamba_ssm
from mamba3.vllm import config, registry

ENTRIES = json.loads((FIXTURES / "lm_hybrid/config.json").read_text())


def configured(folder, changes, **options):
    (folder / "config.json").write_text(json.dumps(ENTRIES | changes))
    return EngineArgs(str(folder), skip_tokenizer_init=True, **options).create_engine_config()


def test_importing_the_package_or_the_plugin_imports_no_vllm():
    script = "import sys, mamba3, mamba3.vllm; sys.exit('vllm' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_extra_admits_the_supported_versions():
    (needed,) = [x for x in map(Requirement, importlib.metadata.requires("mamba3")) if x.name == "vllm"]
    assert needed.marker.evaluate({"extra": "vllm"}) and not needed.marker.evaluate({"extra": "hub"})
    assert tuple(needed.specifier.filter(f"0.{minor}" for minor in range(100))) == mamba3.vllm.SUPPORTED


@pytest.mark.parametrize("version", ["0.34.0", "0.350.1", "1.0.0rc1"])
def test_another_version_gets_a_warning_and_no_change(version, monkeypatch, caplog):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    monkeypatch.setattr(registry, "fill_tables", lambda: pytest.fail("it changed vLLM's tables"))
    monkeypatch.setattr(mamba3.vllm.logging.getLogger("vllm"), "propagate", True)
    mamba3.vllm.register()
    assert f"but {version} is installed" in caplog.text


@pytest.mark.parametrize(
    ("entries", "kind"),
    [
        (LlamaConfig().to_dict(), "LlamaConfig"),
        ({"model_type": "mamba2", "ssm_cfg": {"layer": "Mamba3"}}, "Mamba2Config"),
    ],
)
def test_other_models_keep_their_configuration(tmp_path, entries, kind):
    load_general_plugins()
    mamba3.vllm.register()  # a second time
    (tmp_path / "config.json").write_text(json.dumps(entries))
    assert type(get_config(tmp_path, False)).__name__ == kind


def test_the_defaults(tmp_path):
    engine = configured(tmp_path, {})
    assert engine.model_config.is_hybrid and engine.model_config.get_vocab_size() == 250
    assert engine.compilation_config.mode == CompilationMode.NONE
    assert (engine.model_config.dtype, config.ssm_dtype(engine)) == (torch.bfloat16, torch.float32)
    assert configured(tmp_path, {}, max_model_len=1 << 20).model_config.max_model_len == 1 << 20


def test_the_scheduler_is_replaced_only_where_a_request_keeps_its_slots(tmp_path):
    def scheduler(changes, **options):
        return configured(tmp_path, changes, **options).scheduler_config.scheduler_cls

    plain = {"attn_layer_idx": []}
    assert scheduler(plain) == "mamba3.vllm.scheduler.make_scheduler"
    assert scheduler(plain, scheduler_cls="my.Scheduler") == "my.Scheduler"
    assert scheduler(plain, enable_prefix_caching=True) is None
    assert scheduler({}, enable_prefix_caching=False) is None


def test_the_default_number_of_requests_fits_the_memory(tmp_path, monkeypatch):
    """The 1.5B MIMO shape has 3 GB of weights, and 67 MiB of states a request."""
    shape = {"d_model": 2048, "n_layer": 24, "d_intermediate": 3824, "vocab_size": 128_256, "attn_layer_idx": []}
    shape["ssm_cfg"] = {"layer": "Mamba3", "is_mimo": True}

    def requests(gib, **options):
        monkeypatch.setattr(type(current_platform), "get_device_total_memory", classmethod(lambda *_: gib << 30))
        return configured(tmp_path, shape, gpu_memory_utilization=1.0, **options).scheduler_config.max_num_seqs

    assert 50 < requests(8) < 70
    assert requests(8, kv_cache_memory_bytes=1 << 30) == 15
    assert requests(8, max_num_seqs=75) == 75
    assert requests(800) in EngineArgs.get_batch_defaults(1)[1].values()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"attn_layer_idx": [], "ssm_cfg": {"layer": "Mamba2"}}, {"tensor_parallel_size": 2}, "Mamba-2's norm"),
        ({"attn_layer_idx": [0, 1, 2]}, {}, "this one has none"),
        ({"d_model": None}, {}, "lacks d_model"),
        ({"attn_cfg": {"num_heads": 4, "causal": False}}, {}, "causal attention only"),
        ({"attn_cfg": {"num_heads": 4, "causal": True, "window": 8}}, {}, "has window, which MHA does not take"),
        ({"attn_layer_idx": []}, {"tensor_parallel_size": 3}, "must divide the 4 Mamba-3 heads"),
        (
            {"attn_layer_idx": [], "ssm_cfg": {"layer": "Mamba3", "expand": 3, "ngroups": 3}},
            {"tensor_parallel_size": 2},
            "their 3 groups",
        ),
        ({}, {"mamba_ssm_cache_dtype": "float16"}, "must be float32 or bfloat16"),
        ({}, {"speculative_config": DRAFTS | {"num_speculative_tokens": 8}}, "must be at most 7"),
        ({}, {"quantization": "fp8"}, "no quantised weights"),
    ],
)
def test_what_cannot_be_served_is_refused(tmp_path, monkeypatch, changes, options, message):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # vLLM waits, and reads a file with a fault again
    with pytest.raises(ValueError, match=message):
        configured(tmp_path, changes, **options)


def test_an_engine_that_cannot_copy_pages_refuses_drafts_in_a_prefix_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "pages_copy", lambda: None)
    with pytest.raises(ValueError, match=r"needs vLLM 0\.36, or --no-enable-prefix-caching"):
        configured(tmp_path, {}, speculative_config=dict(DRAFTS))
    configured(tmp_path, {}, speculative_config=dict(DRAFTS), enable_prefix_caching=False)


def test_a_checkpoint_that_lacks_a_weight_is_refused(tmp_path):
    path = written_by_mamba_ssm("lm_siso_norm", tmp_path)
    weights = torch.load(path / "pytorch_model.bin")
    del weights["backbone.layers.1.mixer.dt_bias"]
    torch.save(weights, path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"not initialized.*layers\.1\.mixer\.dt_bias"), running(path):
        pass
