"""The modules, and language models with hyper-connections."""

import copy
import json

import pytest
import torch
from torch import nn

from harness import DEVICE, error, mamba3, offsets
from mhc_problems import BF16, mhc
from models import FIXTURES, gradients, ids, small, small_config


def test_a_connection_wraps_any_sublayer():
    torch.manual_seed(0)
    layer = mhc.HyperConnection(32, nn.Bilinear(32, 3, 32, device=DEVICE), sinkhorn_repeat=4, device=DEVICE)
    stream, other = torch.randn(5, 4, 32, device=DEVICE), torch.randn(5, 3, device=DEVICE)
    x, mixes = mhc.mhc_pre_ref(stream, *layer.mixing.parameters(), post_mult_value=2.0, sinkhorn_repeat=4)
    want = mhc.mhc_post_ref(layer.sublayer(x, other), stream, *mixes)
    assert error(layer(stream, input2=other), want) < 1e-5
    with pytest.raises(TypeError, match="sublayer"):
        mhc.HyperConnection(32, torch.relu)


def test_with_constant_mixes_a_new_model_is_the_plain_one():
    plain, model = small(), small(mhc_mult=4)
    missing, unexpected = model.load_state_dict(plain.state_dict(), strict=False)
    assert not unexpected and all(".mhc" in name for name in missing)
    with torch.no_grad():
        for name in missing:
            if name.endswith(".scale"):
                model.get_parameter(name).zero_()
        assert error(model(ids(2, 9)).logits, plain(ids(2, 9)).logits) < 1e-4


def test_a_model_learns_and_its_copies_part():
    torch.manual_seed(0)
    model = mamba3.Mamba3LM(small_config(mhc_mult=4)).to(DEVICE)
    before = {name: x.clone() for name, x in model.named_parameters()}
    optimizer, text, losses = torch.optim.Adam(model.parameters(), 1e-2), ids(2, 16), []
    for _ in range(25):
        optimizer.zero_grad()
        losses.append(model(text, labels=text).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[0] > 3.5 and losses[-1] < 0.3
    assert not [name for name, x in model.named_parameters() if torch.equal(x, before[name])]
    streams = []
    model.backbone.mhc_head.register_forward_pre_hook(lambda _, inputs: streams.extend(inputs))
    model(text)
    assert error(streams[0][:, :, 0], streams[0][:, :, 1]) > 0.01


@pytest.mark.parametrize("wide", [False, True])
def test_the_streams_dtype(wide):
    model, streams = small(("auto", BF16), mhc_mult=4, residual_in_fp32=wide), []
    model.backbone.mhc_head.register_forward_pre_hook(lambda _, inputs: streams.extend(inputs))
    with torch.no_grad():
        logits = model(ids(2, 9)).logits
        assert (streams[0].dtype, logits.dtype) == (torch.float32 if wide else BF16, BF16)
        assert model.backbone.layers[0].mhc.fn.dtype == torch.float32
        assert error(logits, model.float()(ids(2, 9)).logits) < 0.03


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_gradients(reentrant):
    model, text = small(mhc_mult=4), ids(2, 9)
    want = gradients(model, model(text, labels=text).loss)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert error(gradients(model, model(text, labels=text).loss), want) < 1e-6


def test_a_model_compiles_whole(fresh_compiler):
    model, text = small(mhc_mult=4, n_layer=1), ids(2, 9)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    want = gradients(model, model(text, labels=text).loss)
    assert error(gradients(model, compiled(text, labels=text).loss), want) < 1e-5


@torch.no_grad()
def test_packing_and_generation():
    model, text = small(mhc_mult=4), ids(2, 5)
    packed = model(text.view(1, -1), cu_seqlens=offsets([5, 5])).logits
    assert error(packed.view(2, 5, -1), model(text).logits) < 1e-4
    tokens = model.generate(text, 6)
    assert torch.equal(tokens[:, 5:], model(tokens).logits[:, 4:-1, : model.config.vocab_size].argmax(-1))


@torch.no_grad()
def test_saving_and_loading(tmp_path):
    model = small(mhc_mult=4, d_intermediate=0)
    model.save_pretrained(tmp_path)
    loaded = mamba3.Mamba3LM.from_pretrained(tmp_path, DEVICE)
    assert loaded.config.mhc_mult == 4 and torch.equal(loaded(ids(2, 9)).logits, model(ids(2, 9)).logits)
    assert mamba3.Mamba3LM.from_pretrained(tmp_path, dtype=BF16).backbone.mhc_head.fn.dtype == torch.float32


def test_a_plain_config_keeps_upstreams_keys():
    assert small_config().to_dict().keys() == json.loads((FIXTURES / "lm_mimo/config.json").read_text()).keys()
    with pytest.raises(ValueError, match="mhc_mult"):
        small_config(mhc_mult=9)


def test_a_model_from_the_meta_device_is_initialised():
    config = small_config(mhc_mult=3)
    model, built = mamba3.Mamba3LM(config, "meta").to_empty(device="cpu"), mamba3.Mamba3LM(config)
    model.reset_parameters()
    for name, x in built.named_parameters():
        if ".mhc" in name and name.endswith(".fn"):
            assert model.get_parameter(name).std().item() == pytest.approx(96**-0.5, rel=0.25)
        elif ".mhc" in name:
            assert torch.equal(model.get_parameter(name), x)


def test_scale_and_base_stay_undecayed_in_new_parameters(tmp_path):
    model = small(mhc_mult=3, n_layer=1)
    model.save_pretrained(tmp_path)
    owners = ("layers.0.mhc", "layers.0.mhc2", "mhc_head")
    want = {f"backbone.{owner}.{name}" for owner in owners for name in ("scale", "base")}
    want |= {"backbone.layers.0.mixer.dt_bias", "backbone.layers.0.mixer.D"}
    emptied = mamba3.Mamba3LM(model.config, "meta").to_empty(device="cpu")
    for other in (model, emptied, copy.deepcopy(model), mamba3.Mamba3LM.from_pretrained(tmp_path)):
        assert {name for name, p in other.named_parameters() if hasattr(p, "_no_weight_decay")} == want
        assert other.no_weight_decay() == want
