"""The gradient of a weight that the embedding and the head share. Without a GPU its kernel runs on the emulator."""

import copy

import pytest
import torch

from harness import DEVICE, error, mamba3

VOCABULARY = 4096


def make_model(kind="own"):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "n_layer": 1, "vocab_size": VOCABULARY, "ssm_cfg": {"layer": "Mamba3", "d_state": 16}}
    if kind == "own":
        return mamba3.Mamba3LM(mamba3.Mamba3Config(**sizes), DEVICE)
    pytest.importorskip("transformers")
    return mamba3.hf.Mamba3ForCausalLM(mamba3.hf.Mamba3Config(**sizes)).to(DEVICE).train()


def tokens():
    """One id fills more than a batch of the kernel's, and the table's first and last rows occur."""
    ids = torch.randint(VOCABULARY, (2, 30), generator=torch.Generator().manual_seed(0))
    ids[:, 5:25], ids[0, 0], ids[1, 27:] = 7, 0, VOCABULARY - 1
    return ids.to(DEVICE)


def by_autograd(model):
    """A copy whose embedding has a hook, and so is differentiated by torch."""
    model = copy.deepcopy(model)
    model.backbone.embedding.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [6, 1032])
def test_rows_are_added_with_one_rounding(width, dtype, launched):
    ids = tokens().flatten()
    table, rows = (torch.randint(-99, 99, (n, width), device=DEVICE).to(dtype) for n in (VOCABULARY, len(ids)))
    want = table.double().index_add(0, ids, rows.double()).to(dtype)
    mamba3._runtime.compiled.launch("cuda_add_rows", rows, table, rows, *ids.sort(stable=True))
    assert torch.equal(table, want)


OBJECTIVES = {
    "loss": lambda output: 3 * output.loss,
    "logits": lambda output: output.logits.square().mean(),
    "both": lambda output: output.loss + output.logits.square().mean(),
}


@pytest.mark.parametrize("kind", ["own", "hf"])
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("masked", [False, True])
def test_the_gradient_is_autograds(kind, objective, masked, launched):
    model, ids = make_model(kind), tokens()
    mask = (torch.arange(30, device=DEVICE) >= torch.tensor([[0], [4]], device=DEVICE)) if masked else None

    def gradient(model):
        value = OBJECTIVES[objective](model(ids, labels=ids, attention_mask=mask))
        for _ in range(2):  # the second pass finds what the first kept unchanged, and adds to its result
            value.backward(retain_graph=True)
        return model.lm_head.weight.grad

    want = gradient(by_autograd(model))
    assert "cuda_add_rows" not in launched
    assert error(gradient(model), want) < 1e-6
    assert launched.count("cuda_add_rows") == 2


def test_under_autocast(launched):
    def gradient(model):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(tokens().int(), tokens()).loss
        return torch.autograd.grad(loss, model.lm_head.weight)[0]

    model = make_model()
    assert error(gradient(model), gradient(by_autograd(model))) < 1e-6
    assert launched.count("cuda_add_rows") == 1


def test_a_padding_row_keeps_only_the_heads_gradient(launched):
    model, ids = make_model(), tokens()
    model.backbone.embedding.padding_idx = 7
    got, want = (torch.autograd.grad(m(ids, ids).loss, m.lm_head.weight)[0] for m in (model, by_autograd(model)))
    assert torch.equal(got, want)


def test_a_hook_on_the_backbone_sees_the_ids(launched):
    model, ids, seen = make_model(), tokens(), []
    model.backbone.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    model(ids, ids)
    assert torch.equal(seen[0], ids)


def test_a_second_derivative(launched):
    model, ids = make_model(), tokens()
    x, shared = mamba3.nn.tied.tied_lookup(model.backbone, model.lm_head, ids)
    weight = model.lm_head.weight
    (slope,) = torch.autograd.grad((x.square().sum() + shared.square().sum()) / 2, weight, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), weight)
    assert torch.equal(curvature, (1.0 + ids.flatten().bincount(minlength=VOCABULARY))[:, None].expand_as(weight))


@pytest.mark.parametrize("kind", ["own", "hf"])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_model(kind, backend, launched, fresh_compiler):
    model, ids = make_model(kind), tokens()
    models = by_autograd(model), torch.compile(model, backend=backend, fullgraph=True)
    want, got = (torch.autograd.grad(m(ids, labels=ids).loss, m.lm_head.weight)[0] for m in models)
    assert error(got, want) < 1e-5
    assert launched.count("cuda_add_rows") == 1


def test_one_graph_has_the_eager_bits_at_every_length(launched, fresh_compiler):
    model = make_model().bfloat16()
    run = torch.compile(lambda ids: model(ids, ids).loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for nth, length in enumerate((30, 9)):
        ids = tokens()[:, :length].clone()
        with torch.compiler.set_stance("fail_on_recompile" if nth else "default"):
            got, want = (
                torch.autograd.grad(loss, model.lm_head.weight)[0] for loss in (run(ids), model(ids, ids).loss)
            )
        assert torch.equal(got, want)
    assert launched.count("cuda_add_rows") == 4
