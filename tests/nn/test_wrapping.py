"""Mamba3LM and its output under torch's wrappers, accelerate, PEFT and bitsandbytes."""

import copy
import io
import json

import pytest
import torch
from torch import nn

from harness import DEVICE, GPU, error, mamba3
from models import HYBRID, ids, small


def test_the_output_is_indexed_like_those_of_transformers():
    model, tokens, calls = small(), ids(2, 5), []
    output = model(tokens, tokens)
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    assert output[0] is output["loss"] is output.get("loss") is output[:1][0] is output.loss
    assert (list(output), len(output), "logits" in output, calls) == (["loss", "logits"], 2, True, [])
    assert output[1] is output[-1] is dict(output)["logits"] is output.to_tuple()[1] is output.logits
    assert dict(output.items()) == dict(zip(output.keys(), output.values(), strict=True)) and calls == [1]
    output = model(tokens)
    assert list(output) == ["logits"] and output[0] is output.logits and output.get("loss") is None
    with pytest.raises(KeyError):
        output["loss"]
    with pytest.raises(IndexError):
        output[1]


@pytest.mark.filterwarnings("ignore:Was asked to gather along dimension 0")
@pytest.mark.parametrize("labelled", [False, True])
def test_data_parallel(labelled, monkeypatch):
    """Without a GPU, torch's own `gather` joins the outputs of two stand-ins for replicas."""
    model, tokens = small(), ids(4, 5)
    arguments = (tokens, tokens) if labelled else (tokens,)
    if GPU:
        got = nn.DataParallel(model, device_ids=[0, 0])(*arguments)
    else:
        replica = copy.copy(model)
        replica._is_replica = True
        monkeypatch.setattr(nn.parallel._functions.Gather, "apply", lambda _, dim, *xs: torch.cat(torch.atleast_1d(xs)))
        got = nn.parallel.gather([replica(*(x[rows] for x in arguments)) for rows in (slice(2), slice(2, 4))], 0)
    want = model(*arguments)
    assert list(got) == list(want) and got[-1] is got["logits"] is got.logits
    assert error(got.logits, want.logits) < 1e-4
    assert error(got.loss.mean(), want.loss) < 1e-4 if labelled else got.loss is None


@pytest.mark.parametrize("labelled", [False, True])
def test_an_exported_program_is_saved_and_loaded(labelled):
    model, tokens, file = small(n_layer=1), ids(2, 5), io.BytesIO()
    given = {"attention_mask": tokens > 10} | ({"labels": tokens} if labelled else {})
    torch.export.save(torch.export.export(model, (tokens,), given), file)
    file.seek(0)
    given["attention_mask"] = tokens > 20
    got, want = torch.export.load(file).module()(tokens, **given), model(tokens, **given)
    torch.testing.assert_close(dict(got), dict(want))


def test_a_compiled_loss_leaves_the_logits_until_they_are_read(fresh_compiler):
    model, tokens = small(n_layer=1), ids(2, 5)
    output = torch.compile(model, backend="aot_eager", fullgraph=True)(tokens, tokens)
    assert "on demand" in repr(output)
    torch.testing.assert_close(output.logits, model(tokens).logits)


