"""Language models with the built-in attention, and with Mamba-2 layers."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from harness import BFLOAT16, DEVICE, FLOAT32, error, mamba3, offsets
from models import FIXTURES, Attention, gradients, ids, limit, small
from test_generation import PROMPTS, assert_greedy, recordings  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:MHA falls back.*float32")
load = mamba3.Mamba3LM.from_pretrained

RECORDED = ["lm_hybrid", "lm_mamba2"]
ATTENTION = {"num_heads": 4, "num_heads_kv": 2, "causal": True, "d_conv": 4, "rotary_emb_dim": 4}
MAMBA2 = {"layer": "Mamba2", "d_state": 16, "headdim": 16}


def hybrid(target=None, **changed):
    return small(target, **{"ssm_cfg": MAMBA2, "attn_layer_idx": [1], "attn_cfg": ATTENTION} | changed)


@pytest.mark.parametrize("name", RECORDED)
@pytest.mark.parametrize("piece", [80, 1], ids=["prefill", "token by token"])
@torch.no_grad()
def test_recorded_logits(target, name, piece):
    model = load(FIXTURES / name, DEVICE, target.dtype, backend=target.backend)
    recorded = load_file(FIXTURES / name / "expected.safetensors", DEVICE)
    cache = model.allocate_inference_cache(2) if piece == 1 else None
    logits = torch.cat([model(x, cache=cache).logits for x in recorded["input_ids"].split(piece, dim=1)], dim=1)
    assert logits.dtype == target.dtype
    assert error(logits, recorded["logits"]) < 0.03


@pytest.mark.parametrize("name", RECORDED)
def test_a_checkpoint_is_saved_as_it_was(name, tmp_path):
    load(FIXTURES / name, DEVICE).save_pretrained(tmp_path)
    got, want = (json.loads((path / "config.json").read_text()) for path in (tmp_path, FIXTURES / name))
    assert got == want
    got, want = (torch.load(path / "pytorch_model.bin", "cpu") for path in (tmp_path, FIXTURES / name))
    assert got.keys() == want.keys()
    assert all(x.dtype == want[name].dtype and torch.equal(x, want[name]) for name, x in got.items())


def test_a_setting_that_no_shape_shows_is_saved_or_refused(tmp_path):
    model = hybrid(ssm_cfg=MAMBA2 | {"dt_limit": (0.05, math.inf)})
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, DEVICE)
    assert loaded.config == model.config and loaded.backbone.layers[0].mixer.dt_limit == (0.05, math.inf)
    model.backbone.layers[0].mixer.dt_limit = (0.0, 1.0)
    with pytest.raises(ValueError, match=r"layer 0 has dt_limit = \(0.0, 1.0\), but the config gives"):
        model.save_pretrained(tmp_path)


def test_mixers_override_the_built_in_attention(tmp_path):
    def own(d_model, layer_idx, device, dtype, **options):
        return Attention(d_model, layer_idx, device, dtype)

    model, tokens = hybrid(n_layer=3, attn_layer_idx=[0, 2], mixers={2: own}), ids(2, 5)
    assert [type(mixer) for mixer in model.backbone.mixers()] == [mamba3.MHA, mamba3.Mamba2, Attention]
    model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path, DEVICE, mixers={2: own})(tokens).logits, model(tokens).logits)


def test_packed_training_is_that_of_each_sequence(target):
    model, tokens = hybrid(target), ids(2, 9)
    want = gradients(model, model(tokens, tokens).loss)
    model.gradient_checkpointing_enable()
    packed = torch.cat((tokens.flatten(), tokens[0, :3]))[None]
    assert error(gradients(model, model(packed, packed, offsets((9, 9))).loss), want) < limit(target.dtype)


@torch.no_grad()
def test_a_padded_batch_fills_a_cache_with_each_row_alone(target):
    model, tokens, then = hybrid(target), ids(3, 7), ids(3, 1, seed=1)
    mask = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0, 0], [1] * 7], device=DEVICE).bool()
    cache = model.allocate_inference_cache(3)
    first, second = model(tokens, cache=cache, attention_mask=mask).logits, model(then, cache=cache).logits
    for i, real in enumerate(mask):
        want = model(torch.cat((tokens[i, real], then[i]))[None]).logits[0]
        assert error(torch.cat((first[i, real], second[i])), want) < limit(target.dtype)


def test_float32_parameters_under_autocast():
    model, tokens = hybrid((BFLOAT16.backend, torch.float32)), ids(2, 6)
    with torch.autocast(DEVICE, torch.bfloat16):
        whole, cache = model(tokens).logits, model.allocate_inference_cache(2)
        with torch.no_grad():
            pieces = torch.cat([model(x, cache=cache).logits for x in tokens.split([5, 1], dim=1)], dim=1)
    assert cache.key_value_memory_dict[1].kv.dtype == torch.bfloat16
    want = hybrid(FLOAT32)(tokens).logits
    assert max(error(whole, want), error(pieces, want)) < limit(torch.bfloat16)


def test_generate_replays_a_graph(target, recordings):  # noqa: F811
    model = hybrid(target, tie_embeddings=False)
    rows = model.generate(PROMPTS, 8)
    assert len(recordings) == 1
    for prompt, row in zip(PROMPTS, rows, strict=True):
        assert_greedy(model, prompt, row, 8, slack=1e-4 if target.dtype == torch.float32 else 0.05)


@torch.no_grad()
def test_graphs_serve_a_pool_with_other_offsets_and_slots(target, recordings):  # noqa: F811
    model, manager = hybrid(target), mamba3.graphs.GraphManager()
    pool = model.allocate_inference_cache(4, 10)

    @mamba3.graphs.capture(manager=manager)
    def prefill(tokens, cu_seqlens, slots):
        return model(tokens, cu_seqlens=cu_seqlens, cache=pool.at(slots), last_only=True).logits

    @mamba3.graphs.capture(manager=manager)
    def step(tokens, slots):
        return model(tokens, cache=pool.at(slots)).logits

    for seed, (lengths, slots) in enumerate([((5, 3), (3, 0)), ((1, 6), (0, 2)), ((4, 4), (2, 1))]):
        tokens, then = ids(1, 8, seed=seed), ids(3, 1, seed=seed + 9)
        pool.clear(slots)
        first = prefill(tokens, offsets(lengths), torch.tensor(slots, device=DEVICE))
        second = step(then, torch.tensor((*slots, -1), device=DEVICE))
        for i, prompt in enumerate(tokens[0, : sum(lengths)].split(lengths)):
            want = model(torch.cat((prompt, then[i]))[None]).logits[0, -2:]
            assert error(torch.cat((first[i], second[i])), want) < limit(target.dtype)
    assert len(recordings) == 2


def test_a_model_from_the_meta_device_is_initialised():
    config = hybrid(ssm_cfg=MAMBA2 | {"conv_init": 0.01}).config
    model = mamba3.Mamba3LM(config, "meta").to_empty(device=DEVICE)
    for parameter in model.parameters():
        parameter.detach().fill_(math.nan)
    model.reset_parameters()
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    layer = model.backbone.layers[0].mixer
    assert 0.005 < layer.conv1d.weight.abs().max() <= 0.01
    assert 0 <= layer.A_log.min() <= layer.A_log.max() <= math.log(16)
    assert model.no_weight_decay() == {f"backbone.layers.0.mixer.{name}" for name in ("dt_bias", "A_log", "D")}


def test_a_bfloat16_state():
    assert hybrid().allocate_inference_cache(1, ssm_dtype=torch.bfloat16).key_value_memory_dict[0].ssm.itemsize == 2


def test_what_a_configuration_gets_wrong():
    with pytest.warns(UserWarning, match="each token sees the later ones"):
        hybrid(attn_cfg={"num_heads": 2})
    with pytest.raises(ValueError, match=r"attention in layers \[1\], but attn_cfg lacks MHA's num_heads"):
        hybrid(attn_cfg={})
    with pytest.raises(ValueError, match="attn_cfg has window, which MHA does not take"):
        hybrid(attn_cfg=ATTENTION | {"window": 4})
    with pytest.raises(TypeError, match="attn_cfg.causal must be true or false"):
        hybrid(attn_cfg=ATTENTION | {"causal": "false"})
    with pytest.raises(ValueError, match="max_seqlen must be an integer, 0 or more"):
        hybrid().allocate_inference_cache(1, -1)
    with pytest.raises(ValueError, match="batch_invariant is for Mamba3 layers"):
        mamba3.Mamba3LM(hybrid().config, batch_invariant=True)
