"""Mamba-2 in plain PyTorch, to read and to test against. It shares no code with the kernels.

    h_t = exp(dt_t A) h_{t-1} + dt_t x_t ⊗ B_t        y_t = (h_t C_t + D x_t) silu(z_t)

The S tokens lie in c chunks of L, of which the last may be short. Arithmetic is float64 if any argument is, and
float32 otherwise; only the result is rounded. Autograd differentiates all of it, to any order.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.precision import wide_dtype


def chunk_state_ref(B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor) -> Tensor:
    """What each chunk adds to the state: (batch, c, H, P, N) in x's dtype. The arguments are those of `chunk_state`."""
    wide = wide_dtype(B, x, dt, dA_cumsum)
    dA_cumsum = dA_cumsum.to(wide)
    weights = (dA_cumsum[..., -1:] - dA_cumsum).exp() * dt.to(wide)
    with _no_autocast(x):
        states = (weights[..., None] * _by_chunk(x.to(wide), dt)).mT @ _by_chunk(B.to(wide), dt)
    return states.transpose(1, 2).to(x.dtype).contiguous()


def state_passing_ref(
    states: Tensor, dA_chunk_cumsum: Tensor, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The state that enters each chunk, (batch, c, H, dim), and the final one, (batch, H, dim).

    The arguments are those of `state_passing`. Both results have the wider dtype of `states` and `initial_states`.
    """
    wide = wide_dtype(states, dA_chunk_cumsum, initial_states)
    batch, chunks, H, dim = states.shape
    start = states.new_zeros(batch, H, dim) if initial_states is None else initial_states
    decays = dA_chunk_cumsum.to(wide).exp()
    history = [start.to(wide)]
    for c in range(chunks):
        history.append(decays[:, :, c, None] * history[-1] + states[:, c].to(wide))
    stacked = torch.stack(history, dim=1).to(torch.promote_types(states.dtype, start.dtype))
    return stacked[:, :-1], stacked[:, -1]


def chunk_scan_ref(
    B: Tensor,
    C: Tensor,
    x: Tensor,
    dt: Tensor,
    dA_cumsum: Tensor,
    prev_states: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
) -> Tensor:
    """y, of x's shape and dtype. The arguments are those of `chunk_scan`."""
    wide = wide_dtype(B, C, x, dt, dA_cumsum, prev_states, D, z)
    keys, queries, values = (_by_chunk(tokens.to(wide), dt) for tokens in (B, C, x))
    dA_cumsum = dA_cumsum.to(wide)
    # [t, s] is the logarithm of the decay from token s to token t. Masking before exp keeps the gradient finite.
    ahead = torch.ones(dt.shape[-1], dt.shape[-1], dtype=torch.bool, device=x.device).triu(1)
    spans = (dA_cumsum[..., :, None] - dA_cumsum[..., None, :]).masked_fill(ahead, -math.inf)
    with _no_autocast(x):
        inside = (queries @ keys.mT * spans.exp() * dt.to(wide)[..., None, :]) @ values
        carried = dA_cumsum.exp()[..., None] * (queries @ prev_states.to(wide).transpose(1, 2).mT)
    y = (inside + carried).flatten(2, 3)[:, :, : x.shape[1]].transpose(1, 2)
    if D is not None:
        y = y + (D if D.dim() == 2 else D[:, None]).to(wide) * x.to(wide)
    if z is not None:
        y = y * F.silu(z.to(wide))
    return y.to(x.dtype).contiguous()


def ssd_chunk_scan_combined_ref(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
) -> Tensor:
    """y, like x, from a zero state and with no clamp on dt. The arguments are those of `mamba_chunk_scan_combined`."""
    wide = wide_dtype(x, dt, A, B, C, D, z, dt_bias)
    steps = _steps(dt.to(wide), dt_bias, dt_softplus)
    return _scan(x.to(wide), steps, A, B, C, chunk_size, D, z).to(x.dtype)


def mamba_split_conv1d_scan_ref(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
) -> Tensor:
    """A Mamba-2 layer after its input projection. The arguments are those of `mamba_split_conv1d_scan_combined`.

    Returns (batch, S, out) in zxbcdt's dtype, or without a projection (batch, S, M + H·P).
    """
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation must be None, 'silu' or 'swish', got {activation!r}")
    P = D.shape[1] if D.dim() == 2 else headdim
    if P is None:
        raise ValueError("headdim is needed with a D of shape (H,), got None")
    H, G, channels = D.shape[0], ngroups, conv1d_weight.shape[0]
    N, M = (channels - H * P) // (2 * G), (zxbcdt.shape[-1] - channels - H * P - H) // 2
    if N < 1 or channels != H * P + 2 * G * N:
        raise ValueError(f"conv1d_weight must have HP + 2GN rows with (H, P, G) = {(H, P, G)}, got {channels}")
    if M < 0 or zxbcdt.shape[-1] != 2 * M + H * P + channels + H:
        raise ValueError(f"zxbcdt must be 2M + {H * P + channels + H} wide, got {zxbcdt.shape[-1]}")
    wide = wide_dtype(zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, rmsnorm_weight, outproj_weight, outproj_bias)

    mlp_gate, mlp_value, z, xBC, dt = zxbcdt.to(wide).split([M, M, H * P, channels, H], dim=-1)
    xBC = _convolve(xBC, conv1d_weight, conv1d_bias)
    x, B, C = (xBC if activation is None else F.silu(xBC)).split([H * P, G * N, G * N], dim=-1)
    x, B, C = x.unflatten(-1, (H, P)), B.unflatten(-1, (G, N)), C.unflatten(-1, (G, N))
    y = _scan(x, _steps(dt, dt_bias, True).clamp(*dt_limit), A, B, C, chunk_size, D, None).flatten(2)

    if rmsnorm_weight is None:
        y = y * F.silu(z)
    elif norm_before_gate:
        y = _normalise(y, rmsnorm_weight, G, rmsnorm_eps) * F.silu(z)
    else:
        y = _normalise(y * F.silu(z), rmsnorm_weight, G, rmsnorm_eps)
    y = torch.cat((F.silu(mlp_gate) * mlp_value, y), dim=-1)
    if outproj_weight is not None:
        with _no_autocast(y):
            y = F.linear(y, outproj_weight.to(wide), None if outproj_bias is None else outproj_bias.to(wide))
    return y.to(zxbcdt.dtype)


def _steps(dt: Tensor, dt_bias: Tensor | None, softplus: bool) -> Tensor:
    if dt_bias is not None:
        dt = dt + dt_bias.to(dt.dtype)
    return F.softplus(dt, threshold=40) if softplus else dt  # from 40 on it is the identity in float64 too


def _scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int, D: Tensor | None, z: Tensor | None
) -> Tensor:
    """The three stages, on x and finished steps dt in the wide dtype."""
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be positive, got {chunk_size}")
    S = x.shape[1]
    chunks = -(-S // chunk_size)
    dt = F.pad(dt.mT, (0, chunks * chunk_size - S)).unflatten(-1, (chunks, chunk_size))
    dA_cumsum = (dt * A.to(dt.dtype)[:, None, None]).cumsum(-1)
    states = chunk_state_ref(B, x, dt, dA_cumsum)
    entering, _ = state_passing_ref(states.flatten(3), dA_cumsum[..., -1])
    return chunk_scan_ref(B, C, x, dt, dA_cumsum, entering.reshape(states.shape), D, z)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each channel of x (batch, S, channels) with its own taps, of which the last is the present token's."""
    S, width = x.shape[1], weight.shape[1]
    padded = F.pad(x, (0, 0, width - 1, 0))
    y = torch.zeros_like(x) if bias is None else bias.to(x.dtype)
    for tap in range(width):
        y = y + weight[:, tap].to(x.dtype) * padded[:, tap : tap + S]
    return y


def _normalise(y: Tensor, weight: Tensor, groups: int, eps: float) -> Tensor:
    y = y.unflatten(-1, (groups, y.shape[-1] // groups))
    return (y * (y.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2) * weight.to(y.dtype)


def _by_chunk(tokens: Tensor, dt: Tensor) -> Tensor:
    """(batch, S, heads or groups, width) as (batch, H, c, L, width), with zeros past S."""
    _, H, chunks, L = dt.shape
    _, S, groups, _ = tokens.shape
    if chunks * L < S or H % groups != 0:
        raise ValueError(f"dt of shape {tuple(dt.shape)} does not cover {S} tokens in {groups} heads or groups")
    padded = F.pad(tokens.transpose(1, 2), (0, 0, 0, chunks * L - S))
    return padded.repeat_interleave(H // groups, dim=1).unflatten(2, (chunks, L))


def _no_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
