"""The gated norm's module, the packed states of the convolution, the references for decoding, and the SISO step."""

import pytest
import torch

from harness import DEVICE, Case, assert_close, draw, error, mamba3, named, offsets, truth
from plain_mixer import normal, plain_conv, plain_norm

ssd = mamba3.ssd


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("options", [{}, {"eps": 0.1, "group_size": 8, "norm_before_gate": False}], ids=str)
def test_the_norm(options):
    norm, (x, z) = ssd.RMSNorm(16, **options, device=DEVICE), normal(2, 3, 16)
    assert list(norm.state_dict()) == ["weight"] and norm.bias is None and (norm.weight == 1).all()
    norm.weight.detach().normal_()
    for gate in (z, None):
        assert error(norm(x, gate), plain_norm(x, norm.weight, z=gate, **{"eps": 1e-5} | options)) < 1e-5


@pytest.mark.parametrize("function", [ssd.causal_conv1d_varlen_states, ssd.causal_conv1d_varlen_states_ref])
def test_packed_states(function):
    x = torch.arange(1.0, 10, device=DEVICE)[:, None] * torch.tensor([1, -1], device=DEVICE)
    states = function(x, offsets((2, 0, 5, 1)), 3)
    assert states[:, 0].tolist() == (-states[:, 1]).tolist() == [[0, 1, 2], [0, 0, 0], [5, 6, 7], [0, 0, 8]]
    assert states.mT.is_contiguous()
    assert function(x[:0], offsets((0,)), 3).tolist() == [[[0] * 3] * 2]


def test_bad_offsets_of_packed_states():
    with pytest.raises(ValueError, match="from 0 to at most S = 4"):
        ssd.causal_conv1d_varlen_states(torch.ones(4, 2), torch.tensor([0, 5]), 3)


@pytest.mark.parametrize(("S", "W", "activation"), [(7, 4, "silu"), (2, 4, None), (3, 1, None)])
def test_the_convolutions_reference(S, W, activation):
    x, weight, bias, initial, out = normal(2, 8, S), normal(8, W), normal(8), *normal(2, 2, 8, W - 1)
    got, final = ssd.causal_conv1d_ref(x, weight, bias, initial, True, out, activation)
    want, last = plain_conv(x, weight, bias, None, initial, True, activation)
    assert error(got, want) < 1e-6 and final is out and torch.equal(final, last)
    assert error(ssd.causal_conv1d_ref(x, weight), plain_conv(x, weight)) < 1e-6


@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize("tokens", [(), (2,), (7,)], ids=str)
def test_the_reference_of_the_convolutions_update(ring, tokens):
    x, state, weight, bias = normal(2, 8, *tokens), normal(2, 8, 5), normal(8, 4), normal(8)
    options, twin = (weight, bias, "silu", torch.tensor([3, 11], device=DEVICE) if ring else None), state.clone()
    assert error(ssd.causal_conv1d_update_ref(x, state, *options), ssd.causal_conv1d_update(x, twin, *options)) < 1e-5
    assert torch.equal(state, twin)


@pytest.mark.parametrize(("H", "G"), [((4,), (2,)), ((4,), ()), ((), ())], ids=["groups", "one group", "no heads"])
@pytest.mark.parametrize("extras", [True, False])
def test_the_reference_of_the_state_update(H, G, extras):
    state, (x, dt, z), (B, C), (D, bias) = (
        normal(3, *H, 8, 16),
        normal(3, 3, *H, 8),
        normal(2, 3, *G, 16),
        normal(2, *H, 8),
    )
    arguments = (x, dt.abs(), -normal(*H, 8, 16).abs(), B, C, *((D, z, bias, True) if extras else ()))
    twin = state.clone()
    assert error(ssd.selective_state_update_ref(state, *arguments), ssd.selective_state_update(twin, *arguments)) < 1e-5
    assert error(state, twin) < 1e-5


@pytest.mark.parametrize("initial", [True, False])
def test_the_siso_step(target, initial):
    problem = draw(Case(S=3, G=2, R=1, mimo=False, rotary="interleaved", initial=initial, final=True), target.dtype)
    a, ys, states = problem.inputs, [], None
    if initial:  # k is float32, as upstream's step returns it
        states = [a["initial.angle"], a["initial.ssm"], a["initial.k"][:, 0].float(), a["initial.v"]]
    for t in range(3):
        vectors, scalars = (
            (a["q"][:, t, 0], a["k"][:, t, 0], a["v"][:, t]),
            (a[x][..., t] for x in ("adt", "dt", "trap")),
        )
        others = a["q_bias"][:, 0], a["k_bias"][:, 0], a["angles"][:, t], a["D"], a["z"][:, t]
        y, states = mamba3.mamba3_siso_step(*vectors, *scalars, *others, states)
        ys.append(y)
    angle, ssm, k, v = states
    assert [x.dtype for x in (y, *states)] == [target.dtype, *[torch.float32] * 3, target.dtype]
    got = named((torch.stack(ys, dim=1), mamba3.State(angle, ssm, k[:, None], v)))
    assert_close(got, truth(problem, gradients=False), target.dtype)  # from the initial state, which is as it was
