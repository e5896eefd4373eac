"""Random arguments for each function of `mhc`, and their comparison with the references in float64."""

import math
from contextlib import nullcontext

import torch

from harness import DEVICE, GPU, assert_close, backpropagate, mamba3, poisoned, widened

mhc = mamba3.mhc
BF16 = torch.bfloat16
NAMES = ("mhc_post", "mhc_pre", "mhc_head", "sinkhorn_normalize", "expand_to_mhc")
# Relative L2 errors, by the result's dtype: one rounding to 16 bits, and the package's promise for float32.
LIMITS = {BF16: 2**-8, torch.float16: 2**-11, torch.float32: 1e-5, torch.float64: 1e-11}


def seeded(seed, size):
    """A small problem is the same on any device."""
    return torch.Generator(DEVICE if size > 2**21 else "cpu").manual_seed(seed)


def draw(name, lead=(2, 5), n=4, h=48, dtype=BF16, weighted=False):
    """The function's keywords."""
    generator = seeded(0, math.prod(lead) * h)
    wide = torch.promote_types(dtype, torch.float32)

    def normal(*shape, dtype=wide):
        return torch.randn(shape, generator=generator, device=generator.device).to(DEVICE, dtype)

    if name == "expand_to_mhc":
        return {"hidden": normal(*lead, h, dtype=dtype), "mhc_mult": n}
    if name == "sinkhorn_normalize":
        return {"x": normal(*lead, n, n)}
    residual = normal(*lead, n, h, dtype=dtype)
    if name == "mhc_post":
        mixes = {"post_layer_mix": normal(*lead, n, 1), "comb_res_mix": normal(*lead, n, n)}
        return {"x": normal(*lead, h, dtype=dtype), "residual": residual} | mixes
    M, parts = (n, 1) if name == "mhc_head" else (n * (n + 2), 3)
    projection = {"fn": normal(M, n * h) / (n * h) ** 0.5, "scale": 1 + normal(parts) / 4, "base": normal(M)}
    return {"residual": residual, "mhc_mult": n} | projection | ({"norm_weight": normal(n * h)} if weighted else {})


def connection(residual, fn, scale, base, mhc_mult, branch=torch.clone):
    """What `HyperConnection` computes from these parameters."""
    options = {"mhc_mult": mhc_mult, "post_mult_value": 2.0, "sinkhorn_repeat": 10}
    return mamba3.ops.mhc.api.connect(residual, branch, fn, scale, base, **options)


def each_tensor(function, arguments):
    return {name: function(x) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}


def named(result):
    if isinstance(result, torch.Tensor):
        return {"out": result}
    return {"out": result[0], "post": result[1][0], "comb": result[1][1]}


def cotangent(x):
    """Values that every dtype holds exactly."""
    generator = seeded(1, x.numel())
    return torch.randn(x.shape, generator=generator, device=generator.device).to(BF16).half().to(x)


def with_gradients(function, arguments, cotangent=cotangent):
    arguments = each_tensor(lambda x: x.detach().requires_grad_(), arguments)
    leaves = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    results = named(function(**arguments))
    return backpropagate(results, leaves, each_tensor(cotangent, results))


def reference(name):
    if name == "expand_to_mhc":
        return lambda hidden, mhc_mult: torch.stack([hidden] * mhc_mult, -2)
    return getattr(mhc, f"{name}_ref")


def assert_near(got, want):
    assert got.keys() == want.keys()
    for key, x in got.items():
        assert_close({key: x}, {key: want[key]}, x.dtype, limit=LIMITS[x.dtype])


def check(name, arguments, cotangent=cotangent):
    # On a GPU that mode also changes the matrix products of the PyTorch form.
    with nullcontext() if GPU else poisoned():
        got = with_gradients(getattr(mhc, name), arguments, cotangent)
    assert_near(got, with_gradients(reference(name), widened(arguments), cotangent))
    return got
