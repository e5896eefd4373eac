"""Trainer, PEFT, TRL and bitsandbytes, as their users call them."""

import copy

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from harness import DEVICE, GPU, error, mamba3, offsets
from hf_models import counting, hf, text, tiny, tokenizer
from models import ids, small

pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore:mamba3 falls back", "ignore:.*pin_memory")

TEXTS = [counting(start, length) for start, length in [(0, 9), (5, 3), (11, 12), (2, 6)]]
ROWS = [{"input_ids": tokens} for tokens in TEXTS]
RATE = 0.1
QUIET = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1, "use_cpu": not GPU}
PLAIN_STEP = {
    "optim": "sgd",
    "learning_rate": RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "max_steps": 1,
}


def padded(side="right"):
    return transformers.DataCollatorForLanguageModeling(tokenizer(padding_side=side), mlm=False)


def trainer(model, folder, collator=None, **options):
    arguments = transformers.TrainingArguments(folder, **QUIET | {"per_device_train_batch_size": 4} | options)
    return transformers.Trainer(model, arguments, collator or padded(), ROWS, ROWS)


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def mean_loss(plain, texts=TEXTS):
    tokens = torch.tensor([sum(texts, [])], device=DEVICE)
    return plain(tokens, tokens, offsets(list(map(len, texts)))).loss


def one_step(texts=TEXTS, scale=1.0):
    """Mamba3LM's loss on the texts, each alone, and how a step of plain descent moves its weights."""
    plain = small()
    loss = mean_loss(plain, texts) * scale
    loss.backward()
    return loss.item(), -RATE * torch.cat([p.grad.flatten() for p in plain.parameters()])


@pytest.mark.parametrize(
    ("collator", "options"),
    [
        (padded, {}),
        (lambda: padded("left"), {}),
        (transformers.DataCollatorWithFlattening, {}),
        (lambda: transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True), {}),
        (padded, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}),
        (transformers.DataCollatorWithFlattening, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}),
        (padded, {"activation_checkpointing": True}),
    ],
    ids=["right", "left", "positions", "offsets", "accumulated", "packed and accumulated", "checkpointed"],
)
def test_a_step_is_the_bare_models(collator, options, tmp_path, request):
    model = tiny()
    before = weights(model)
    loss = trainer(model, tmp_path, collator(), **PLAIN_STEP | options).train().training_loss
    # Trainer's divisor counts the first token after padding on the left, which nothing predicts.
    want_loss, want = one_step(scale=26 / 29 if request.node.callspec.id == "left" else 1)
    assert loss == pytest.approx(want_loss, rel=1e-4)
    assert error(weights(model) - before, want) < 1e-3
    assert model.is_activation_checkpointing == ("activation_checkpointing" in options)


@pytest.mark.parametrize("kind", ["mamba3", "hybrid"])
def test_mixed_precision_learns_and_never_calls_the_head(kind, tmp_path, monkeypatch):
    model, widths, linear = tiny(kind), set(), torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, w, b=None: widths.add(len(w)) or linear(x, w, b))
    run = trainer(model, tmp_path, bf16=True, max_steps=6, learning_rate=1e-2)
    run.train()
    assert run.state.log_history[5]["loss"] < run.state.log_history[0]["loss"] - 1
    assert widths and 56 not in widths


def test_evaluation(tmp_path):
    run = trainer(tiny(), tmp_path)
    want = mean_loss(small()).item()
    assert run.evaluate()["eval_loss"] == pytest.approx(want, rel=1e-4)
    logits, labels, _ = run.predict(ROWS)
    logits, labels = torch.tensor(logits)[:, :-1], torch.tensor(labels)[:, 1:]
    assert cross_entropy(logits.flatten(0, 1), labels.flatten()).item() == pytest.approx(want, rel=1e-4)


def test_label_smoothing_shifts_the_labels(tmp_path):
    loss = trainer(tiny(), tmp_path, **PLAIN_STEP, label_smoothing_factor=1e-6).train().training_loss
    assert loss == pytest.approx(one_step()[0], rel=1e-4)


