"""Mamba-2's dt and A·dt against autograd in float64."""

import math

import pytest
import torch
from torch.nn.functional import softplus

from harness import DEVICE, assert_close, backpropagate, mamba3, poisoned

steps = mamba3.ops.mamba2_steps


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(2, 70, 37), (1, 1, 1), (3, 32, 64)], ids=str)
@pytest.mark.parametrize("smooth, biased, limit", [(True, True, (0, math.inf)), (False, False, (0.01, 0.9))])
def test_values_and_gradients(smooth, biased, limit, shape, dtype, backend):
    torch.manual_seed(0)
    B, S, H = shape
    inputs = {"raw": torch.randn(B, S, H + 3).to(DEVICE, dtype)[..., 3:], "A": -torch.rand(H, device=DEVICE)}
    inputs |= {"bias": torch.randn(H, device=DEVICE)} if biased else {}
    inputs["raw"][0, 0, 0] = 30 if smooth else 0.5
    cotangents = {"dt": torch.randn(B, H, S, device=DEVICE), "adt": torch.randn(B, S, H, device=DEVICE).mT}

    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    with poisoned():
        dt, adt = steps.forward(
            steps.Steps(leaves["raw"], leaves["A"], leaves.get("bias"), smooth, *limit, dtype, backend)
        )
        got = backpropagate({"dt": dt, "adt": adt}, leaves, cotangents)
    wide = {name: x.double().requires_grad_() for name, x in inputs.items()}
    dt = wide["raw"] + wide.get("bias", 0)
    dt = (softplus(dt) if smooth else dt).clamp(*limit)
    want = backpropagate(
        {"dt": dt.mT, "adt": (dt * wide["A"]).mT}, wide, {n: x.double() for n, x in cotangents.items()}
    )
    assert_close(
        {"y": got.pop("grad.raw")}, {"y": want.pop("grad.raw")}, dtype, limit=1e-6 if dtype.itemsize == 4 else 0.004
    )
    assert_close(got, want, torch.float32, limit=1e-6)
