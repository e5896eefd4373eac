"""One rank's heads of a hybrid's `MHA`, on vLLM's paged attention."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention

from ..nn.config import Mamba3Config
from ..ops.attention.api import rotate
from ..ops.swiglu import swiglu
from . import states
from .config import mixers_on_meta
from .parallel import InProjection, OutProjection, Segment, ShardedConv1d, share
from .stateful import Function, Stateful, contents


class PagedConv1d(ShardedConv1d, Stateful):
    def __init__(self, vllm_config: VllmConfig, config: Mamba3Config, segments: Sequence[Segment], prefix: str) -> None:
        super().__init__(segments, mixers_on_meta(config)[1].d_conv, True, None)
        self._attach(vllm_config, config, prefix, contents(vllm_config, config)[1], self.in_channels)

    def _functions(self) -> tuple[Function, Function, Function]:
        return states.conv_prefill, states.conv_step, states.conv_draft

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """(tokens, channels) -> the same."""
        return self._advance(x, partial(states.ConvArgs, self)).contiguous()


class PagedMHA(nn.Module):
    def __init__(self, vllm_config: VllmConfig, config: Mamba3Config, prefix: str) -> None:
        super().__init__()
        whole, ranks = mixers_on_meta(config)[1], vllm_config.parallel_config.tensor_parallel_size
        H, G, D = whole.num_heads, whole.num_heads_kv, whole.head_dim
        mlp = [Segment(whole.mlp_dim // 2)] if whole.mlp_dim else []
        qkv = [Segment(H, D), Segment(G, D), Segment(G, D)]
        columns, rows = [*qkv, *mlp, *mlp], [qkv[0], *mlp]
        self.conv1d = PagedConv1d(vllm_config, config, qkv, f"{prefix}.conv1d") if whole.d_conv else None
        self.in_proj = InProjection(config.d_model, columns, whole.in_proj.bias is not None, f"{prefix}.in_proj")
        self.out_proj = OutProjection(rows, config.d_model, whole.out_proj.bias is not None, f"{prefix}.out_proj")

        self.sizes = H // ranks, share(G, ranks), D
        self.rotary = whole.rotary_emb_dim, whole.rotary_emb_base, whole.rotary_emb_interleaved
        scale = D**-0.5 if whole.softmax_scale is None else whole.softmax_scale
        self.attn = Attention(
            H // ranks, D, scale, share(G, ranks), cache_config=vllm_config.cache_config, prefix=f"{prefix}.attn"
        )

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        """`x` is (1, tokens, d_model), and `positions` (tokens,) has each token's place in its sequence."""
        H, G, D = self.sizes
        qkv, mlp = self.in_proj(x[0]).tensor_split([(H + 2 * G) * D], dim=1)
        if self.conv1d is not None:
            qkv = self.conv1d(qkv)
        qk, v = qkv.split([(H + G) * D, G * D], dim=1)
        if self.rotary[0]:
            qk = rotate(qk.unflatten(1, (H + G, D)), positions, *self.rotary).flatten(1)
        y = self.attn(*qk.split([H * D, G * D], dim=1), v)
        if mlp.shape[1]:
            y = torch.cat((y, swiglu(mlp.contiguous())), dim=1)
        return self.out_proj(y)[None]
