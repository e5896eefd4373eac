"""MHA and Mamba2 on one sequence (S, d_model), spelt out with torch's own operators from the layer's parameters."""

import math

import torch
from torch.nn import functional

from harness import DEVICE, mamba3
from plain_mixer import plain_norm

WIDTH = 32
ROTARY = {"causal": True, "rotary_emb_dim": 8}
SCAN = {"d_state": 16, "headdim": 16}
LAYERS = {
    "grouped": (mamba3.MHA, {"num_heads": 4, "num_heads_kv": 2, "head_dim": 16, "d_conv": 4, **ROTARY}),
    "attention": (mamba3.MHA, {"num_heads": 2, "causal": True, "qkv_proj_bias": False}),
    "interleaved": (
        mamba3.MHA,
        {"num_heads": 4, "num_heads_kv": 1, "mlp_dim": 100, "softmax_scale": 0.6, "d_conv": 2}
        | {"rotary_emb_interleaved": True, "rotary_emb_base": 50, **ROTARY},
    ),
    "bidirectional": (mamba3.MHA, {"num_heads": 2, "rotary_emb_dim": 16}),
    "mamba2": (mamba3.Mamba2, SCAN),
    "unfused": (mamba3.Mamba2, {"ngroups": 2, "norm_before_gate": True, "use_mem_eff_path": False, **SCAN}),
    "unnormed": (
        mamba3.Mamba2,
        {"rmsnorm": False, "D_has_hdim": True, "d_ssm": 32, "dt_limit": (0.1, 0.4), "bias": True}
        | {"conv_bias": False, "d_conv": 3, **SCAN},
    ),
}
CAUSAL = [name for name in LAYERS if name != "bidirectional"]
MAIN = ["grouped", "mamba2"]


def make(name, target):
    """Its weights make the past count: sharp scores, or slow decays and long steps."""
    kind, options = LAYERS[name]
    torch.manual_seed(0)
    if kind is mamba3.Mamba2:
        options = options | {"backend": target.backend, "A_init_range": (0.2, 1), "dt_min": 0.1, "dt_max": 0.5}
    layer = kind(WIDTH, **options, layer_idx=0, dtype=target.dtype)
    with torch.no_grad():
        layer.in_proj.weight.mul_(2)
        if kind is mamba3.Mamba2:
            layer.D.uniform_(-1, 1)
            if layer.rmsnorm:
                layer.norm.weight.uniform_(0.5, 1.5)
    return layer.to(DEVICE)


def plain(layer, x):
    return (plain_attention if isinstance(layer, mamba3.MHA) else plain_mamba2)(layer, x)


def convolved(conv, x):
    return functional.conv1d(x.T, conv.weight, conv.bias, padding=conv.padding, groups=conv.groups).T[: len(x)]


def plain_attention(layer, x):
    H, G, D, width, S = layer.num_heads, layer.num_heads_kv, layer.head_dim, layer.rotary_emb_dim, len(x)
    qkv, mlp = layer.in_proj(x).split([(H + 2 * G) * D, layer.mlp_dim], dim=1)
    qkv = convolved(layer.conv1d, qkv) if layer.d_conv else qkv
    q, k, v = qkv.unflatten(1, (-1, D)).split([H, G, G], dim=1)

    turns = torch.eye(D, dtype=x.dtype, device=x.device).repeat(S, 1, 1)
    for i in range(width // 2):
        a, b = (2 * i, 2 * i + 1) if layer.rotary_emb_interleaved else (i, i + width // 2)
        angle = torch.arange(S, dtype=x.dtype, device=x.device) * layer.rotary_emb_base ** (-2 * i / width)
        turns[:, a, a], turns[:, a, b], turns[:, b, a], turns[:, b, b] = (
            angle.cos(),
            -angle.sin(),
            angle.sin(),
            angle.cos(),
        )
    q, k, group = q @ turns.mT, k @ turns.mT, torch.arange(H, device=x.device) // (H // G)

    scores = torch.einsum("thd,shd->hts", q, k[:, group]) * (layer.softmax_scale or D**-0.5)
    scores = scores + x.new_full((S, S), -math.inf).triu(1) if layer.causal else scores
    y = torch.einsum("hts,shd->thd", scores.softmax(-1), v[:, group]).flatten(1)
    value, gate = mlp.tensor_split(2, dim=1)
    return layer.out_proj(torch.cat((y, value * functional.silu(gate)), dim=1))


def plain_mamba2(layer, u):
    H, P, G, N, M = layer.nheads, layer.headdim, layer.ngroups, layer.d_state, layer.d_inner - layer.d_ssm
    gate, value, z, xBC, dt = layer.in_proj(u).split([M, M, H * P, H * P + 2 * G * N, H], dim=1)
    x, B, C = functional.silu(convolved(layer.conv1d, xBC)).split([H * P, G * N, G * N], dim=1)
    B, C = (keys.unflatten(1, (G, 1, N)).repeat_interleave(H // G, dim=1) for keys in (B, C))
    x, dt = x.unflatten(1, (H, P)), functional.softplus(dt + layer.dt_bias).clamp(*layer.dt_limit)[..., None, None]
    state, ys = 0, []
    for t in range(len(u)):
        state = (-dt[t] * layer.A_log.exp()[:, None, None]).exp() * state + dt[t] * x[t, ..., None] * B[t]
        ys.append((state * C[t]).sum(-1) + layer.D.view(H, -1) * x[t])
    y = torch.stack(ys).flatten(1)
    if layer.rmsnorm:
        y = plain_norm(y, layer.norm.weight, None, z, 1e-5, H * P // G, layer.norm_before_gate)
    else:
        y = y * functional.silu(z)
    return layer.out_proj(torch.cat((functional.silu(gate) * value, y), dim=1))
