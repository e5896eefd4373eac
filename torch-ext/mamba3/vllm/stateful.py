"""A layer that keeps a state in vLLM's cache, and how it divides the batch that vLLM's scheduler made."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.attention.backends.short_conv_attn import ShortConvAttentionMetadataBuilder

from ..nn.config import Mamba3Config
from ..nn.mamba2 import Mamba2
from ..ops.delayed.api import DelayedPool
from .config import mixers_on_meta, ssm_dtype
from .parallel import share
from .states import WORD, Contents, Slots

Function = Callable[..., Tensor]  # of `states`
Arguments = Callable[[Tensor, Tensor | None], Any]  # such a function's first, from tokens (B, S, ...) and cu_seqlens


class Builder(ShortConvAttentionMetadataBuilder):
    """vLLM gives the counts of accepted draft tokens only to subclasses of its own builders."""

    needs_causal_conv1d_metadata = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.one_slot = not (self.use_spec_decode or self.vllm_config.cache_config.enable_prefix_caching)
        self.steps: dict[tuple[int, int], Any] = {}

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False, **kwargs: Any) -> Any:
        """Where each request has one slot and only decodes, two steps of one size differ only in their slots."""
        batch, build = common_attn_metadata, super().build
        if not self.one_slot or batch.max_query_len > 1 or batch.is_prefilling.any():
            return build(common_prefix_len, batch, fast_build, **kwargs)
        size = batch.num_reqs, batch.num_actual_tokens
        if (step := self.steps.get(size)) is not None:
            step.state_indices_tensor_d.copy_(batch.block_table_tensor[:, :1])
            return step
        step = build(common_prefix_len, batch, fast_build, **kwargs)
        if step.state_indices_tensor_d.data_ptr() == self.state_indices_tensor_d.data_ptr():  # which the graphs read
            self.steps[size] = step
        return step


class Backend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "MAMBA3_POOLS"

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


def contents(vllm_config: VllmConfig, config: Mamba3Config) -> tuple[Contents, Contents]:
    """What one rank keeps of one sequence in a state-space layer, and in the convolution before attention."""
    (layer, attention), ranks = mixers_on_meta(config), vllm_config.parallel_config.tensor_parallel_size
    place: dict[str, Any] = {"dtype": vllm_config.model_config.dtype, "device": "meta"}
    sizes: dict[str, Any] = dict(
        H=layer.nheads // ranks, P=layer.headdim, N=layer.d_state, ssm_dtype=ssm_dtype(vllm_config)
    )
    if isinstance(layer, Mamba2):
        channels = layer.d_ssm // ranks + 2 * share(layer.ngroups, ranks) * layer.d_state
        mixer = Contents(DelayedPool.zeros(1, **sizes, **place), torch.empty(1, layer.d_conv, channels, **place))
    else:
        mixer = Contents(DelayedPool.zeros(1, **sizes, R=layer.mimo_rank, Na=layer.num_rope_angles, **place))
    if attention is None:
        return mixer, Contents(None)
    heads = attention.num_heads // ranks + 2 * share(attention.num_heads_kv, ranks)
    return mixer, Contents(None, torch.empty(1, attention.d_conv, heads * attention.head_dim, **place))


def slot_shapes(vllm_config: VllmConfig, config: Mamba3Config) -> tuple[tuple[int], ...]:
    """The same for both kinds of layer, since vLLM gives all layers of a hybrid slots of one size."""
    return tuple((max(words),) for words in zip(*map(Contents.words, contents(vllm_config, config)), strict=True))


class Stateful(MambaBase):
    """vLLM puts the layer's slots in `kv_cache`."""

    def _attach(self, vllm_config: VllmConfig, config: Mamba3Config, prefix: str, kept: Contents, width: int) -> None:
        """`width` is that of a token's result."""
        self.prefix, self.contents, self.width, self.slot_shapes = prefix, kept, width, slot_shapes(vllm_config, config)
        self.max_sequences, self.backend = vllm_config.scheduler_config.max_num_seqs, "auto"
        self.kv_cache: tuple[Tensor, ...] = ()
        vllm_config.compilation_config.static_forward_context[prefix] = self

    @abstractmethod
    def _functions(self) -> tuple[Function, Function, Function]:
        """Its prefill, its step and its draft."""

    @property
    def mamba_type(self) -> MambaAttentionBackendEnum:
        return MambaAttentionBackendEnum[Backend.get_name()]

    def get_state_shape(self) -> tuple[tuple[int], ...]:
        return self.slot_shapes

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return WORD, WORD

    def _advance(self, x: Tensor, arguments: Arguments) -> Tensor:
        """`x` (tokens, ...) holds the decoding sequences, then the prompts, then padding. Returns (tokens, width)."""
        if get_forward_context().cudagraph_runtime_mode is not CUDAGraphMode.PIECEWISE:
            return self._by_part(x, arguments)
        y = x.new_empty(len(x), self.width)
        self._between_graphs(x, arguments, y)
        return y

    @eager_break_during_capture
    def _between_graphs(self, x: Tensor, arguments: Arguments, y: Tensor) -> None:
        """A piecewise graph replays for any mix of sequences, so it must leave this out. It keeps `arguments`."""
        y.copy_(self._by_part(x, arguments))

    def _by_part(self, x: Tensor, arguments: Arguments) -> Tensor:
        batch, (prefill, step, draft) = (get_forward_context().attn_metadata or {}).get(self.prefix), self._functions()
        if batch is None:
            return self._without_cache(x, arguments)
        cache, decoding = Slots(self.kv_cache, self.contents), batch.num_decode_tokens
        parts, end = [], decoding + batch.num_prefill_tokens
        if decoding and batch.num_accepted_tokens is None:
            args = arguments(x[:decoding, None], None)
            parts.append(step(args, self.backend, cache, batch.state_indices_tensor_d[:decoding, 0]))
        elif decoding:
            args = arguments(x[None, :decoding], batch.query_start_loc_d)
            parts.append(draft(args, self.backend, cache, batch.state_indices_tensor_d, batch.num_accepted_tokens))
        if end > decoding:
            args = arguments(x[None, decoding:end], batch.query_start_loc_p)
            parts.append(prefill(args, self.backend, cache, batch.state_indices_tensor_p, batch.has_initial_states_p))
        if end < len(x):
            parts.append(x.new_zeros(len(x) - end, self.width))
        return parts[0].flatten(1) if len(parts) == 1 else torch.cat([part.flatten(1) for part in parts])

    def _without_cache(self, x: Tensor, arguments: Arguments) -> Tensor:
        """vLLM sizes its cache by this call's peak memory, so it is a prefill of as many sequences as there can be."""
        n, prefill = min(self.max_sequences, len(x)), self._functions()[0]
        offsets = torch.arange(n + 1, device=x.device) * len(x) // n
        cache = Slots([x.new_zeros(1, *shape, dtype=WORD) for shape in self.slot_shapes], self.contents)
        padding = offsets.new_zeros(n)
        return prefill(arguments(x[None], offsets), self.backend, cache, padding, padding.bool()).flatten(1)
