"""A small byte-level language model around `mamba3.forward`."""

import math
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY = 256
P, N, R, NA = 32, 32, 2, 8  # head width, state width, MIMO rank, rotary angles

State = Any  # mamba3.State; the package is loaded at run time


class Block(nn.Module):
    """x + mixer(norm(x)), with one query/key group."""

    def __init__(self, mamba3: ModuleType, width: int) -> None:
        super().__init__()
        H = 2 * width // P
        self.scan = mamba3.forward
        self.widths = [H * P, H * P, R * N, R * N, H, H, H, NA]
        self.norm, self.q_norm, self.k_norm = nn.RMSNorm(width), nn.RMSNorm(N), nn.RMSNorm(N)
        self.in_proj = nn.Linear(width, sum(self.widths), bias=False)
        self.out_proj = nn.Linear(H * P, width, bias=False)
        # The heads start with time steps from 0.01 to 1, so with memories from a hundred bytes to one.
        self.dt_bias = nn.Parameter(torch.logspace(-2, 0, H).expm1().log())
        self.q_bias, self.k_bias = (nn.Parameter(torch.ones(H, R, N)) for _ in range(2))
        self.mimo_v, self.mimo_o = (nn.Parameter(torch.full((H, R, P), 1 / R)) for _ in range(2))
        self.mimo_z = nn.Parameter(torch.ones(H, R, P))
        self.norm_weight = nn.Parameter(torch.ones(H, P))
        self.D = nn.Parameter(torch.ones(H))
        nn.init.normal_(self.out_proj.weight, std=0.5 / math.sqrt(H * P))

    def forward(self, x: Tensor, state: State | None, backend: str) -> tuple[Tensor, State]:
        """x is (B, S, width)."""
        z, v, k, q, dt, a, trap, angles = self.in_proj(self.norm(x)).split(self.widths, dim=-1)
        v, z = v.unflatten(-1, (-1, P)), z.unflatten(-1, (-1, P))  # (B, S, H, P)
        dt = F.softplus(dt.float() + self.dt_bias).mT  # (B, H, S)
        y, state = self.scan(
            q=self.q_norm(q.float().unflatten(-1, (R, 1, N))),
            k=self.k_norm(k.float().unflatten(-1, (R, 1, N))),
            v=v,
            q_bias=self.q_bias,
            k_bias=self.k_bias,
            mimo_v=self.mimo_v,
            mimo_o=self.mimo_o,
            angles=angles.unsqueeze(2).expand(-1, -1, v.shape[2], -1),
            adt=-F.softplus(a.float()).mT * dt,
            dt=dt,
            trap=trap.mT,
            z=z,
            mimo_z=self.mimo_z,
            D=self.D,
            norm_weight=self.norm_weight,
            initial_state=state,
            return_state=True,
            backend=backend,
        )
        return x + self.out_proj(y.flatten(2)), state


class ByteModel(nn.Module):
    def __init__(self, mamba3: ModuleType, width: int, depth: int, backend: str) -> None:
        super().__init__()
        self.backend = backend
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(mamba3, width) for _ in range(depth))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens: Tensor, states: list[State] | None = None) -> tuple[Tensor, list[State]]:
        """Logits (B, S, 256) for tokens (B, S), and the states from which a later call goes on."""
        # The CUDA kernels take 16-bit tensors.
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.backend == "cuda"):
            x, new_states = self.embedding(tokens), []
            for index, block in enumerate(self.blocks):
                x, state = block(x, states[index] if states else None, self.backend)
                new_states.append(state)
            return self.head(x).float(), new_states
