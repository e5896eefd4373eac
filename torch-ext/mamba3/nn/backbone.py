"""From token ids to the last hidden states."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..distributed.pieces import Pieces
from ..mhc import HyperHead, expand_to_mhc
from ..ops import matvec
from ..ops.scan.api import zero_tail
from . import offloading
from .block import AddNorm, Block, Device, HyperBlock
from .cache import Cache
from .checks import check_ids
from .config import Mamba3Config
from .fsdp import whole
from .mixers import allocate_states
from .small_batch import SmallBatch
from .wrappers import is_wrapper, plain_name, unwrapped

EMBEDDING_STD = 0.02
_BRANCH_ENDS = (".mixer.out_proj.weight", ".mlp.fc2.weight")


class Embedding(nn.Embedding):
    """torch's, with the model's initial scale and a clear error for a bad id."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=EMBEDDING_STD)

    def forward(self, input: Tensor) -> Tensor:
        try:
            return super().forward(input)
        except IndexError:  # torch's names neither the id nor the limit
            check_ids(input, len(self.weight))
            raise


class Stack(nn.Module):
    """The embedding, the blocks and the last norm. `Backbone` and the base model of `hf` each add their way to call."""

    def _build(
        self, config: Mamba3Config, make_mixer: Callable[[int], nn.Module], device: Device, dtype: torch.dtype | None
    ) -> None:
        """`make_mixer` makes the mixer of a layer, given its number."""
        width, rms, wide = config.d_model, config.rms_norm, config.residual_in_fp32
        kind: Callable[..., Block] = Block if config.mhc_mult == 1 else partial(HyperBlock, mhc_mult=config.mhc_mult)
        block = partial(kind, rms_norm=rms, residual_in_fp32=wide, device=device, dtype=dtype)
        self.embedding = Embedding(config.padded_vocab_size, width, device=device, dtype=dtype)
        self.layers = nn.ModuleList(block(width, make_mixer(i), config.d_intermediate) for i in range(config.n_layer))
        self.mhc_head = None if config.mhc_mult == 1 else HyperHead(width, config.mhc_mult, device=device, dtype=dtype)
        self.norm_f = AddNorm(width, rms, wide, device, dtype)
        self._branches = config.n_layer * (2 if config.d_intermediate else 1)
        self._shrink_branches()

    @torch.no_grad()
    def _shrink_branches(self, only: Tensor | None = None) -> None:
        """Scale freshly drawn output projections, so that the stream's variance does not grow with the depth."""
        for name, weight in self.layers.named_parameters():
            if (only is None or weight is only) and plain_name(name).endswith(_BRANCH_ENDS):
                weight.div_(math.sqrt(self._branches))

    def mixers(self) -> list[Any]:
        """Each layer's mixer, without its wrappers."""
        return [unwrapped(block.mixer) for block in self.layers]

    def _sees_ahead(self) -> bool:
        """Whether padding on the right would change the tokens before it."""
        return not all(getattr(mixer, "causal", True) for mixer in self.mixers())

    def _is_hooked(self) -> bool:
        """Whether accelerate has spread the model over devices, or offloaded it."""
        return offloading.is_hooked(self) or offloading.is_hooked(self.embedding)

    def _blocks(self) -> list[Any]:
        return [offloading.onloaded(block) for block in self.layers] if self._is_hooked() else list(self.layers)

    def _allocate(
        self,
        rows: int,
        max_seqlen: int | None,
        dtype: torch.dtype,
        ssm_dtype: torch.dtype | None,
        delayed_writes: Any = False,
    ) -> Cache:
        states = allocate_states(self.mixers(), rows, max_seqlen, dtype, ssm_dtype, delayed_writes)
        return Cache(offloading.placed(states, self.mixers()) if self._is_hooked() else states)

    def _run(
        self,
        blocks: list[Any],
        x: Tensor,
        cu_seqlens: Tensor | None,
        cache: Cache | None,
        group: Any = None,
        streams: list[Tensor] | None = None,
    ) -> Tensor:
        """From the embeddings to the last norm's result. `streams` collects the residual stream before each block."""
        given = {"cu_seqlens": cu_seqlens, "inference_params": cache, "group": group}
        options = {name: x for name, x in given.items() if x is not None}  # so a mixer need not know the others
        if self.mhc_head is None:
            residual = None
            small = SmallBatch(options) if cache is not None and group is None and matvec.serves(x) else None
            for block in blocks:
                if streams is not None:
                    streams.append(x if residual is None else (x + residual).to(x.dtype))
                x, residual = block(x, residual, **options) if small is None else small.run(block, x, residual)
            hidden = self.norm_f(x, residual)[0]
        else:
            wide = torch.promote_types(x.dtype, torch.float32)
            stream = expand_to_mhc(x.to(wide) if self.norm_f.wide else x, self.mhc_head.mhc_mult)
            for block in blocks:
                if streams is not None:
                    streams.append(stream.mean(2).to(x.dtype))
                stream = block(stream, dtype=x.dtype, **options)
            hidden = self.norm_f(self.mhc_head(stream), None)[0].to(x.dtype)
        if cu_seqlens is None:
            return hidden
        if group is None:
            return zero_tail(hidden, cu_seqlens.to(hidden.device))
        # Given a bare group, the backbone does not learn where its piece starts.
        return zero_tail(hidden, cu_seqlens - group.start) if isinstance(group, Pieces) else hidden


class Backbone(Stack):
    """That of `Mamba3LM`. `make_mixer` makes the mixer of a layer, given its number."""

    def __init__(
        self, config: Mamba3Config, make_mixer: Callable[[int], nn.Module], device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self._build(config, make_mixer, device, dtype)
        self.checkpointing: dict[str, Any] | None = None  # the keywords of `checkpoint`, while it is on

    def reset_parameters(self) -> None:
        for child in self.children():
            child.apply(_reset)
        self._shrink_branches()

    def forward(
        self,
        input_ids: Tensor | None,
        cu_seqlens: Tensor | None = None,
        cache: Cache | None = None,
        group: Any = None,
        *,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        """(B, S) -> (B, S, d_model), after the last norm, with zeros past the last offset."""
        x, blocks = self.embedding(input_ids) if inputs_embeds is None else inputs_embeds, self._blocks()
        if self.checkpointing is not None and cache is None and torch.is_grad_enabled():  # a cache would advance twice
            blocks = [checkpointed(block, partial(checkpoint, **self.checkpointing)) for block in blocks]
            if self.checkpointing["use_reentrant"] and not x.requires_grad:
                # Behind a frozen embedding, the reentrant kind would give the blocks no gradients.
                x = x.detach().requires_grad_()
        return self._run(blocks, x, cu_seqlens, cache, group)


def checkpointed(block: Callable[..., Any], run: Callable[..., Any]) -> Callable[..., Any]:
    """The block under `run`, a form of torch's `checkpoint`, which would take the block's keywords for its own."""
    return lambda *streams, **options: run(partial(block, **options), *streams)


def _reset(module: Any) -> None:
    if hasattr(module, "reset_parameters") and not is_wrapper(module):  # a wrapper lends the method of its module
        with whole(module):
            module.reset_parameters()
