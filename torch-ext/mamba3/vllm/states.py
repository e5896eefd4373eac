"""Every read and write of a state in vLLM's cache: a prefill, one token, and a draft.

A slot has two parts. The first has a sequence's pages, with its state and its ring of delayed writes. The second has
what differs from one token of a draft to the next: the ring's marks, and a convolution's last inputs. vLLM gives each
token of a draft a slot, and takes the second part from that of the last accepted one.

Nothing here reads a tensor on the host, so a CUDA graph can capture it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..nn.conv import CausalConv1d
from ..nn.mamba2 import Mamba2
from ..ops.conv.api import causal_conv1d_draft, causal_conv1d_update
from ..ops.delayed.api import DelayedPool, Place, selective_state_draft, step_projection
from ..ops.mamba2_scan import mamba_chunk_scan_combined
from ..ops.mamba3_mixer import MixerArgs, whole_scan_args
from ..ops.scan.api import Pools, run_in_pools

NULL = 0  # the slot with which vLLM pads, and that belongs to no sequence
WORD = torch.int64  # a slot is opaque to vLLM, and moves fastest in wide elements
_ALIGNMENT = 128  # bytes, of each part: a line of the GPU's cache


class Contents(NamedTuple):
    """What a layer keeps of one sequence, on the meta device."""

    pool: DelayedPool | None
    conv: Tensor | None = None  # (1, W, C)

    def words(self) -> tuple[int, int]:
        """Of the slot's two parts."""
        pages, marks = (None, None) if self.pool is None else (self.pool.pages, self.pool.marks)
        return _words(pages), _words(marks) + _words(self.conv)


class Slots(NamedTuple):
    """A layer's part of vLLM's cache."""

    parts: Sequence[Tensor]  # two of (slots, words), with any stride between the slots
    contents: Contents

    def pool(self) -> DelayedPool:
        assert self.contents.pool is not None
        pages, marks, layout = self.contents.pool
        return DelayedPool(_view(self.parts[0], 0, pages), _view(self.parts[1], 0, marks), layout)

    def conv(self) -> Tensor:
        """(slots, C, W)."""
        pool, conv = self.contents
        assert conv is not None
        return _view(self.parts[1], 0 if pool is None else _words(pool.marks), conv).mT


def prefill(args: MixerArgs, backend: str, cache: Slots, slots: Tensor, has_state: Tensor) -> Tensor:
    """n packed sequences, each in its one of `slots` (n,). Returns y (tokens, H, P).

    A sequence starts from zeros where `has_state` (n,) is false, whatever its slot holds.
    """
    pool = cache.pool()
    return run_in_pools(whole_scan_args(args), backend, False, Pools(pool, pool, slots, has_state, NULL))[0][0]


def step(args: MixerArgs, backend: str, cache: Slots, slots: Tensor) -> Tensor:
    """A batch of n sequences of one token, each in its one of `slots` (n,). Returns y (n, H, P)."""
    return _advance(args, backend, cache.pool(), slots, None)[:, 0]


def draft(args: MixerArgs, backend: str, cache: Slots, slots: Tensor, accepted: Tensor) -> Tensor:
    """n packed sequences of up to J tokens, any prefix of which may turn out right. Returns y (tokens, H, P).

    `slots` is (n, J), and `accepted` (n,) counts the tokens that were kept of the last draft. The tokens past the last
    offset are padding, and their y is zero.
    """
    return _advance(args, backend, cache.pool(), slots, accepted)[0]


def _advance(args: MixerArgs, backend: str, pool: DelayedPool, slots: Tensor, accepted: Tensor | None) -> Tensor:
    # It may read early, since each of vLLM's steps starts with ordinary kernels.
    place = Place(pool.pages, pool.marks, slots, NULL, args.cu_seqlens, accepted, early=True)
    return step_projection(args, place, pool.layout, backend)


class ConvArgs(NamedTuple):
    """A call of a layer's convolution."""

    conv: CausalConv1d
    x: Tensor  # (B, S, C)
    cu_seqlens: Tensor | None

    def filter(self) -> tuple[Any, ...]:
        return self.conv.weight[:, 0], self.conv.bias, self.conv.activation


