"""`kernels.kernelize` on plain PyTorch models."""

from dataclasses import replace

import kernels
import pytest
import torch
from torch import nn

from harness import (
    DEVICE,
    STATEFUL,
    assert_close,
    assert_same_bits,
    draw,
    error,
    evaluate,
    keywords,
    mamba3,
    start,
    tokens,
)
from plain_layer import KINDS, PlainMamba3, differentiate, make_input, make_layer


@kernels.use_kernel_forward_from_hub("Mamba3")
class Mixer(PlainMamba3):
    pass


@kernels.use_kernel_forward_from_hub("Mamba3Scan")
class Scan(nn.Module):
    def forward(self, *args, **kwargs):
        return mamba3.reference.forward(*args, **kwargs)


@kernels.use_kernel_forward_from_hub("Mamba3Step")
class Step(nn.Module):
    def forward(self, *args, **kwargs):
        raise NotImplementedError


def kernelized(model, mode):
    names = mamba3.layers.__all__
    mapping = {name: {DEVICE: kernels.LayerRepository("org/mamba3", layer_name=name, version=1)} for name in names}
    with kernels.use_kernel_mapping(mapping):
        return kernels.kernelize(model, mode=mode, device=DEVICE, use_fallback=False)


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_keeps_its_results_and_leaves_the_reference(kind, monkeypatch, fresh_compiler):
    model, u = nn.Sequential(Mixer(make_layer(kind)), nn.Tanh(), Mixer(make_layer())), make_input(2, 15)
    want = differentiate(model, u)
    model = kernelized(model, kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE)
    monkeypatch.delattr(mamba3.reference, "forward")
    assert_close(differentiate(model, u), want, torch.float32)
    if kind == "mimo":
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert_close(differentiate(model, u, compiled), want, torch.float32)


def test_the_scan():
    problem = draw(STATEFUL, torch.bfloat16)
    assert_same_bits(evaluate(kernelized(Scan(), kernels.Mode.TRAINING), problem), evaluate(mamba3.forward, problem))


def test_the_step_is_for_inference_only():
    problem = draw(replace(STATEFUL, S=1), torch.float32)
    given = tokens(keywords(problem), 0)
    del given["return_state"], given["initial_state"]
    y = kernelized(Step(), kernels.Mode.INFERENCE)(**given, state=start(problem))
    assert torch.equal(y, mamba3.step(**given, state=start(problem)))
    with pytest.raises(ValueError, match="support"):
        kernelized(Step(), kernels.Mode.TRAINING)


@kernels.use_kernel_forward_from_hub("mamba3_siso_combined")
class Siso(nn.Module):
    """The signature of the function in transformers' own Mamba-3."""

    def forward(
        self, Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D=None, Z=None, Input_States=None, chunk_size=64,
        return_final_states=False, **kwargs,
    ):  # fmt: skip
        raise NotImplementedError


@pytest.mark.parametrize("gated", [True, False])
def test_single_tokens_of_the_siso_scan_take_the_step(gated, backend, monkeypatch):
    def draw_tokens(S):
        with torch.device(DEVICE):
            Q, K, (V, Z), DT = *torch.randn(2, 2, S, 1, 32), torch.randn(2, 2, S, 2, 16), torch.rand(2, 2, S)
            return [Q, K, V, -DT, DT, DT - 0.5, bias, -bias, torch.randn(2, S, 2, 8), bias[:, 0], Z if gated else None]

    torch.manual_seed(0)
    layer, bias, steps = kernelized(Siso(), kernels.Mode.TRAINING), torch.randn(2, 32, device=DEVICE), []
    step = mamba3.layers.mamba3_siso_step
    monkeypatch.setattr(mamba3.layers, "mamba3_siso_step", lambda *args: steps.append(1) or step(*args))
    prompt, token = draw_tokens(9), draw_tokens(1)
    y, *states = layer(*prompt, return_final_states=True)
    assert torch.equal(y, mamba3.mamba3_siso_combined(*prompt)) and not steps

    before = [x.clone() for x in states]
    got, want = (f(*token, states, return_final_states=True) for f in (layer, mamba3.mamba3_siso_combined))
    assert steps == [1] and all(map(torch.equal, states, before))
    for a, b in zip(got, want, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape) and error(a, b) < 0.01
    assert torch.equal(layer(*token, states), got[0])

    token[2].requires_grad_()
    assert layer(*token, states).requires_grad and steps == [1, 1]
    with pytest.raises(ValueError, match="must have shape"):
        layer(*token[:2], prompt[2], *token[3:], states)
