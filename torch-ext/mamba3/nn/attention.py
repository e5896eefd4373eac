"""The attention of hybrid models, with the options and the parameter names of `mamba_ssm`'s MHA."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.checks import Shapes, Spec, check_count, check_number
from .._runtime.precision import FLOATS, autocast_dtype
from ..ops.attention import api as attention
from ..ops.packing import count_sequences
from ..ops.scan.api import zero_tail
from ..ops.swiglu import swiglu
from .attention_state import AttentionState
from .block import Device
from .conv import CausalConv1d, zero_conv_state
from .states import check_input, check_state, find_state

MLP_MULTIPLE = 256

_STATE = Shapes(
    {
        "kv": "slots, room + 1, 2, num_heads_kv, head_dim",
        "conv": "slots, channels, d_conv",
        "lengths": Spec("slots", (torch.int64,)),
        "grows": Spec("slots, flag", (torch.bool,)),
    },
    positive=["room + 1"],
)


class MHA(nn.Module):
    """Self-attention of width `embed_dim`: a projection, a convolution, the rotation, attention and a projection back.

    Its `num_heads` heads share `num_heads_kv` keys and values, by default one each. Each is `head_dim` wide, or
    embed_dim / num_heads. Scores are scaled by `softmax_scale`, by default head_dim^−½, and with `causal` a token sees
    no later one. `d_conv` > 0 is the width of a causal convolution of q, k and v. The first `rotary_emb_dim` columns of
    q and k are rotated with `rotary_emb_base`, in adjacent pairs if `rotary_emb_interleaved`. `mlp_dim` > 0, rounded up
    to a multiple of 256, adds a gated MLP that shares the two projections, whose biases are `qkv_proj_bias` and
    `out_proj_bias`. `layer_idx` is the layer's key in a cache. The parameters are on `device`, in `dtype`.

    >>> mamba3.MHA(64, num_heads=4, num_heads_kv=2, causal=True, rotary_emb_dim=8)(torch.randn(2, 10, 64)).shape
    torch.Size([2, 10, 64])
    """

    capturable = True

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None = None,
        head_dim: int | None = None,
        mlp_dim: int = 0,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        d_conv: int = 0,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_interleaved: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim, self.num_heads = check_count("embed_dim", embed_dim), check_count("num_heads", num_heads)
        self.num_heads_kv = num_heads if num_heads_kv is None else check_count("num_heads_kv", num_heads_kv)
        if num_heads % self.num_heads_kv != 0:
            raise ValueError(f"num_heads_kv must divide num_heads = {num_heads}, got {num_heads_kv}")
        if head_dim is None and embed_dim % num_heads != 0:
            raise ValueError(f"without head_dim, num_heads must divide embed_dim = {embed_dim}, got {num_heads}")
        self.head_dim = embed_dim // num_heads if head_dim is None else check_count("head_dim", head_dim)
        for name, size in (("mlp_dim", mlp_dim), ("d_conv", d_conv), ("rotary_emb_dim", rotary_emb_dim)):
            if size != 0:
                check_count(name, size)
        if rotary_emb_dim % 2 != 0 or rotary_emb_dim > self.head_dim:
            raise ValueError(
                f"rotary_emb_dim must be even and at most head_dim = {self.head_dim}, got {rotary_emb_dim}"
            )
        if not check_number("rotary_emb_base", rotary_emb_base) > 0:
            raise ValueError(f"rotary_emb_base must be above 0, got {rotary_emb_base}")

        self.softmax_scale = None if softmax_scale is None else check_number("softmax_scale", softmax_scale, 0)
        self.mlp_dim, self.d_conv = mlp_dim + -mlp_dim % MLP_MULTIPLE, d_conv
        self.causal, self.layer_idx = bool(causal), layer_idx
        self.rotary_emb_dim, self.rotary_emb_base = rotary_emb_dim, float(rotary_emb_base)
        self.rotary_emb_interleaved = bool(rotary_emb_interleaved)
        self.qkv_dim = self.head_dim * (num_heads + 2 * self.num_heads_kv)

        self.in_proj = nn.Linear(embed_dim, self.qkv_dim + self.mlp_dim, qkv_proj_bias, device, dtype)
        if d_conv:
            self.conv1d = CausalConv1d(self.qkv_dim, d_conv, True, None, None, device, dtype)
        self.out_proj = nn.Linear(
            self.head_dim * num_heads + self.mlp_dim // 2, embed_dim, out_proj_bias, device, dtype
        )

    def forward(self, x: Tensor, inference_params: Any = None, *, cu_seqlens: Tensor | None = None) -> Tensor:
        """Mixes `x` (B, S, embed_dim) along S, into the same shape.

        `cu_seqlens` and `inference_params` are as in `Mamba3.forward`. Each slot of the state counts its own tokens.

        Rotary positions start at 0 in each packed sequence. Plain rows go to `scaled_dot_product_attention`, and packed
        rows and caches to `varlen_attn`. Where that cannot serve, the sequences run one at a time, with their offsets
        read on the host. Under `torch.compile` or in a CUDA graph they share one mask over all queries and keys
        instead.
        """
        check_input("x", x, self.embed_dim)
        (B, S, _), n = x.shape, count_sequences(x, cu_seqlens, "x")
        H, G, D = self.num_heads, self.num_heads_kv, self.head_dim
        conv_state = indices = at = None
        if inference_params is not None:
            (pool, conv_state, lengths, grows), indices = self._state(inference_params, n, x)
            at = attention.place(lengths, indices, cu_seqlens, B, S)
            (attention.grow if grows.shape[1] else attention.check_room)(pool, at)

        qkv = self.in_proj(zero_tail(x, cu_seqlens))  # a NaN in the padding would reach in_proj's gradient
        if self.mlp_dim:
            qkv, mlp = qkv.split([self.qkv_dim, self.mlp_dim], dim=-1)
        if self.d_conv:
            qkv = self.conv1d(qkv, cu_seqlens=cu_seqlens, state=conv_state, indices=indices)
        qk, v = qkv.unflatten(-1, (H + 2 * G, D)).split([H + G, G], dim=2)
        if self.rotary_emb_dim:
            positions = attention.positions_in(cu_seqlens, S, x.device) if at is None else at.positions
            qk = attention.rotate(qk, positions, self.rotary_emb_dim, self.rotary_emb_base, self.rotary_emb_interleaved)
        q, k = qk.split([H, G], dim=2)

        if at is None:
            y = attention.attend(q, k, v, cu_seqlens, self.causal, self.softmax_scale).flatten(2)
        else:
            y = attention.attend_cached(q, k, v, pool, lengths, at, self.causal, self.softmax_scale).flatten(2)
        if self.mlp_dim:
            y = torch.cat((y, swiglu(mlp.contiguous())), dim=-1)
        return zero_tail(self.out_proj(y), cu_seqlens)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int | None = None, dtype: torch.dtype | None = None, *, device: Device = None
    ) -> AttentionState:
        """`batch_size` empty slots for `max_seqlen` tokens each, by default with the projection's `dtype` and `device`.

        Without max_seqlen they grow as needed, which reads their lengths on the host at every call.
        """
        if max_seqlen is not None and not (isinstance(max_seqlen, Integral) and max_seqlen >= 0):
            raise ValueError(f"max_seqlen must be an integer, 0 or more, or None, got {max_seqlen!r}")
        room, weight = max_seqlen or 0, self.out_proj.weight
        device, dtype = weight.device if device is None else device, dtype or weight.dtype
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be that of the activations, which a quantised weight hides, got {dtype}")
        return AttentionState(
            torch.zeros(batch_size, room + 1, 2, self.num_heads_kv, self.head_dim, device=device, dtype=dtype),
            zero_conv_state(batch_size, self.qkv_dim, self.d_conv, device, dtype),
            torch.zeros(batch_size, device=device, dtype=torch.int64),
            torch.zeros(batch_size, int(max_seqlen is None), device=device, dtype=torch.bool),
        )

    def _state(self, params: Any, n: int, x: Tensor) -> tuple[AttentionState, Tensor | None]:
        def allocate() -> AttentionState:
            dtype = autocast_dtype(x) or x.dtype
            return self.allocate_inference_cache(n, getattr(params, "max_seqlen", None), dtype, device=x.device)

        state, indices = find_state(params, self.layer_idx, allocate)
        sizes = dict(num_heads_kv=self.num_heads_kv, head_dim=self.head_dim, channels=self.qkv_dim, d_conv=self.d_conv)
        return state, check_state(_STATE, sizes, state, indices, n, x)
