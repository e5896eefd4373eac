"""The scan, for `kernels benchmark`. Only this file is uploaded to the Hub, so it imports none of the others."""

from typing import Any

import torch
from kernels.benchmark import Benchmark
from torch import Tensor


class Mimo(Benchmark):
    """In bfloat16. The reference is the portable backend in float32."""

    seed = 0
    R, rotary = 4, "half"

    def setup(self) -> None:
        (B, S, H), R, P, N, Na = (1, 128, 2) if self.device == "cpu" else (8, 2048, 32), self.R, 64, 128, 32
        with torch.device(self.device):
            narrow = {name: torch.randn(B, S, R, 1, N) / N**0.25 for name in ("q", "k")}
            # The runner allows each element an error of 0.01, so y is kept near 0.1.
            narrow |= {"v": torch.randn(B, S, H, P) / 8, "z": torch.randn(B, S, H, P), "trap": torch.randn(B, H, S)}
            wide = {name: torch.randn(H, R, N) / N**0.25 for name in ("q_bias", "k_bias")}
            wide |= {name: torch.rand(H, R, P) / R**0.25 for name in ("mimo_v", "mimo_o")}
            dt = torch.rand(B, H, S) / 4
            wide |= {"angles": torch.randn(B, S, H, Na), "adt": -dt, "dt": dt, "D": torch.rand(H)}
        self.inputs = {name: x.bfloat16().requires_grad_() for name, x in narrow.items()}
        self.inputs |= {name: x.requires_grad_() for name, x in wide.items()}
        self.dy = torch.randn_like(self.inputs["v"])

    def scan(self, **changes: Any) -> Tensor:
        return self.kernel.forward(**self.inputs | changes, rotary=self.rotary)

    @torch.no_grad()
    def benchmark_forward(self) -> None:
        self.out = self.scan()

    @torch.no_grad()
    def verify_forward(self) -> Tensor:
        return self.scan(v=self.inputs["v"].float(), backend="portable").bfloat16()

    def benchmark_both(self) -> None:
        torch.autograd.grad(self.scan(), list(self.inputs.values()), self.dy)


class Siso(Mimo):
    R, rotary = 1, "interleaved"
