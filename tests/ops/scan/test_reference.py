"""The reference is the root of every comparison, so it is held to values worked out on paper."""

import math

import pytest
import torch

from harness import STATEFUL, Case, assert_close, draw, evaluate, mamba3, outputs, truth


@pytest.mark.parametrize("rotary, partner", [("half", 2), ("interleaved", 1)])
def test_two_tokens_on_paper(rotary, partner):
    # Each token turns pair 0 by π · ½ · 1, halves the state, and has λ = ¾. The keys are e₀ and the values 2 and 3:
    # K₁ = e_partner, K₂ = −e₀, S₁ = 1.5 K₁, S₂ = ½ (1.5 + ¼ · 2) K₁ + ¾ · 3 K₂.
    # The queries are e₀ and e₀ − 2 e_partner: Q₁ = K₁, Q₂ = −e₀ + 2 e_partner.
    def full(value, *shape):
        return torch.full(shape, value, dtype=torch.float64)

    e = torch.eye(4, dtype=torch.float64)
    y, state = mamba3.reference.forward(
        q=torch.stack((e[0], e[0] - 2 * e[partner])).view(1, 2, 1, 1, 4),
        k=full(0, 1, 2, 1, 1, 4),
        v=torch.tensor([2.0, 3.0], dtype=torch.float64).view(1, 2, 1, 1),
        q_bias=full(0, 1, 1, 4),
        k_bias=e[0].view(1, 1, 4),
        mimo_v=None,
        mimo_o=None,
        angles=full(math.atanh(0.5), 1, 2, 1, 1),
        adt=full(math.log(0.5), 1, 1, 2),
        dt=full(1, 1, 1, 2),
        trap=full(math.log(3), 1, 1, 2),
        D=full(10, 1),
        rotary=rotary,
        return_state=True,
    )
    assert y.flatten().tolist() == pytest.approx([1.5 + 20, 2.25 + 2 + 30])
    assert state.angle.item() == pytest.approx(math.pi)
    torch.testing.assert_close(state.ssm.flatten(), e[partner] - 2.25 * e[0])
    torch.testing.assert_close(state.k.flatten(), -e[0])
    assert state.v.item() == 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_any_dtype(dtype):
    problem = draw(Case(lengths=(9, 0, 21), P=16, N=32, norm=True, initial=True, final=True), dtype)
    got = evaluate(mamba3.reference.forward, problem)
    assert [got[name].dtype for name in ("y", "state.ssm", "state.k")] == [dtype, torch.float32, dtype]
    assert_close(got, truth(problem), dtype)


def test_returned_state_is_a_copy():
    problem = draw(STATEFUL, torch.float32)
    got = outputs(mamba3.reference.forward, problem)
    before = problem.inputs["v"].clone()
    got["state.v"].zero_()
    assert torch.equal(problem.inputs["v"], before)
