"""The Mamba-3 layer in plain PyTorch, written from its description and on the reference scan."""

import torch
from torch import nn
from torch.nn.functional import rms_norm, softplus

from harness import DEVICE, mamba3

SIZES = {"d_model": 32, "d_state": 32, "headdim": 32, "layer_idx": 0}
KINDS = {
    "mimo": {"is_mimo": True},
    "siso": {"ngroups": 2, "rope_fraction": 1.0},
    "mimo with the norm": {"is_mimo": True, "is_outproj_norm": True, "ngroups": 2},
}


def make_layer(kind="mimo", dtype=torch.float32, **options):
    """Every parameter is moved off its initial value, so that no two are alike."""
    torch.manual_seed(0)
    layer = mamba3.Mamba3(**SIZES | KINDS[kind] | options, dtype=dtype)
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            parameter += (0 if "proj" in name else 0.3) * torch.randn_like(parameter)
        layer.dt_bias += 3
    return layer.to(DEVICE)


def make_input(B, S, dtype=torch.float32):
    return torch.randn(B, S, SIZES["d_model"], generator=torch.Generator().manual_seed(1)).to(DEVICE, dtype)


class PlainMamba3(nn.Module):
    """A copy of a layer's parameters and sizes, with none of its code."""

    def __init__(self, layer):
        super().__init__()
        ours = ("backend", "batch_invariant", "training")
        vars(self).update({name: x for name, x in vars(layer).items() if name[0] != "_" and name not in ours})
        for name, parameter in layer.named_parameters(recurse=False):
            setattr(self, name, nn.Parameter(parameter.detach().clone()))
        for name, child in layer.named_children():
            module = nn.Linear(1, 1, bias=False) if "proj" in name else nn.Module()
            module.weight = nn.Parameter(child.weight.detach().clone())
            setattr(self, name, module)

    def forward(self, u, seq_idx=None, cu_seqlens=None, inference_params=None):
        B, S, _ = u.shape
        H, P, N, R, G = self.nheads, self.headdim, self.d_state, self.mimo_rank, self.num_bc_heads
        widths = [H * P, H * P, R * G * N, R * G * N, H, H, H, self.num_rope_angles]
        z, v, k, q, dt, a, trap, angles = self.in_proj(u).split(widths, dim=-1)
        dt = softplus(dt + self.dt_bias)
        A = -torch.maximum(torch.where(a >= 0, 1 + a, 1 / (1 + a.abs())), torch.tensor(self.A_floor).to(a))
        y = mamba3.reference.forward(
            q=rms_norm(q.view(B, S, R, G, N), (N,), self.C_norm.weight, 1e-5),
            k=rms_norm(k.view(B, S, R, G, N), (N,), self.B_norm.weight, 1e-5),
            v=v.view(B, S, H, P),
            z=z.view(B, S, H, P),
            q_bias=self.C_bias,
            k_bias=self.B_bias,
            mimo_v=getattr(self, "mimo_x", None),
            mimo_o=getattr(self, "mimo_o", None),
            mimo_z=getattr(self, "mimo_z", None),
            angles=angles[:, :, None].repeat(1, 1, H, 1),
            adt=(A * dt).mT,
            dt=dt.mT,
            trap=trap.mT,
            D=self.D,
            rotary="half" if self.is_mimo else "interleaved",
            norm_weight=self.norm.weight.view(H, P) if self.is_outproj_norm else None,
            cu_seqlens=cu_seqlens,
        )
        return self.out_proj(y.flatten(2))


def differentiate(module, u, call=None, **options):
    """The output, and the gradients of the input and of every parameter."""
    u = u.detach().requires_grad_()
    y = (module if call is None else call)(u, **options)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).bfloat16().to(y)
    module.zero_grad()
    y.backward(dy)
    return {"y": y.detach(), "grad.u": u.grad} | {f"grad.{name}": x.grad for name, x in module.named_parameters()}


def exact(layer, u, **options):
    return differentiate(PlainMamba3(layer).double(), u.double(), **options)
