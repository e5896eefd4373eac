"""The convolution and the gated norm from torch's own operators, and their comparison with ours in float64."""

from contextlib import nullcontext
from itertools import pairwise

import torch
from torch.nn import functional

from harness import DEVICE, GPU, assert_close, backpropagate, floating, poisoned, widened

# One rounding of the result, and float32 arithmetic.
LIMITS = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 2e-6, torch.float64: 1e-13}
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def numbered(*rows):
    """seq_idx from each row's lengths. Numbers come back, since only a change counts."""
    return torch.tensor([[i % 2 for i, n in enumerate(row) for _ in range(n)] for row in rows], device=DEVICE).int()


def plain_conv(x, weight, bias=None, seq_idx=None, initial_states=None, return_final_states=False, activation=None):
    """Each sequence alone. Padding gives zeros."""
    if seq_idx is not None:
        x = x.masked_fill(seq_idx[:, None] < 0, 0)
        if initial_states is not None:
            initial_states = initial_states.masked_fill(seq_idx[:, None, :1] < 0, 0)
    (batch, C, S), kept = x.shape, weight.shape[1] - 1
    rows, finals = [], []
    for b in range(batch):
        ids = [0] * S if seq_idx is None else seq_idx[b].tolist()
        outs = []
        for start, end in pairwise([0, *(t for t in range(1, S) if ids[t] != ids[t - 1]), S]):
            before = initial_states[b] if start == 0 and initial_states is not None else x.new_zeros(C, kept)
            history = torch.cat((before, x[b, :, start:end]), dim=1)
            outs.append((history.unfold(1, kept + 1, 1) * weight[:, None]).sum(-1))
        rows.append(torch.cat(outs, dim=1))
        finals.append(history[:, history.shape[1] - kept :])
    out = torch.stack(rows) + (0 if bias is None else bias[:, None])
    out = out if activation is None else functional.silu(out)
    out = out if seq_idx is None else out.masked_fill(seq_idx[:, None] < 0, 0)
    return (out, torch.stack(finals)) if return_final_states else out


def plain_norm(x, weight, bias=None, z=None, eps=1e-6, group_size=None, norm_before_gate=True):
    gate, size = 1 if z is None else functional.silu(z), group_size or x.shape[-1]
    u = x if norm_before_gate else x * gate
    out = functional.rms_norm(u.unflatten(-1, (-1, size)), (size,), eps=eps).flatten(-2) * weight
    return (out if bias is None else out + bias) * (gate if norm_before_gate else 1)


def differentiate(function, arguments, wrt=None):
    """The results and the gradients. The cotangents depend on the shapes alone, and are exact in every dtype."""
    names = wrt or [name for name, x in arguments.items() if floating(x)]
    leaves = {name: arguments[name].detach().requires_grad_() for name in names}
    results = function(**arguments | leaves)
    results = dict(zip(("y", "final"), results if isinstance(results, tuple) else (results,), strict=False))
    generator = torch.Generator().manual_seed(1)
    cotangents = {
        name: torch.empty_like(x).copy_(torch.randint(-64, 65, x.shape, generator=generator) / 32)
        for name, x in results.items()
        if x.requires_grad
    }
    return backpropagate(results, leaves, cotangents, materialize_grads=True)


def compare(function, plain, arguments, backend):
    with nullcontext() if GPU and backend == "portable" else poisoned():
        got = differentiate(function, arguments | {"backend": backend})
    want = differentiate(plain, widened(arguments))
    assert got.keys() == want.keys()
    assert got["y"].dtype == arguments["x"].dtype
    for name, x in got.items():
        # The final states' gradient is added to x's after both were rounded.
        roundings = 2 if "final" in got and name in ("grad.x", "grad.initial_states") else 1
        assert_close({name: x}, {name: want[name]}, x.dtype, limit=roundings * LIMITS[x.dtype])
    return got


def with_gradients(function, arguments):
    """Like `differentiate`, but nothing comes from the host."""
    leaves = {name: x.detach().requires_grad_() for name, x in arguments.items() if floating(x)}
    y = function(**arguments | leaves)
    return backpropagate({"y": y}, leaves, {"y": y.detach()})
