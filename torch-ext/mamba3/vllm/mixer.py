"""One rank's heads of a Mamba-3 layer, on the batch that vLLM's scheduler made."""

from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.model_executor.utils import set_weight_attrs
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.attention.backends.short_conv_attn import ShortConvAttentionMetadataBuilder

from ..nn.config import Mamba3Config, layer_arguments
from ..nn.layer import Mamba3
from ..nn.projection import project, scan_args
from ..ops.mamba3_mixer import MixerArgs
from ..ops.scan.api import ScanArgs, State
from . import states
from .config import mixers_on_meta, ssm_dtype
from .parallel import InProjection, OutProjection, Segment, share


class Builder(ShortConvAttentionMetadataBuilder):
    """vLLM gives the counts of accepted draft tokens only to subclasses of its own builders."""

    needs_causal_conv1d_metadata = False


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


def state_on_meta(vllm_config: VllmConfig, config: Mamba3Config) -> State:
    """What one rank keeps of one sequence in one layer."""
    layer, ranks = mixers_on_meta(config)[0], vllm_config.parallel_config.tensor_parallel_size
    sizes = dict(H=layer.nheads // ranks, P=layer.headdim, N=layer.d_state, R=layer.mimo_rank, Na=layer.num_rope_angles)
    return State.zeros(
        1, **sizes, dtype=vllm_config.model_config.dtype, ssm_dtype=ssm_dtype(vllm_config), device="meta"
    )


class Mixer(Mamba3, MambaBase):
    """A `Mamba3` with fewer heads, between vLLM's parallel projections. vLLM puts its pages in `kv_cache`."""

    def __init__(self, vllm_config: VllmConfig, config: Mamba3Config, prefix: str) -> None:
        whole, ranks = mixers_on_meta(config)[0], vllm_config.parallel_config.tensor_parallel_size
        H, P, G, N, R = whole.nheads, whole.headdim, whole.num_bc_heads, whole.d_state, whole.mimo_rank
        local: dict[str, Any] = {"expand": Fraction(H // ranks * P, config.d_model), "ngroups": share(G, ranks)}
        super().__init__(config.d_model, **layer_arguments(config) | local)
        for by_head in (*self.parameters(recurse=False), *(self.norm.parameters() if self.is_outproj_norm else ())):
            set_weight_attrs(by_head, {"weight_loader": sharded_weight_loader(0)})
        # z and v; k and q of each MIMO rank; dt, a and trap; and the angles, which all heads share.
        columns = [
            *[Segment(H, P)] * 2,
            *[Segment(G, N)] * (2 * R),
            *[Segment(H)] * 3,
            Segment(1, self.num_rope_angles),
        ]
        self.in_proj = InProjection(config.d_model, columns, False, f"{prefix}.in_proj")
        self.out_proj = OutProjection([Segment(H, P)], config.d_model, False, f"{prefix}.out_proj")

        self.prefix, self.like = prefix, state_on_meta(vllm_config, config)
        self.max_sequences = vllm_config.scheduler_config.max_num_seqs
        self.kv_cache: tuple[Tensor, ...] = ()
        vllm_config.compilation_config.static_forward_context[prefix] = self

    @property
    def mamba_type(self) -> MambaAttentionBackendEnum:
        return MambaAttentionBackendEnum[Backend.get_name()]

    def get_state_shape(self) -> tuple[tuple[int]]:
        return ((states.page_words(self.like),),)

    def get_state_dtype(self) -> tuple[torch.dtype]:
        return (states.WORD,)

    def forward(self, u: Tensor, positions: Tensor) -> Tensor:  # type: ignore[override]
        """`u` (1, tokens, d_model) holds the decoding sequences' tokens, then the prompts', then padding."""
        args = project(self, u, None, None)
        if get_forward_context().cudagraph_runtime_mode is CUDAGraphMode.PIECEWISE:
            y = u.new_empty(u.shape[1], self.nheads, self.headdim)
            # The graphs keep what this call is given, but only a weak reference to a bare tensor.
            self._scan_between_graphs(args._replace(projection=u.new_empty(0)), args.projection, y)
        else:
            y = self._scan(args)
        return self.out_proj(y.flatten(1)[None])

    @eager_break_during_capture
    def _scan_between_graphs(self, args: MixerArgs, projection: Tensor, y: Tensor) -> None:
        """A piecewise graph replays for any mix of sequences, so it must leave the scan out."""
        y.copy_(self._scan(args._replace(projection=projection)))

    def _scan(self, args: MixerArgs) -> Tensor:
        """y (tokens, H, P), with zeros for the padding."""
        x, batch = args.projection, (get_forward_context().attn_metadata or {}).get(self.prefix)
        if batch is None:
            return self._scan_without_cache(args)
        pool, decoding, parts = states.Pool(self.kv_cache[0], self.like), batch.num_decode_tokens, []
        end = decoding + batch.num_prefill_tokens
        if decoding and batch.num_accepted_tokens is None:
            call = self._call(args, x[0, :decoding, None], None)
            parts.append(states.step(call, self.backend, pool, batch.state_indices_tensor_d[:decoding, 0]))
        elif decoding:
            call = self._call(args, x[:, :decoding], batch.query_start_loc_d)
            parts.append(
                states.draft(call, self.backend, pool, batch.state_indices_tensor_d, batch.num_accepted_tokens)
            )
        if end > decoding:
            call = self._call(args, x[:, decoding:end], batch.query_start_loc_p)
            slots, has_state = batch.state_indices_tensor_p, batch.has_initial_states_p
            parts.append(states.prefill(call, self.backend, pool, slots, has_state))
        if end < x.shape[1]:
            parts.append(x.new_zeros(x.shape[1] - end, self.nheads, self.headdim))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _scan_without_cache(self, args: MixerArgs) -> Tensor:
        """vLLM sizes its cache by this call's peak memory, so it is a prefill of as many sequences as there can be."""
        x = args.projection
        n = min(self.max_sequences, x.shape[1])
        offsets = torch.arange(n + 1, device=x.device) * x.shape[1] // n
        pool = states.Pool(x.new_zeros(2, states.page_words(self.like), dtype=states.WORD), self.like)
        padding = offsets.new_zeros(n)
        return states.prefill(self._call(args, x, offsets), self.backend, pool, padding, padding.bool())

    def _call(self, args: MixerArgs, projection: Tensor, cu_seqlens: Tensor | None) -> ScanArgs:
        return scan_args(self, args._replace(projection=projection, cu_seqlens=cu_seqlens))