def conv_prefill(args: ConvArgs, backend: str, cache: Slots, slots: Tensor, has_state: Tensor) -> Tensor:
    state = cache.conv()
    state.index_fill_(0, torch.where(has_state, NULL, slots).long(), 0)
    place: dict[str, Any] = {"state": state, "indices": torch.where(slots == NULL, -1, slots), "backend": backend}
    return CausalConv1d.forward(args.conv, args.x, cu_seqlens=args.cu_seqlens, **place)[0]


def conv_step(args: ConvArgs, backend: str, cache: Slots, slots: Tensor) -> Tensor:
    place: dict[str, Any] = {"conv_state_indices": slots, "null_index": NULL, "backend": backend}
    return causal_conv1d_update(args.x[:, 0], cache.conv(), *args.filter(), **place)


def conv_draft(args: ConvArgs, backend: str, cache: Slots, slots: Tensor, accepted: Tensor) -> Tensor:
    place: dict[str, Any] = {"state_indices": slots, "num_accepted": accepted, "null_index": NULL, "backend": backend}
    return causal_conv1d_draft(args.x.mT, cache.conv(), *args.filter(), cu_seqlens=args.cu_seqlens, **place)[0].mT


class Mamba2Args(NamedTuple):
    """A call of a Mamba-2 layer's convolution and scan. The functions return y before the gate."""

    layer: Mamba2
    inputs: Tensor  # (B, S, conv_dim + H): x, B, C and dt
    cu_seqlens: Tensor | None

    def conv(self) -> ConvArgs:
        return ConvArgs(self.layer.conv1d, self.inputs[..., : self.layer.conv_dim], self.cu_seqlens)

    def scan(self, convolved: Tensor) -> dict[str, Any]:
        """The keywords that the scan and its draft share."""
        layer, (B, S, _) = self.layer, self.inputs.shape
        H, P, G, N = layer.nheads, layer.headdim, layer.ngroups, layer.d_state
        x, keys, queries = convolved.view(B, S, -1).split([H * P, G * N, G * N], dim=2)
        vectors = {"x": x.unflatten(2, (H, P)), "B": keys.unflatten(2, (G, N)), "C": queries.unflatten(2, (G, N))}
        steps = {"dt": self.inputs[..., -H:], "dt_bias": layer.dt_bias, "dt_softplus": True, "dt_limit": layer.dt_limit}
        D = layer.D.view(H, P) if layer.D_has_hdim else layer.D
        return {**vectors, **steps, "A": -layer.A_log.float().exp(), "D": D, "cu_seqlens": self.cu_seqlens}


def mamba2_prefill(args: Mamba2Args, backend: str, cache: Slots, slots: Tensor, has_state: Tensor) -> Tensor:
    pool, operands = cache.pool(), args.scan(conv_prefill(args.conv(), backend, cache, slots, has_state))
    initial = pool.read(torch.where(has_state, slots, NULL), null_index=NULL, backend=backend).ssm
    options: dict[str, Any] = {"return_varlen_states": True, "state_dtype": torch.float32, "backend": backend}
    y, final = mamba_chunk_scan_combined(
        **operands, chunk_size=args.layer.chunk_size, initial_states=initial, **options
    )
    pool.write(final, slots, null_index=NULL, backend=backend)
    return y[0]


def mamba2_step(args: Mamba2Args, backend: str, cache: Slots, slots: Tensor) -> Tensor:
    operands = args.scan(conv_step(args.conv(), backend, cache, slots))
    return selective_state_draft(cache.pool(), **operands, state_indices=slots, null_index=NULL, backend=backend)[:, 0]


def mamba2_draft(args: Mamba2Args, backend: str, cache: Slots, slots: Tensor, accepted: Tensor) -> Tensor:
    operands = args.scan(conv_draft(args.conv(), backend, cache, slots, accepted))
    place: dict[str, Any] = {"state_indices": slots, "num_accepted": accepted, "null_index": NULL, "backend": backend}
    return selective_state_draft(cache.pool(), **operands, **place)[0]


def _words(x: Tensor | None) -> int:
    return 0 if x is None else (x.nbytes + -x.nbytes % _ALIGNMENT) // WORD.itemsize


def _view(part: Tensor, first: int, like: Tensor) -> Tensor:
    """A row like `like`'s one for each slot, from the word `first` on."""
    return part[:, first:].view(like.dtype)[:, : like.numel()].unflatten(1, like.shape[1:])
