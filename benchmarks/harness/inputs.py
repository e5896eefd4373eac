"""Random arguments for a case, and the calls that are timed."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from .cases import Case

Arguments = dict[str, Any]
Call = Callable[[], Sequence[torch.Tensor]]


def make_arguments(case: Case, device: torch.device) -> Arguments:
    """The scan's keywords. Every floating tensor is a leaf, so a backward ends at the scan's own gradients."""
    B, S, H, G, P, N, R, Na = case.B, case.S, case.H, case.G, case.P, case.N, case.R, case.Na
    dtype = getattr(torch, case.dtype)
    generator = torch.Generator(device).manual_seed(0)

    def randn(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device, generator=generator)

    if case.mamba2:
        tensors = {name: randn(B, S, G, N, dtype=dtype) for name in "BC"} | {"x": randn(B, S, H, P, dtype=dtype)}
        tensors |= {"dt": randn(B, S, H), "dt_bias": randn(H) - 2, "A": -randn(H).sigmoid(), "D": randn(H)}
        return {name: x.requires_grad_() for name, x in tensors.items()} | {"chunk_size": 256, "dt_softplus": True}

    shapes = {"z": (H, P), "v": (H, P), "k": (R, G, N), "q": (R, G, N)}
    if case.sliced:
        widths = [math.prod(shape) for shape in shapes.values()]
        # The layer's projection also holds dt, A, trap and the angles.
        parts = randn(B, S, sum(widths) + 3 * H + Na, dtype=dtype)[..., : sum(widths)].split(widths, dim=-1)
        tensors = {name: part.unflatten(-1, shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
    else:
        tensors = {name: randn(B, S, *shape, dtype=dtype) for name, shape in shapes.items()}
    dt = F.softplus(randn(B, H, S) - 2)
    tensors |= {
        "q_bias": randn(H, R, N),
        "k_bias": randn(H, R, N),
        "angles": randn(B, S, 1 if case.shared_angles else H, Na).expand(B, S, H, Na),
        "adt": -torch.rand(dt.shape, device=device, generator=generator) * dt,
        "dt": dt,
        "trap": randn(B, H, S, dtype=dtype),
        "D": randn(H),
    }
    if R > 1:
        tensors |= {name: randn(H, R, P) for name in ("mimo_v", "mimo_o", "mimo_z")}
    if case.norm:
        tensors["norm_weight"] = randn(H, P)

    arguments: Arguments = {"mimo_v": None, "mimo_o": None, "rotary": "half" if R > 1 else "interleaved"}
    arguments |= {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    if case.sequences is not None:
        cuts = sorted(random.Random(0).sample(range(1, S), case.sequences - 1))
        arguments["cu_seqlens"] = torch.tensor([0, *cuts, S], dtype=torch.int32, device=device)
    return arguments


def make_call(forward: Callable[..., torch.Tensor], arguments: Arguments, direction: str) -> Call:
    """A "forward" call runs under no_grad and returns y; "both" returns every input's gradient as well."""
    if direction == "forward":
        return torch.no_grad()(lambda: [forward(**arguments)])
    leaves = [value for value in arguments.values() if isinstance(value, torch.Tensor) and value.requires_grad]
    values = arguments["v" if "v" in arguments else "x"]
    dy = torch.randn(values.shape, dtype=values.dtype, device=values.device)

    def both() -> list[torch.Tensor]:
        y = forward(**arguments)
        return [y.detach(), *torch.autograd.grad(y, leaves, dy)]

    return both
