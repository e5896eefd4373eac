"""The gradients of Mamba-2's A and dt_bias, each one sum over all of a head's tokens."""

from dataclasses import replace

import pytest
import torch

from harness import DEVICE, GPU, assert_close, error
from mamba2_problems import Case, draw, run, truth


def drawn(seed):
    generator = torch.Generator().manual_seed(1000 + seed)
    return lambda source, *shape: source(shape, generator=generator).to(DEVICE)


def test_a_loss_on_the_final_state_alone(backend):
    """In seed 51 the gradient of A is 5% off if the kernels round the final state's gradient."""
    for seed in range(100) if GPU else (2, 5, 17, 51, 59, 94):
        problem = draw(Case(batch=1, S=250, H=3, P=64, N=64, skip="", seed=seed), torch.bfloat16)
        random = drawn(seed)
        changed = {"A": -1 - 15 * random(torch.rand, 3), "dt": problem.inputs["dt"] - 2}
        problem = problem.with_inputs(changed | {"dt_bias": random(torch.randn, 3)})
        problem = replace(problem, cotangents={"final": random(torch.randn, 1, 3, 64, 64)})
        problem = problem.with_options(return_final_states=True)
        got, want = run(backend, problem), truth(problem)
        assert_close(got, {name: want[name] for name in ("grad.A", "grad.dt_bias")}, torch.bfloat16, limit=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10 if GPU else 1))
def test_the_gradient_of_log_A_with_small_steps(seed, backend):
    """mamba_ssm's error is 0.18%."""
    problem = draw(Case(batch=2, S=512, H=16, P=64, N=128 if GPU else 64, seed=seed), torch.bfloat16)
    problem = problem.with_inputs({"dt_bias": drawn(seed)(torch.randn, 16) - 3})
    got, want = (results["grad.A"] * problem.inputs["A"] for results in (run(backend, problem), truth(problem)))
    assert error(got, want) <= 0.0036
