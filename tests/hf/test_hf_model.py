"""The model's arguments and results, beside Mamba3LM's."""

import doctest
import inspect

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from harness import DEVICE, error, mamba3, offsets
from hf_models import KINDS, hf, tiny, twin
from models import gradients, ids, small, small_config

FLOAT64 = ("portable", torch.float64)


def test_the_docstrings():
    assert all(getattr(hf, name).__doc__ for name in hf.__all__)
    scope = {"torch": torch, "mamba3": mamba3}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(hf.Mamba3ForCausalLM), scope, "hf", None, None)
    assert doctest.DocTestRunner().run(example) == (0, 4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("side", ["none", "left", "right"])
def test_it_computes_what_mamba3lm_does(kind, training, side):
    plain, tokens = small(FLOAT64, **KINDS[kind]), ids(2, 8)
    model, mask = twin(plain).train(training), torch.ones_like(tokens)
    mask[0, {"none": slice(0), "left": slice(3), "right": slice(5, 8)}[side]] = 0
    got, want = model(tokens, mask, labels=tokens), plain(tokens, tokens, attention_mask=mask)
    assert isinstance(got, transformers.utils.ModelOutput) and (got.cache is None) == training
    torch.testing.assert_close((got.loss, got.logits), (want.loss, want.logits))
    torch.testing.assert_close(gradients(model, got.loss), gradients(plain, want.loss))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_attn_implementation_changes_no_result(attention, tmp_path):
    model, tokens = tiny("hybrid"), ids(2, 8)
    model.save_pretrained(tmp_path)
    opened = hf.Mamba3ForCausalLM.from_pretrained(tmp_path, attn_implementation=attention).to(DEVICE)
    assert torch.equal(opened(tokens).logits, model(tokens).logits)


def flattened(pieces, **options):
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": piece} for piece in pieces])
    return {name: x.to(DEVICE) if isinstance(x, torch.Tensor) else x for name, x in batch.items()}


@pytest.mark.parametrize("kind", ["mamba3", "hybrid"])
@pytest.mark.parametrize("key", ["position_ids", "cu_seq_lens_q", "seq_idx"])
def test_packed_rows(kind, key):
    plain, tokens, lengths = small(FLOAT64, **KINDS[kind]), ids(1, 12), [4, 1, 1, 2, 4]
    model, want = twin(plain), plain(tokens, tokens, offsets(lengths))
    options = {"return_position_ids": key == "position_ids", "return_seq_idx": key == "seq_idx"}
    batch = flattened(tokens[0].cpu().split(lengths), **options, return_flash_attn_kwargs=key == "cu_seq_lens_q")
    rows = {name: x.view(2, 6) if getattr(x, "shape", None) == (1, 12) else x for name, x in batch.items()}
    for given in (batch, rows, rows | {"labels": tokens.view(2, 6)}):
        got = model(**given)
        assert got.cache is None
        torch.testing.assert_close((got.loss, got.logits.view_as(want.logits)), (want.loss, want.logits))
    with pytest.raises(ValueError, match="these rows are packed"):
        model(**batch, use_cache=True)


def test_positions_at_padding_start_no_sequence():
    model, tokens = twin(small(FLOAT64)), ids(2, 7)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1, 1, 0, 1, 1, 0, 0]], device=DEVICE)
    for positions in ((mask.cumsum(1) - 1).masked_fill(mask == 0, 1), torch.arange(7, device=DEVICE)[None]):
        got = model(tokens, mask, positions)
        assert got.cache is not None and torch.equal(got.logits, model(tokens, mask).logits)
    positions = torch.tensor([[0, 0, 0, 1, 0, 1, 2], [0, 1, 0, 0, 1, 0, 0]], device=DEVICE)
    want = model(tokens[mask == 1][None], cu_seq_lens_q=offsets((2, 3, 2, 2))).logits[0]
    torch.testing.assert_close(model(tokens, mask, positions).logits[mask == 1], want)


def test_embeddings_kept_logits_and_tuples():
    model, tokens = tiny(), ids(2, 7)
    want = model(tokens, labels=tokens, use_cache=False)
    embeds = model.get_input_embeddings()(tokens)
    loss, logits = model(inputs_embeds=embeds, labels=tokens, logits_to_keep=2, use_cache=False, return_dict=False)
    assert torch.equal(loss, want.loss) and error(logits, want.logits[:, -2:]) < 1e-5
    kept = torch.tensor([0, 3], device=DEVICE)
    assert error(model(tokens, logits_to_keep=kept).logits, want.logits[:, kept]) < 1e-5


def test_the_divisor_and_shifted_labels():
    model, tokens, mask = twin(small(FLOAT64)), ids(2, 7), torch.ones_like(ids(2, 7))
    mask[0, :2] = 0
    logits = model(tokens, mask).logits
    total = cross_entropy(logits[0, 2:-1], tokens[0, 3:], reduction="sum")
    total += cross_entropy(logits[1, :-1], tokens[1, 1:], reduction="sum")
    for items in (25, torch.tensor(25, device=DEVICE)):
        torch.testing.assert_close(model(tokens, mask, labels=tokens, num_items_in_batch=items).loss, total / 25)
    got = model(tokens, mask, shift_labels=ids(2, 7, seed=1))
    torch.testing.assert_close(got.loss, cross_entropy(logits[mask == 1], ids(2, 7, seed=1)[mask == 1]))
    torch.testing.assert_close(got.logits, logits)


