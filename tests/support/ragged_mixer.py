"""Ragged shapes in the kernels of the convolution and the gated norm, for ragged.py."""

import itertools
import warnings

import torch

from harness import DEVICE, mamba3


def normal(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype)


def train(function, *tensors, **options):
    leaves = [x.requires_grad_() for x in (*tensors, *options.values()) if torch.is_tensor(x) and x.is_floating_point()]
    out = function(*tensors, **options, backend="cuda")
    assert all(x.cpu().isfinite().all() for x in (out, *torch.autograd.grad(out, leaves, out.detach())))


def convolutions(dtype):
    for (C, S, W), channel_last in itertools.product(
        [(8, 1, 4), (3, 13, 2), (264, 62, 3), (2, 4104, 4)], (False, True)
    ):
        x = normal(2, S, C, dtype=dtype).mT if channel_last else normal(2, C, S, dtype=dtype)
        weight, bias, initial = (normal(*shape, dtype=dtype) for shape in ((C, W), (C,), (2, C, W - 1)))
        seq_idx = (torch.arange(2 * S, device=DEVICE) // 5).view(2, S)
        train(mamba3.ssd.causal_conv1d_fn, x, weight)
        train(mamba3.ssd.causal_conv1d_fn, x, weight, bias, seq_idx, initial, activation="silu")


def updates(dtype):
    indices = torch.tensor([2, -1, 10**9 if DEVICE == "cuda" else -1, 0, -1], device=DEVICE)
    for (C, S, L), channel_last in itertools.product([(258, 1, 4), (6, 2, 3), (7, 6, 5)], (False, True)):
        state = normal(3, L, C, dtype=dtype).mT if channel_last else normal(3, C, L, dtype=dtype)
        x, weight = normal(5, S, C, dtype=dtype).mT, normal(C, 4, dtype=dtype)
        for lengths in (None, indices):
            mamba3.ssd.causal_conv1d_update(x, state, weight, None, "silu", lengths, indices, backend="cuda")


def norms(dtype):
    for rows, groups, size in [(1, 1, 8), (7, 3, 72), (5, 2, 520), (140, 1, 8192)]:
        x, z, weight = (normal(*lead, groups * size, dtype=dtype) for lead in ((rows,), (rows,), ()))
        train(mamba3.ssd.rmsnorm_fn, x, weight, z=z, group_size=size, norm_before_gate=rows % 5 == 0)


def mixer():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "mamba3 takes a slower path")
        for dtype in (torch.bfloat16, torch.float32):
            convolutions(dtype)
            updates(dtype)
            norms(dtype)
