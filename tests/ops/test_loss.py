import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness import DEVICE, GPU, error, mamba3, offsets, poisoned
from models import gradients, ids, small

loss, next_token_loss = mamba3.ops.loss, mamba3.nn.loss.next_token_loss
WORDS = 8216


@pytest.fixture(params=[16, 4])
def sliced(request, backend, monkeypatch):
    """Both forms, with few slices and with so many that their sum is kept wide."""
    monkeypatch.setattr(loss, "slice_rows", lambda hidden, weight: request.param)
    if backend == "portable":
        monkeypatch.setattr(mamba3._runtime.compiled, "unavailable", lambda device: "not wanted")


def problem(dtype, words=WORDS, S=20):
    torch.manual_seed(0)
    hidden = (4 * torch.randn(2, S, 16, device=DEVICE)).to(dtype).requires_grad_()
    labels = torch.randint(words, (2, S), device=DEVICE)
    labels[0, 1:7] = torch.tensor([0, words // 2 - 1, words // 2, words - 1, -100, -100])
    return hidden, nn.Linear(16, words, bias=False, device=DEVICE, dtype=dtype), labels


def plain(logits, labels):
    return cross_entropy(logits[:, :-1].flatten(0, 1).double(), labels[:, 1:].flatten())


def assert_matches(got, want, inputs, allowed):
    assert error(got, want) < allowed
    for a, b in zip(torch.autograd.grad(3 * got, inputs), torch.autograd.grad(3 * want, inputs), strict=True):
        assert error(a, b) < allowed


@pytest.mark.parametrize(("dtype", "allowed"), [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.bfloat16, 0.015)])
@pytest.mark.parametrize("words", [WORDS, 1003])
def test_value_and_gradients(dtype, allowed, words, sliced):
    hidden, head, labels = problem(dtype, words)
    got = next_token_loss(hidden, head, labels, None)
    assert got.dtype == torch.promote_types(dtype, torch.float32)
    assert_matches(got, plain(hidden.double() @ head.weight.double().T, labels), (hidden, head.weight), allowed)


def test_float16_keeps_small_probabilities_for_the_loss_scale(sliced):
    """The rows of words that are nobody's label have only their probabilities for a gradient, of about 1e-7."""
    hidden, head, labels = problem(torch.float16, 1003)
    with torch.no_grad():
        hidden[..., 0], head.weight[:, 0], head.weight[500:], labels[:] = 4, 0, 0, labels % 500
        head.weight[500:, 0] = -2
    wide = head.weight.detach().double().requires_grad_()
    got = torch.autograd.grad(2**12 * next_token_loss(hidden, head, labels, None), head.weight)[0]
    want = torch.autograd.grad(2**12 * plain(hidden.double() @ wide.T, labels), wide)[0]
    assert error(got, want) < 0.002 and error(got[500:], want[500:]) < 0.002


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("T", "words", "d"), [(0, 8, 4), (1, 1, 1), (7, 1003, 5), (3, 70_000, 4)])
def test_backward_scales_the_gradients_with_one_rounding(dtype, T, words, d, backend):
    torch.manual_seed(0)
    inputs = [torch.randn(rows, d, device=DEVICE).to(dtype).requires_grad_() for rows in (T, words)]
    targets, factor = torch.randint(words, (T,), device=DEVICE), torch.tensor(1 / 3, device=DEVICE)
    total, *slopes = loss.token_losses(*inputs, targets, True, True)
    with poisoned():
        got = torch.autograd.grad(total, inputs, factor)
    for gradient, slope in zip(got, slopes, strict=True):
        assert torch.equal(gradient, (slope.float() * (factor / loss._scale(inputs[0]))).to(dtype))


@pytest.mark.parametrize(("dtype", "allowed"), [(torch.float32, 1e-5), (torch.bfloat16, 0.015)])
def test_a_vocabulary_of_several_batches(dtype, allowed, backend):
    """The kernel's block takes 32,768 logits of 16 bits at a time."""
    hidden, head, labels = problem(dtype, 70_001, S=7)
    want = plain(hidden.double() @ head.weight.double().T, labels)
    assert_matches(next_token_loss(hidden, head, labels, None), want, (hidden, head.weight), allowed)


def test_a_graph_traced_without_gradients_trains():
    hidden, head, labels = problem(torch.float32)
    got = loss.token_losses(hidden[0, :-1], head.weight, labels[0, 1:], False, False)[0] / 17
    assert_matches(got, plain(head(hidden[:1]), labels[:1]), (hidden, head.weight), 1e-5)


