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
from ..ops.scan.api import zero_tail
from .block import AddNorm, Block, Device
from .cache import Cache
from .config import Mamba3Config
from .hyper_block import HyperBlock
from .inputs import check_ids
from .sharding import whole
from .wrappers import is_wrapper, plain_name

EMBEDDING_STD = 0.02


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=EMBEDDING_STD)

    def forward(self, input: Tensor) -> Tensor:
        try:
            return super().forward(input)
        except IndexError:  # torch's names neither the id nor the limit
            check_ids(input, len(self.weight))
            raise


class Backbone(nn.Module):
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
        # A mixer is given only the keywords in use, so it need not know the others.
        options: dict[str, Any] = {} if cu_seqlens is None else {"cu_seqlens": cu_seqlens}
        if cache is not None:
            options["inference_params"] = cache
        if group is not None:
            options["group"] = group
        # Running a block again would advance a cache twice.
        checkpointing = self.checkpointing if cache is None and torch.is_grad_enabled() else None

        x = self.embedding(input_ids)
        if checkpointing is not None and checkpointing["use_reentrant"] and not x.requires_grad:
            x.requires_grad_()  # behind a frozen embedding, the reentrant kind would give the blocks no gradients
        if self.mhc_head is None:
            hidden = self._residual(x, options, checkpointing)
        else:
            hidden = self._hyper_connected(self.mhc_head, x, options, checkpointing)
        if cu_seqlens is None or group is None:
            return zero_tail(hidden, cu_seqlens)
        # Given a bare group, the backbone does not learn where its piece starts.
        return zero_tail(hidden, cu_seqlens - group.start) if isinstance(group, Pieces) else hidden

    def _residual(self, x: Tensor, options: dict[str, Any], checkpointing: dict[str, Any] | None) -> Tensor:
        residual = None
        for block in self.layers:
            if checkpointing is None:
                x, residual = block(x, residual, **options)
            else:
                x, residual = checkpoint(partial(block, **options), x, residual, **checkpointing)
        return self.norm_f(x, residual)[0]

    def _hyper_connected(
        self, head: HyperHead, x: Tensor, options: dict[str, Any], checkpointing: dict[str, Any] | None
    ) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        stream = expand_to_mhc(x.to(wide) if self.norm_f.wide else x, head.mhc_mult)
        for block in self.layers:
            run = partial(block, dtype=x.dtype, **options)
            stream = run(stream) if checkpointing is None else checkpoint(run, stream, **checkpointing)
        return self.norm_f(head(stream), None)[0].to(x.dtype)


def _reset(module: Any) -> None:
    if hasattr(module, "reset_parameters") and not is_wrapper(module):  # a wrapper lends the method of its module
        with whole(module):
            module.reset_parameters()