@pytest.mark.parametrize("way", ["cpu_offload", "disk_offload", "dispatch_model"])
@pytest.mark.parametrize(
    "changed",
    [{"ssm_cfg": {"headdim": 16, "is_outproj_norm": True}}, {"mhc_mult": 2}, HYBRID],
    ids=["output norm", "mhc", "hybrid"],
)
@torch.no_grad()
def test_offloading(way, changed, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    plain, model, tokens = small(**changed), small(**changed), ids(2, 7)
    if way == "cpu_offload":
        accelerate.cpu_offload(model)
    elif way == "disk_offload":
        accelerate.disk_offload(model, tmp_path)
    else:
        names = ["lm_head", "backbone.embedding", "backbone.layers.0", "backbone.norm_f", "backbone.mhc_head"]
        places = dict.fromkeys(names[: 4 + ("mhc_mult" in changed)], 0 if GPU else "cpu")
        accelerate.dispatch_model(model, places | {"backbone.layers.1": "disk"}, offload_dir=tmp_path)
    assert model.device == plain.device
    got, want = (each(tokens, tokens, attention_mask=tokens > 10) for each in (model, plain))
    torch.testing.assert_close(dict(got), dict(want), rtol=1e-4, atol=1e-5)
    assert torch.equal(model.generate(tokens, 5, cuda_graph=False), plain.generate(tokens, 5))
    assert all(p.is_meta for p in model.backbone.layers[1].parameters())


def test_accelerate_leaves_the_logits_unread():
    utils = pytest.importorskip("accelerate.utils")
    model, tokens = small(), ids(2, 5)
    output = model(tokens, tokens)
    assert "<on demand>" in repr(utils.send_to_device(utils.convert_to_fp32(output), DEVICE))


class Quantised(nn.Module):
    """As in bitsandbytes, its `weight` holds bytes."""

    def __init__(self, linear):
        super().__init__()
        self.scale = linear.weight.detach().abs().max() / 7
        self.weight = nn.Parameter((linear.weight / self.scale + 8).round().to(torch.uint8), requires_grad=False)

    def forward(self, x):
        return nn.functional.linear(x, ((self.weight - 8.0) * self.scale).to(x.dtype))


@torch.no_grad()
def test_a_quantised_projection_with_a_cache():
    model, tokens = small(), ids(2, 7)
    for mixer in model.backbone.mixers():
        mixer.in_proj = Quantised(mixer.in_proj)
    assert mixer.allocate_inference_cache(1).k.dtype == torch.float32
    for cache in (mamba3.Cache(), model.allocate_inference_cache(2)):
        got = torch.cat([model(x, cache=cache).logits for x in tokens.split([5, 1, 1], dim=1)], dim=1)
        assert error(got, model(tokens).logits) < 1e-4


@pytest.mark.parametrize("tied", [True, False])
def test_peft_can_tell_that_the_head_is_tied(tied, recwarn, tmp_path):
    peft = pytest.importorskip("peft")
    model = small(tie_embeddings=tied)
    merged = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).merge_and_unload()
    assert any("merge the adapter after cloning" in str(warning.message) for warning in recwarn) == tied
    merged.save_pretrained(tmp_path)
    assert "tie_word_embeddings" not in json.loads((tmp_path / "config.json").read_text())
    torch.save(model.config.to_dict(), tmp_path / "entries.pt")
    assert mamba3.Mamba3Config.from_dict(torch.load(tmp_path / "entries.pt", weights_only=True)) == model.config


def adapted(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("copied", [False, True])
@torch.no_grad()
def test_merging_an_adapter_into_a_tied_head_keeps_the_loss(copied, tmp_path):
    config, tokens = small().config, ids(2, 7)
    original = adapted(mamba3.Mamba3LM(config, device=DEVICE))
    model = copy.deepcopy(original) if copied else original
    want, embedding = model(tokens, tokens), model.backbone.embedding.weight.clone()
    logits = want.logits
    merged = model.merge_and_unload()
    assert torch.equal(merged.backbone.embedding.weight, embedding)
    assert config.tie_embeddings and not merged.config.tie_embeddings
    assert (original.lm_head.weight is original.backbone.embedding.weight) == copied
    merged.save_pretrained(tmp_path)
    for each in (merged, mamba3.Mamba3LM.from_pretrained(tmp_path, device=DEVICE)):
        got = each(tokens, tokens)
        assert error(got.logits, logits) < 1e-4 and error(got.loss, want.loss) < 1e-4


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_that_is_not_merged_leaves_the_head_tied():
    model = adapted(small()).unload()
    assert model.config.tie_embeddings and model.lm_head.weight is model.backbone.embedding.weight
