"""Mamba-2 token by token in float64: the truth for the references and the stages."""

from pathlib import Path

import torch
import torch.nn.functional as F

from harness import DEVICE, backpropagate


def recurrence(x, dt, A, B, C=None, D=None, z=None, initial=None):
    """y (None without C) and the final state. dt is the finished step, (batch, S, H)."""
    x, dt, A, B, C, D, z, initial = (t if t is None else t.double() for t in (x, dt, A, B, C, D, z, initial))
    batch, S, H, P = x.shape
    B, C = (t if t is None else t.repeat_interleave(H // B.shape[2], dim=2) for t in (B, C))
    state = x.new_zeros(batch, H, P, B.shape[-1]) if initial is None else initial
    decays, inputs, rows = (dt * A).exp(), dt[..., None] * x, [x[:, :0]]
    for t in range(S):
        state = torch.addcmul(decays[:, t, :, None, None] * state, inputs[:, t, :, :, None], B[:, t, :, None, :])
        if C is not None:
            rows.append((state * C[:, t, :, None, :]).sum(-1)[:, None])
    if C is None:
        return None, state
    y = torch.cat(rows, dim=1)
    if D is not None:
        y = y + D.view(H, -1) * x
    return y if z is None else y * F.silu(z), state


def draw_scan(dtype, batch=2, S=50, H=4, G=2, P=32, N=32, seed=0):
    """dt = softplus(randn − 2), A uniform in (−1, 0), the rest standard normal. The same on any device."""
    generator = torch.Generator().manual_seed(seed)
    wide = torch.promote_types(dtype, torch.float32)

    def normal(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(dtype).to(DEVICE)

    return {
        "x": normal(batch, S, H, P),
        "dt": F.softplus(normal(batch, S, H, dtype=wide) - 2),
        "A": -torch.rand(H, generator=generator).to(wide).to(DEVICE),
        "B": normal(batch, S, G, N),
        "C": normal(batch, S, G, N),
        "D": normal(H, P, dtype=wide),
        "z": normal(batch, S, H, P),
        "initial": normal(batch, H, P, N, dtype=wide),
    }


def with_gradients(function, inputs, seed=1):
    """The results of function(**inputs), a dictionary, and the gradients of a random linear form of them."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    results = function(**leaves)
    generator = torch.Generator().manual_seed(seed)
    # Every dtype holds these cotangents exactly.
    cotangents = {
        name: (torch.randn(x.shape, generator=generator) * 16).round().div(16).to(x) for name, x in results.items()
    }
    return backpropagate(results, leaves, cotangents, materialize_grads=True)


def recorded():
    """The tensors of `ssd_a`."""
    from safetensors.torch import load_file

    return load_file(Path(__file__).parents[1] / "fixtures/ssd_a.safetensors", device=DEVICE)