def test_autocast_rounds_as_the_head_would():
    hidden, head, labels = problem(torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        got, want = next_token_loss(hidden, head, labels, None), plain(head(hidden), labels)
    assert error(got, want) < 1e-4
    assert_matches(got, want, (hidden, head.weight), 0.01)


def test_a_frozen_head(sliced):
    hidden, head, labels = problem(torch.float32)
    head.requires_grad_(False)
    assert_matches(next_token_loss(hidden, head, labels, None), plain(head(hidden), labels), (hidden,), 1e-5)


@pytest.mark.parametrize("change", ["hook", "backward hook", "forward", "wrapper"])
def test_a_changed_head_is_called(change):
    hidden, linear, labels = problem(torch.float32, S=mamba3.nn.loss.ROWS)
    head = nn.Sequential(linear, nn.Tanh()) if change == "wrapper" else linear
    if change == "hook":
        head.register_forward_hook(lambda module, inputs, output: 2 * output)
    if change == "backward hook":
        head.register_full_backward_hook(lambda module, dinputs, doutputs: (2 * dinputs[0],))
    if change == "forward":
        head.forward = lambda x: 2 * x @ linear.weight.T
    got = next_token_loss(hidden, head, labels, None)
    assert_matches(got, plain(head(hidden), labels), (hidden, linear.weight), 1e-5)


class Widest(TorchDispatchMode):
    """The most elements in any result."""

    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.size = max([self.size] + [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)])
        return result


def test_only_a_slice_of_the_logits_exists():
    words, T = 128_256, 128
    torch.manual_seed(0)
    model = mamba3.Mamba3LM(mamba3.Mamba3Config(8, 1, words), DEVICE, mixers={0: nn.Identity})
    tokens = torch.randint(words, (1, T), device=DEVICE)
    with Widest() as outside:
        model(tokens, labels=tokens).loss.backward()
    inputs = model.backbone(tokens)[0].detach(), model.lm_head.weight.detach(), tokens[0]
    with Widest() as inside:  # a mode does not see into an operator
        loss.token_losses.function(*inputs, True, True)
    assert outside.size == inside.size == model.lm_head.weight.numel() == words * T / 16


def test_packed_sequences_score_as_if_alone():
    model, lengths = small(), (0, 5, 1, 0, 9, 3, 0)
    tokens = ids(1, sum(lengths))
    got = model(tokens, tokens, offsets(lengths)).loss
    pieces = [piece for piece in tokens.split(lengths, dim=1) if piece.shape[1] > 1]
    want = sum(plain(model(piece).logits, piece) * (piece.shape[1] - 1) for piece in pieces) / (4 + 8 + 2)
    assert error(got, want) < 1e-5
    assert error(gradients(model, got), gradients(model, want)) < 1e-4


@pytest.mark.parametrize("shape", [(2, 6), (2, 1), (2, 0), (0, 6)])
def test_no_target_gives_zero(shape):
    model, tokens = small(), ids(*shape)
    got = model(tokens, torch.full_like(tokens, -100)).loss
    assert got == 0
    assert not gradients(model, got).any()


@pytest.mark.parametrize("label", [-1, WORDS])
def test_a_label_outside_the_vocabulary(label):
    hidden, head, labels = problem(torch.float32)
    labels[1, 3] = label
    if GPU:
        assert next_token_loss(hidden, head, labels, None).isnan()
        return
    with pytest.raises(ValueError, match=f"labels must be -100 or from 0 to {WORDS - 1}, got {label}"):
        next_token_loss(hidden, head, labels, None)


def test_the_operator_passes_opcheck():
    hidden, head, labels = problem(torch.float32, S=8)
    report = torch.library.opcheck(
        loss.token_losses.overload, (hidden[0].detach().requires_grad_(), head.weight, labels[0], True, True)
    )
    assert set(report.values()) == {"SUCCESS"}


def test_a_tangent_is_refused_and_not_dropped():
    hidden, head, labels = problem(torch.float32)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        next_token_loss(forward_ad.make_dual(hidden, hidden), head, labels, None)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_logits_beside_a_loss_are_those_of_the_call(mode):
    model, tokens = small(), ids(2, 9)
    with mode(), torch.autocast(DEVICE, torch.bfloat16):
        want, output = model(tokens).logits, model(tokens, tokens)
    assert torch.equal(output.logits, want)
    assert (output.logits.dtype, output.logits.requires_grad) == (torch.bfloat16, mode is torch.enable_grad)
    assert output.logits is output.logits
    assert error(output.loss, plain(want, tokens)) < 1e-4


def test_logits_read_after_an_update_say_so():
    model, tokens = small(), ids(2, 9)
    want, output = model(tokens).logits, model(tokens, tokens)
    with torch.no_grad():
        model.lm_head.weight.mul_(2)
    with pytest.warns(UserWarning, match="before the optimizer's step"):
        assert error(output.logits, 2 * want) < 1e-6