def test_a_resumed_run_ends_where_a_whole_one_does(tmp_path):
    options = {"per_device_train_batch_size": 2, "max_steps": 4, "learning_rate": 1e-2}
    whole, resumed = tiny(), tiny(seed=1)
    trainer(whole, tmp_path, **options, save_strategy="steps", save_steps=3).train()
    trainer(resumed, tmp_path, **options).train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert error(weights(resumed), weights(whole)) < 1e-5
    assert torch.equal(weights(mamba3.Mamba3LM.from_pretrained(tmp_path / "checkpoint-4", DEVICE)), weights(whole))


@pytest.mark.parametrize(
    ("kind", "targets", "names"),
    [
        ("mamba3", None, {"in_proj", "out_proj"}),
        ("mamba3", "all-linear", {"in_proj", "out_proj", "fc1", "fc2"}),
        ("hybrid", None, {"in_proj", "out_proj"}),
    ],
    ids=["default", "all-linear", "hybrid"],
)
def test_lora_trains_merges_and_reloads(kind, targets, names, tmp_path):
    peft = pytest.importorskip("peft")
    tiny(kind).save_pretrained(tmp_path / "base")
    load = hf.Mamba3ForCausalLM.from_pretrained
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, lora_alpha=64)
    model, tokens = peft.get_peft_model(load(tmp_path / "base"), lora), torch.tensor(TEXTS[2:3], device=DEVICE)
    assert {name.rpartition(".")[2] for name in model.targeted_module_names} == names

    def loss(model):
        return model.to(DEVICE).eval()(tokens, labels=tokens).loss.item()

    before = loss(model)
    trainer(model, tmp_path, max_steps=5, learning_rate=1e-2, activation_checkpointing=True).train()
    after, answer = loss(model), model.generate(input_ids=tokens, max_new_tokens=3)
    assert after < before - 0.1 and all(p.any() for name, p in model.named_parameters() if "lora_B" in name)
    model.save_pretrained(tmp_path / "adapter")
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(merged.generate(tokens, max_new_tokens=3), answer)
    adapted = peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "adapter")
    for each in (adapted, merged, load(tmp_path / "merged"), mamba3.Mamba3LM.from_pretrained(tmp_path / "merged")):
        assert loss(each) == pytest.approx(after, rel=1e-4)


@pytest.mark.parametrize("way", ["padded", "packed", "lora from a folder"])
@pytest.mark.filterwarnings("ignore:.*padding.free")
def test_trls_sft_trainer(way, tmp_path):
    trl, datasets, peft = (pytest.importorskip(name) for name in ("trl", "datasets", "peft"))
    model, data = tiny(), datasets.Dataset.from_list([{"text": text(tokens) + " "} for tokens in TEXTS])
    before, others = weights(model), {"processing_class": tokenizer()}
    if way == "lora from a folder":
        model.save_pretrained(tmp_path), tokenizer().save_pretrained(tmp_path), hf.register()
        model, others = str(tmp_path), {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}
    options = {"packing": way == "packed", "max_length": 24, "bf16": False, "per_device_train_batch_size": 4}
    run = trl.SFTTrainer(model, trl.SFTConfig(tmp_path, **QUIET | PLAIN_STEP | options), train_dataset=data, **others)
    want_loss, want = one_step([[*tokens, 1] for tokens in TEXTS])  # it ends each text
    assert run.train().training_loss == pytest.approx(want_loss, rel=1e-4)
    if way == "lora from a folder":
        assert [bool(p.any()) for name, p in run.model.named_parameters() if "lora_B" in name] == [True] * 4
    else:
        assert error(weights(model) - before, want) < 1e-3


@torch.no_grad()
def test_four_bit_weights_with_a_cache(tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    tiny(d_model=64).save_pretrained(tmp_path)
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = hf.Mamba3ForCausalLM.from_pretrained(tmp_path, quantization_config=four_bits, device_map=DEVICE)
    plain, tokens = small(d_model=64), ids(2, 7)
    for mixer, source in zip(plain.backbone.mixers(), model.backbone.mixers(), strict=True):
        assert isinstance(source.in_proj, bitsandbytes.nn.Linear4bit) and source.in_proj.weight.dtype == torch.uint8
        mixer.in_proj = copy.deepcopy(source.in_proj)
    for each, cache in (model, hf.Mamba3Cache()), (plain, mamba3.Cache()):
        got = torch.cat([each(x, cache=cache).logits for x in tokens.split([5, 1, 1], dim=1)], dim=1)
        assert error(got, each(tokens).logits) < 0.03
