"""Inputs whose gradients are what is left of much larger terms."""

import math
from dataclasses import replace

import pytest
import torch

from harness import GPU, Case, Target, check, draw, error, needs_gpu, run, tolerance, truth

SISO = Case(B=1, H=2, N=128, R=1, Na=32, rotary="interleaved", mimo=False)


@pytest.mark.parametrize("seed", range(4 if GPU else 1))
def test_the_norm_of_values_with_a_mean(seed, backend):
    """Biases near 1 make every q · k positive, so the mean of v adds up in Y, and the norm's gradient removes it."""
    case = Case(B=1, S=4096 if GPU else 1024, H=4 if GPU else 1, N=128, Na=32, norm=True, initial=True, seed=seed)
    problem = draw(case, torch.bfloat16)
    biases = {name: 1 + 0.1 * problem.inputs[name] for name in ("q_bias", "k_bias")}
    check(Target(backend, torch.bfloat16), problem.with_inputs(biases | {"v": problem.inputs["v"] + 2}))


@needs_gpu
def test_a_slow_decay_over_66000_tokens():
    problem = draw(replace(SISO, S=66_000), torch.bfloat16)
    adt = torch.full_like(problem.inputs["adt"], math.log(0.9999))
    check(Target("cuda", torch.bfloat16), problem.with_inputs({"adt": adt}))


def with_keys_rounded_after_rotation(problem):
    """In float64, with a k for each head that the bias and the rotation turn into bfloat16 numbers."""
    x = {name: x.double() for name, x in problem.inputs.items()}
    theta = (math.pi * x["angles"].tanh() * x["dt"].mT[..., None]).cumsum(1)
    rotation = torch.polar(torch.ones_like(theta), theta)[:, :, None]
    bias, rotated = x["k_bias"].transpose(0, 1), 2 * theta.shape[-1]

    def rotate(k, by):
        pairs = torch.view_as_complex(k[..., :rotated].unflatten(-1, (-1, 2)).contiguous())
        return torch.cat([torch.view_as_real(pairs * by).flatten(-2), k[..., rotated:]], -1)

    k = rotate(rotate(x["k"] + bias, rotation).bfloat16().double(), rotation.conj()) - bias
    return problem.with_inputs({"k": k, "q": x["q"].expand_as(k)})


def test_one_token_repeated(backend):
    """Every token then rounds alike, so nothing averages out, and the gradient of trap is a small difference.

    A gradient may pass its bound only where moving the inputs by their own rounding moves float64's as far. The
    kernels' gradient of dt is the documented exception: rotating keys cancel in the state, and their rounding does not.
    The state's update rounds two operands, so it is held to twice what rounding K alone does to float64's.
    """
    S = 16_000 if GPU else 4000
    one, many = draw(replace(SISO, S=1), torch.bfloat16), draw(replace(SISO, S=S), torch.bfloat16)

    def repeated(inputs):
        return many.with_inputs({name: x.expand_as(many.inputs[name]).contiguous() for name, x in inputs.items()})

    def moved(seed):
        generator, inputs = torch.Generator().manual_seed(seed), {name: x.double() for name, x in one.inputs.items()}
        for name in "qkv":
            x = inputs[name]
            ulp = torch.finfo(torch.bfloat16).eps * torch.exp2(x.abs().log2().floor())
            inputs[name] = x + ulp * (torch.rand(x.shape, generator=generator).to(x) - 0.5)
        return truth(repeated(inputs))

    got, want = run(Target(backend, torch.bfloat16), repeated(one.inputs)), truth(repeated(one.inputs))
    others = [moved(seed) for seed in range(4)]
    rounded_keys = truth(with_keys_rounded_after_rotation(repeated(one.inputs)))
    for name, exact in want.items():
        shift = max(error(other[name], exact) for other in others)
        if name == "grad.dt" and backend == "cuda":
            shift = 2 * error(rounded_keys[name], exact)
        assert error(got[name], exact) <= max(tolerance(name, torch.bfloat16), shift), (name, shift)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_norm_of_one_token_after_a_state(dtype, backend):
    """Y is then mostly the state's share, and the norm hides how far that has decayed."""
    case = replace(SISO, B=8, S=1, H=4, P=128, N=256, gate=False, norm=True, initial=True)
    problem = draw(case, dtype)
    got, want = run(Target(backend, dtype), problem), truth(problem)
    assert error(got["grad.adt"], want["grad.adt"]) <= tolerance("grad.adt", dtype)