def test_a_training_step_computes_no_logits_until_they_are_read(monkeypatch):
    utils = pytest.importorskip("accelerate.utils")
    model, tokens, widths = tiny().train(), ids(2, 7), []
    want, linear = model(tokens).logits, torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, w, b=None: widths.append(len(w)) or linear(x, w, b))
    output = utils.convert_to_fp32(model(tokens, labels=tokens))
    assert output[0] is output["loss"] and list(output) == ["loss", "logits"] and widths and 56 not in widths
    assert output.logits is output[1] is output["logits"] is output.get("logits") is output.to_tuple()[1]
    assert torch.equal(output.logits, want) and output.logits.requires_grad and widths.count(56) == 1


@pytest.mark.parametrize("kind", ["mamba3", "mhc"])
def test_hidden_states(kind):
    model, tokens, mask = tiny(kind), ids(2, 7), torch.ones_like(ids(2, 7))
    mask[0, :2] = 0
    output, alone = (
        model(tokens, mask, output_hidden_states=True),
        model.backbone(tokens[:1, 2:], output_hidden_states=True),
    )
    first, second, last = output.hidden_states
    assert all(error(a[:1, 2:], b) < 1e-4 for a, b in zip(output.hidden_states, alone.hidden_states, strict=True))
    assert error(first[1], model.backbone.embedding(tokens[1])) < 1e-6
    assert torch.equal(model.lm_head(last), output.logits)
    if kind == "mamba3":
        assert error(second[1:], sum(model.backbone.layers[0](first[1:]))) < 1e-4


@pytest.mark.parametrize(("reentrant", "every", "repeated"), [(False, 1, 2), (True, 1, 2), (False, 2, 1)])
def test_activation_checkpointing(reentrant, every, repeated):
    model, tokens, calls = tiny().train(), ids(2, 7), []
    model.backbone.embedding.requires_grad_(False)
    want = gradients(model, model(tokens, tokens > 9, labels=tokens).loss)
    for mixer in model.backbone.mixers():
        mixer.register_forward_pre_hook(lambda *_: calls.append(1))
    model.activation_checkpointing_enable({"use_reentrant": reentrant}, every_n_layers=every)
    assert error(gradients(model, model(tokens, tokens > 9, labels=tokens).loss), want) < 1e-5
    assert model.is_activation_checkpointing and len(calls) == 2 + repeated


def test_a_compiled_training_step(fresh_compiler):
    model, tokens = tiny(n_layer=1).train(), ids(2, 7)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    got, want = (f(tokens, tokens > 9, labels=tokens, num_items_in_batch=tokens.sum()) for f in (compiled, model))
    assert error(got.logits, want.logits) < 1e-4
    assert error(gradients(model, got.loss), gradients(model, want.loss)) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_initial_weights_are_drawn_as_mamba3lms_are(kind):
    config = small_config(**KINDS[kind] | {"d_model": 128})
    torch.manual_seed(0)
    got = hf.Mamba3ForCausalLM._from_config(hf.Mamba3Config(**config.to_dict()), dtype=torch.bfloat16).state_dict()
    want = mamba3.Mamba3LM(config, dtype=torch.bfloat16).state_dict()
    assert {name: x.dtype for name, x in got.items()} == {name: x.dtype for name, x in want.items()}
    for name, x in want.items():
        if x.numel() > 1000 or x.min() == x.max():
            assert got[name].float().abs().mean().item() == pytest.approx(x.float().abs().mean().item(), rel=0.1), name


@pytest.mark.parametrize(
    ("given", "kind", "message"),
    [
        (lambda x: {"cache": transformers.DynamicCache()}, TypeError, "cache must be a Mamba3Cache"),
        (lambda x: {"past_key_values": ()}, TypeError, "cache must be a Mamba3Cache"),
        (lambda x: {"attention_mask": x[:, None, None]}, ValueError, "attention_mask must have the shape"),
        (lambda x: {"position_ids": x[:, 1:]}, ValueError, "position_ids must have the shape"),
        (lambda x: {"seq_idx": x.float()}, TypeError, "seq_idx must be"),
        (lambda x: {"labels": x[:1]}, ValueError, "labels must have the shape"),
        (lambda x: {"inputs_embeds": x}, TypeError, "either input_ids or inputs_embeds"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input(given, kind, message):
    with pytest.raises(kind, match=message):
        tiny()(ids(2, 6), **given(ids(2, 6)))


def test_a_keyword_without_effect_warns():
    with pytest.warns(UserWarning, match="ignores the unknown keyword 'output_attentions'"):
        tiny()(ids(2, 6), output_attentions=True)
