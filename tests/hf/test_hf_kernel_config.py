"""`kernel_config()` on transformers' own families. tests/ssd/test_transformers.py has the layers' finer points."""

from collections import Counter

import pytest
import torch
import transformers

from harness import DEVICE, error, mamba3
from hf_models import hf
from models import gradients, ids

pytestmark = pytest.mark.filterwarnings("ignore:mamba3 falls back")

COMMON = {"vocab_size": 56, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.1, "eos_token_id": None}
HEADS = {"intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}
FAMILIES = {
    "mamba2": {"num_heads": 4, "head_dim": 16, "state_size": 16, "n_groups": 1, "chunk_size": 16},
    "bamba": {**HEADS, **MAMBA2, "attn_layer_indices": [1]},
    "mamba": {},
    "falcon_mamba": {},
    "jamba": {**HEADS, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1},
}
STEPS = {"causal_conv1d_update", "selective_state_update"}


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()

    def counted(name, function):
        return lambda *args, **kwargs: (counts.update([name]), function(*args, **kwargs))[1]

    for name in (*STEPS, "causal_conv1d_fn", "mamba_chunk_scan_combined", "mamba_split_conv1d_scan_combined"):
        monkeypatch.setattr(mamba3.ssd, name, counted(name, getattr(mamba3.ssd, name)))
    return counts


@pytest.fixture(scope="module")
def shared():
    """One object serves every model."""
    return hf.kernel_config()


@pytest.mark.parametrize("family", FAMILIES)
def test_inference_then_training_then_inference(family, shared, calls, tmp_path):
    torch.manual_seed(0)
    auto, tokens = transformers.AutoModelForCausalLM, ids(2, 9)
    auto.from_config(transformers.AutoConfig.for_model(family, **COMMON, **FAMILIES[family])).save_pretrained(tmp_path)
    plain = auto.from_pretrained(tmp_path, use_kernels=False).to(DEVICE)
    ours = auto.from_pretrained(tmp_path, kernel_config=shared).to(DEVICE)
    scans = {"causal_conv1d_fn", *(["mamba_chunk_scan_combined"] if family in ("mamba2", "bamba") else [])}

    def generated(model):
        options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
        return torch.stack(model.eval().generate(tokens, **options).logits)

    def trained(model):
        return gradients(model, model.train()(tokens, labels=tokens, use_cache=False).loss)

    for run, used in (generated, scans | STEPS), (trained, scans), (generated, scans | STEPS):
        calls.clear()
        want = run(plain)
        assert not calls
        assert error(run(ours), want) < 1e-3
        assert set(calls) == used


def test_a_model_without_a_scan_is_refused():
    model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**COMMON, **HEADS))
    with pytest.raises(ValueError, match="LlamaForCausalLM has none of the scans"):
        model.set_use_kernels(True, hf.kernel_config())
