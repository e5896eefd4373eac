"""`attention_mask` and `inputs_embeds`: each row's result is the one that it has alone."""

import pytest
import torch

from harness import DEVICE, error, mamba3, offsets
from models import Attention, gradients, ids, limit, small

FLOAT64 = ("portable", torch.float64)
MASKS = {
    "left": ["00011111", "11111111", "00000001"],
    "right": ["11111000", "11111111", "10000000"],
    "anywhere": ["01101100", "00000000", "11110011"],
    "none": ["11111111"] * 3,
}


def mask_of(name):
    return torch.tensor([[bit == "1" for bit in row] for row in MASKS[name]], device=DEVICE)


def joined(tokens, mask):
    return tokens[mask][None], offsets(mask.sum(1).tolist())


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("way", ["ids", "embeddings", "mhc"])
def test_logits_loss_and_gradients(name, way):
    model, tokens, mask = small(FLOAT64, mhc_mult=2 if way == "mhc" else 1), ids(3, 8), mask_of(name)
    alone = [model(row[real][None], row[real][None]) for row, real in zip(tokens, mask, strict=True) if real.any()]
    counts = [x.logits.shape[1] - 1 for x in alone]
    loss = sum(x.loss * count for x, count in zip(alone, counts, strict=True)) / sum(counts)
    logits = torch.cat([x.logits[0] for x in alone])

    given = {"input_ids": tokens.where(mask, -1)}
    if way == "embeddings":
        given = {"inputs_embeds": model.backbone.embedding(tokens).where(mask[..., None], torch.nan)}
    got = model(**given, labels=tokens, attention_mask=mask.long())
    assert not got.logits[~mask].any()
    torch.testing.assert_close((got.loss, got.logits[mask]), (loss, logits))
    torch.testing.assert_close(gradients(model, got.loss + got.logits.sum()), gradients(model, loss + logits.sum()))


@pytest.mark.parametrize("name", MASKS)
@torch.no_grad()
def test_a_cache_and_the_last_positions(name, target):
    model, tokens, mask = small(target), ids(3, 8), mask_of(name)
    row, cu_seqlens = joined(tokens, mask)
    cache, want = model.allocate_inference_cache(3), model.allocate_inference_cache(3)
    last = model(row, cu_seqlens=cu_seqlens, cache=want, last_only=True).logits
    assert error(model(tokens, attention_mask=mask, last_only=True).logits, last) < limit(target.dtype)
    for start, end in (0, 4), (4, 5), (5, 8):
        model(tokens[:, start:end], attention_mask=mask[:, :end], cache=cache)
    assert error(*(model(ids(3, 1), cache=each).logits for each in (cache, want))) < limit(target.dtype)


def test_a_mask_beside_offsets():
    model, tokens, mask = small(FLOAT64), ids(1, 8), mask_of("anywhere")[2:]
    got = model(tokens, tokens, offsets((2, 5)), attention_mask=mask)
    want = model(tokens[mask][None], tokens[mask][None], offsets((2, 3)))
    torch.testing.assert_close((got.loss, got.logits[mask]), (want.loss, want.logits[0]))


def test_padding_on_the_right_needs_no_mixer_that_packs():
    model, tokens = small(mixers={1: Attention}), ids(3, 8)
    assert error(model(tokens, attention_mask=mask_of("right")).logits[:1, :5], model(tokens[:1, :5]).logits) < 1e-4


def test_attention_that_is_not_causal_sees_no_padding():
    model, tokens = small(attn_layer_idx=[0], attn_cfg={"num_heads": 2, "causal": False}), ids(3, 8)
    assert error(model(tokens, attention_mask=mask_of("right")).logits[:1, :5], model(tokens[:1, :5]).logits) < 1e-4


def test_one_compiled_graph_takes_every_mask(fresh_compiler):
    model, tokens = small(FLOAT64, n_layer=1), ids(3, 8)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for call, name in enumerate(MASKS):
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            got, want = (f(tokens, tokens, attention_mask=mask_of(name)) for f in (compiled, model))
        torch.testing.assert_close((got.loss, got.logits), (want.loss, want.logits))
        torch.testing.assert_close(gradients(model, got.loss), gradients(model, want.loss))


@pytest.mark.parametrize("lengths", [None, (3, 0, 4), (8,)], ids=str)
def test_the_count_of_targets(lengths):
    layout = mamba3.nn.layout.Layout(None if lengths is None else offsets(lengths))
    labels = ids(1, 8)
    labels[0, 1] = -100
    assert layout.count_targets(labels) == (4 if lengths == (3, 0, 4) else 6)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda m, x: m(), TypeError, "either input_ids or inputs_embeds, got neither"),
        (lambda m, x: m(x, inputs_embeds=m.backbone.embedding(x)), TypeError, "got both"),
        (lambda m, x: m(inputs_embeds=x), TypeError, "inputs_embeds"),
        (lambda m, x: m(inputs_embeds=x.float()), ValueError, r"inputs_embeds must have shape \(B, S, 32\)"),
        (lambda m, x: m(x, attention_mask=x.tolist()), TypeError, "attention_mask must be a tensor"),
        (lambda m, x: m(x[:, 1:], attention_mask=x), ValueError, "attention_mask must have the shape"),
        (lambda m, x: m(x, attention_mask=x[:, None, None]), ValueError, "attention_mask must have the shape"),
        (
            lambda m, x: m.cpu()(x[:1].cpu(), None, torch.tensor([0, 7]), attention_mask=torch.eye(1, 6)),
            ValueError,
            "cu_seq",
        ),
        (lambda m, x: m(x, attention_mask=x.to("meta")), ValueError, "attention_mask must be on the model's device"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        call(small(), ids(2, 6))
