"""`kernels.kernelize` on plain PyTorch models."""

from dataclasses import replace

import kernels
import pytest
import torch
from torch import nn

from harness import DEVICE, STATEFUL, assert_close, assert_same_bits, draw, evaluate, keywords, mamba3, start, tokens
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
