"""From token ids to the last hidden states."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..distributed.pieces import Pieces
from ..mhc import HyperHead, expand_to_mhc
from ..ops.scan.api import zero_tail
from .block import AddNorm, Block, Device, HyperBlock
from .cache import Cache
from .checks import check_ids
from .config import Mamba3Config
from .fsdp import whole
from .wrappers import is_wrapper, plain_name, unwrapped

EMBEDDING_STD = 0.02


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


class Backbone(nn.Module):
    """The embedding, the blocks and the last norm. `make_mixer` makes the mixer of a layer, given its number."""

    def __init__(
        self, config: Mamba3Config, make_mixer: Callable[[int], nn.Module], device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        width, rms, wide = config.d_model, config.rms_norm, config.residual_in_fp32
        kind: Callable[..., Block] = Block if config.mhc_mult == 1 else partial(HyperBlock, mhc_mult=config.mhc_mult)
        block = partial(kind, rms_norm=rms, residual_in_fp32=wide, device=device, dtype=dtype)
        self.embedding = Embedding(config.padded_vocab_size, width, device=device, dtype=dtype)
        self.layers = nn.ModuleList(block(width, make_mixer(i), config.d_intermediate) for i in range(config.n_layer))
        self.mhc_head = None if config.mhc_mult == 1 else HyperHead(width, config.mhc_mult, device=device, dtype=dtype)
        self.norm_f = AddNorm(width, rms, wide, device, dtype)
        self.checkpointing: dict[str, Any] | None = None  # the keywords of `checkpoint`, while it is on
        self._branches = config.n_layer * (2 if config.d_intermediate else 1)
        self._shrink_branches()

    def reset_parameters(self) -> None:
        for child in self.children():
            child.apply(_reset)
        self._shrink_branches()

    @torch.no_grad()
    def _shrink_branches(self) -> None:
        """Scale freshly drawn output projections, so that the stream's variance does not grow with the depth."""
        for name, weight in self.layers.named_parameters():
            if plain_name(name).endswith((".mixer.out_proj.weight", ".mlp.fc2.weight")):
                weight.div_(math.sqrt(self._branches))

    def forward(
        self, input_ids: Tensor, cu_seqlens: Tensor | None = None, cache: Cache | None = None, group: Any = None
    ) -> Tensor:
        """(B, S) -> (B, S, d_model), after the last norm, with zeros past the last offset."""
        given = {"cu_seqlens": cu_seqlens, "inference_params": cache, "group": group}
        options = {name: x for name, x in given.items() if x is not None}  # so a mixer need not know the others
        x, blocks = self.embedding(input_ids), cast(Any, self.layers)
        if self.checkpointing is not None and cache is None and torch.is_grad_enabled():  # a cache would advance twice
            blocks = [partial(_checkpointed, block, self.checkpointing) for block in blocks]
            if self.checkpointing["use_reentrant"] and not x.requires_grad:
                x.requires_grad_()  # behind a frozen embedding, the reentrant kind would give the blocks no gradients

        if self.mhc_head is None:
            residual = None
            for block in blocks:
                x, residual = block(x, residual, **options)
            hidden = self.norm_f(x, residual)[0]
        else:
            wide = torch.promote_types(x.dtype, torch.float32)
            stream = expand_to_mhc(x.to(wide) if self.norm_f.wide else x, self.mhc_head.mhc_mult)
            for block in blocks:
                stream = block(stream, dtype=x.dtype, **options)
            hidden = self.norm_f(self.mhc_head(stream), None)[0].to(x.dtype)
        if cu_seqlens is None or group is None:
            return zero_tail(hidden, cu_seqlens)
        # Given a bare group, the backbone does not learn where its piece starts.
        return zero_tail(hidden, cu_seqlens - group.start) if isinstance(group, Pieces) else hidden

    def mixers(self) -> list[Any]:
        """Each layer's mixer, without its wrappers."""
        return [unwrapped(block.mixer) for block in self.layers]


def _checkpointed(block: nn.Module, keywords: dict[str, Any], *streams: Tensor | None, **options: Any) -> Any:
    return checkpoint(partial(block, **options), *streams, **keywords)


def _reset(module: Any) -> None:
    if hasattr(module, "reset_parameters") and not is_wrapper(module):  # a wrapper lends the method of its module
        with whole(module):
            module.reset_parameters()
