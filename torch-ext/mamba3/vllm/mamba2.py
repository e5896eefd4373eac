"""One rank's heads of a Mamba-2 layer."""

from fractions import Fraction
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu
from vllm.config import VllmConfig

from ..nn.config import Mamba3Config, layer_arguments
from ..nn.mamba2 import Mamba2
from . import states
from .config import mixers_on_meta
from .parallel import InProjection, OutProjection, Segment, ShardedConv1d, divide_rows, share
from .stateful import Function, Stateful, contents


class Mamba2Mixer(Mamba2, Stateful):
    """A `Mamba2` with fewer heads, between vLLM's parallel projections."""

    def __init__(self, vllm_config: VllmConfig, config: Mamba3Config, prefix: str) -> None:
        whole, ranks = mixers_on_meta(config)[0], vllm_config.parallel_config.tensor_parallel_size
        H, P, G, N, M = whole.nheads, whole.headdim, whole.ngroups, whole.d_state, whole.d_inner - whole.d_ssm
        local: dict[str, Any] = {"expand": Fraction(whole.d_inner // ranks, config.d_model), "ngroups": share(G, ranks)}
        super().__init__(config.d_model, **layer_arguments(config) | local | {"d_ssm": H // ranks * P})
        divide_rows(self)
        if self.rmsnorm:
            divide_rows(self.norm)
        mlp, x_b_c, bias = [Segment(M)] * (M > 0), [Segment(H, P), Segment(G, N), Segment(G, N)], whole.in_proj.bias
        columns = [*mlp, *mlp, Segment(H, P), *x_b_c, Segment(H)]
        self.conv1d = ShardedConv1d(x_b_c, self.d_conv, whole.conv1d.bias is not None, "silu")
        self.in_proj = InProjection(config.d_model, columns, bias is not None, f"{prefix}.in_proj")
        self.out_proj = OutProjection([*mlp, Segment(H, P)], config.d_model, bias is not None, f"{prefix}.out_proj")
        self._attach(vllm_config, config, prefix, contents(vllm_config, config)[0], self.d_ssm)

    def _functions(self) -> tuple[Function, Function, Function]:
        return states.mamba2_prefill, states.mamba2_step, states.mamba2_draft

    def forward(self, u: Tensor, positions: Tensor) -> Tensor:  # type: ignore[override]
        """(1, tokens, d_model) -> the same."""
        M = self.d_inner - self.d_ssm
        mlp_gate, mlp_value, z, inputs = self.in_proj(u[0]).split(
            [M, M, self.d_ssm, self.conv_dim + self.nheads], dim=1
        )
        y = self._advance(inputs, partial(states.Mamba2Args, self))
        y = self.norm(y, z) if self.rmsnorm else y * silu(z)
        return self.out_proj(torch.cat((silu(mlp_gate) * mlp_value, y), dim=1) if M else y)[None]
