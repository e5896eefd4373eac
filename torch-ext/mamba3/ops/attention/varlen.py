"""Attention of packed queries to packed keys, in three forms with one result.

Sequence i has the queries from cu_q[i] to cu_q[i + 1], and likewise its keys. The offsets cover all of both. Under
`causal` a sequence's last query sees its last key. A query with no key gives zeros.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..._runtime.backends import choose
from ..packing import can_read, sequence_of

_HAS_FLASH = torch.backends.cuda.is_flash_attention_available() and torch.version.hip is None
_MAX_WIDTH = 256  # of FlashAttention's heads


class Varlen(NamedTuple):
    q: Tensor  # (T, H, D)
    k: Tensor  # (K, G, D), where G divides H
    v: Tensor  # (K, G, D)
    cu_q: Tensor  # (n + 1,), from 0 to T
    cu_k: Tensor  # (n + 1,), from 0 to K
    max_q: int  # no sequence has more queries
    causal: bool
    scale: float | None


def attend(a: Varlen) -> Tensor:
    """(T, H, D). Only `_in_turn` reads the offsets on the host."""
    (T, H, D), G = a.q.shape, a.k.shape[1]
    if T == 0 or a.k.shape[0] == 0:
        return a.q * 0
    if a.max_q == 1 and H > G:
        # A group's heads become the queries of one head, which reads the keys once for all of them. FlashAttention
        # would do so itself, but assumes that no sequence is empty.
        q = a.q.unflatten(1, (G, H // G)).transpose(1, 2).flatten(0, 1)
        y = attend(a._replace(q=q, cu_q=a.cu_q * (H // G), max_q=H // G, causal=False))
        return y.unflatten(0, (T, H // G)).transpose(1, 2).reshape(T, H, D)
    if (refusal := _refusal(a.q)) is None:
        return _flash(a)
    if not torch.compiler.is_compiling():
        choose(refusal, "auto", a.q.is_cuda and a.q.dtype is not torch.float64, "MHA falls back to a slower form")
    return _in_turn(a) if can_read(a.cu_q) else _masked(a)


def attend_rows(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, mask: Tensor | None = None
) -> Tensor:
    """q is (B, S, H, D), and k and v (B, K, G, D). `causal` needs K = S. Returns q's shape."""
    if (repeats := q.shape[2] // k.shape[2]) > 1:  # with enable_gqa, float32 would hold all S × K scores
        k, v = k.repeat_interleave(repeats, dim=2), v.repeat_interleave(repeats, dim=2)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale).transpose(1, 2)


def _refusal(q: Tensor) -> str | None:
    if not (q.is_cuda and _HAS_FLASH and torch.cuda.get_device_properties(q.device).major >= 8):
        return "torch has no FlashAttention for this device"
    if q.dtype not in (torch.bfloat16, torch.float16):
        return f"FlashAttention needs bfloat16 or float16, got {q.dtype}"
    if q.shape[2] % 8 != 0 or q.shape[2] > _MAX_WIDTH:
        return f"FlashAttention needs head_dim to be a multiple of 8 up to {_MAX_WIDTH}, got {q.shape[2]}"
    return None


def _flash(a: Varlen) -> Any:
    """The two lengths are upper bounds: a thread block past its sequence's end returns at once."""
    from torch.nn.attention.varlen import varlen_attn  # here, since it imports dynamo, which takes seconds

    options: dict[str, Any] = {"scale": a.scale, "window_size": (-1, 0) if a.causal else (-1, -1)}
    if "enable_gqa" in (varlen_attn.__kwdefaults__ or ()):  # torch 2.11 takes grouped heads unasked
        options["enable_gqa"] = True
    return varlen_attn(a.q, a.k, a.v, a.cu_q.int(), a.cu_k.int(), a.max_q, a.k.shape[0], **options)


def _in_turn(a: Varlen) -> Tensor:
    """A call for each sequence. Splitting, unlike slicing, gives backward one pass over the tensors."""
    queries, keys = ([end - start for start, end in pairwise(cu)] for cu in torch.stack((a.cu_q, a.cu_k)).tolist())
    ys = []
    for q, k, v in zip(a.q[None].split(queries, 1), a.k[None].split(keys, 1), a.v[None].split(keys, 1), strict=True):
        S, K = q.shape[1], k.shape[1]
        if S == 0 or K == 0:
            ys.append(torch.zeros_like(q))
        elif a.causal and S not in (1, K):
            ys.append(attend_rows(q, k, v, False, a.scale, q.new_ones(S, K, dtype=torch.bool).tril(K - S)))
        else:
            ys.append(attend_rows(q, k, v, a.causal and S > 1, a.scale))
    return torch.cat(ys, dim=1)[0]


def _masked(a: Varlen) -> Tensor:
    """One call with a mask of (T, K), for a tracer or a graph."""
    T, K, device = a.q.shape[0], a.k.shape[0], a.q.device
    sequence, keys = sequence_of(a.cu_q, T), torch.arange(K, device=device)
    start, end = a.cu_k[sequence], a.cu_k[sequence + 1]
    if a.causal:
        end = end - (a.cu_q[sequence + 1] - 1 - torch.arange(T, device=device))
    mask = (keys >= start[:, None]) & (keys < end[:, None])
    # A weight of zero would not stop a NaN, so it is taken out, and given only to the queries that see it.
    sound = (a.k.isfinite() & a.v.isfinite()).flatten(1).all(1)
    k, v = (torch.where(sound[:, None, None], x, 0) for x in (a.k, a.v))
    blind = (end <= start)[:, None]  # a softmax over no keys is undefined, so such a query gets all, and then zeros
    y = attend_rows(a.q[None], k[None], v[None], False, a.scale, mask | blind)[0].masked_fill(blind[..., None], 0)
    return y.masked_fill((mask & ~sound).any(1)[:, None, None], math.nan)
