"""The language model as classes of vLLM, over the package's own blocks."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.model_executor.models.interfaces import HasInnerState, IsAttentionFree, IsHybrid, SupportsMambaPrefixCaching
from vllm.model_executor.models.utils import maybe_prefix

from ..nn import model as plain
from ..nn.backbone import Stack
from ..nn.checkpoints.weights import EMBEDDING, HEAD, check, tie
from ..nn.config import LAYER, Mamba3Config
from ..nn.wrappers import plain_name
from ..ops.swiglu import swiglu
from . import states
from .attention import PagedMHA
from .config import architecture, check_draft_model, pages_copy
from .mamba2 import Mamba2Mixer
from .mixer import Mixer
from .parallel import InProjection, OutProjection, Segment, ShardedConv1d
from .stateful import slot_shapes


class ParallelMLP(nn.Module):
    def __init__(self, d_model: int, width: int, prefix: str) -> None:
        super().__init__()
        self.fc1 = InProjection(d_model, [Segment(width)] * 2, False, f"{prefix}.fc1")
        self.fc2 = OutProjection([Segment(width)], d_model, False, f"{prefix}.fc2")

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(swiglu(self.fc1(x)))


class Backbone(Stack):
    """Each rank has the norms and the hyper-connections whole, and its share of the rest."""

    def __init__(self, vllm_config: VllmConfig, config: Mamba3Config, prefix: str) -> None:
        super().__init__()
        self._build(config, lambda i: nn.Identity(), "meta", None)
        self.embedding = VocabParallelEmbedding(config.vocab_size, config.d_model, prefix=f"{prefix}.embedding")
        state_space = Mixer if config.ssm_cfg["layer"] == LAYER else Mamba2Mixer
        for i, block in enumerate(self._blocks()):
            kind = PagedMHA if i in config.attn_layer_idx else state_space
            block.mixer = kind(vllm_config, config, f"{prefix}.layers.{i}.mixer")
            if block.mlp is not None:
                block.mlp = ParallelMLP(config.d_model, block.mlp.fc2.in_features, f"{prefix}.layers.{i}.mlp")
        for module in self.modules():
            if any(p.is_meta for p in module.parameters(recurse=False)):
                module.to_empty(device=self.embedding.weight.device, recurse=False)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        return self._run([partial(block, positions=positions) for block in self.layers], x[None], None, None)[0]


class _LanguageModel(nn.Module):
    """Its parameters have the checkpoint's names. The vocabulary's padding is left out, as `generate` leaves it."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        check_draft_model(vllm_config)  # `check_engine` does not run where the main model is another's
        self.config = vllm_config.model_config.hf_config
        self.architecture = config = architecture(vllm_config)
        self.backbone = Backbone(vllm_config, config, maybe_prefix(prefix, "backbone"))
        self.lm_head = ParallelLMHead(config.vocab_size, config.d_model, prefix=maybe_prefix(prefix, "lm_head"))
        if config.tie_embeddings:
            self.lm_head = self.lm_head.tie_weights(self.backbone.embedding)
        self.logits_processor = LogitsProcessor(config.vocab_size)

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> tuple[tuple[int], ...]:
        return slot_shapes(vllm_config, architecture(vllm_config))

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> tuple[torch.dtype, ...]:
        return states.WORD, states.WORD

    @classmethod
    def get_mamba_state_copy_func(cls) -> tuple[Callable[..., Any], ...]:
        """For the two parts of a slot. Without drafts, the two ways to copy are the same."""
        return pages_copy() or get_temporal_copy_spec, get_temporal_copy_spec

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.backbone.embedding(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        return self.backbone(self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds, positions)

    def compute_logits(self, hidden_states: Tensor) -> Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Returns the names that it loaded, by which vLLM finds what a checkpoint lacks."""
        config, loaded, tied = self.architecture, set(), {}
        expected = plain.Mamba3LM(config, "meta").state_dict()
        for given, x in weights:
            name = plain_name(given)
            check({name: x}, {name: expected[name]} if name in expected else {})
            if config.tie_embeddings and name in (EMBEDDING, HEAD):
                tied[name] = x
            else:
                self._load(name, x)
                loaded.add(name)
        if tied:
            tie(tied)
            self._load(EMBEDDING, tied[EMBEDDING])
        return loaded | tied.keys()

    def _load(self, name: str, x: Tensor) -> None:
        module, parameter = self.get_submodule(name.rpartition(".")[0]), self.get_parameter(name)
        if isinstance(module, (InProjection, OutProjection, ShardedConv1d)):
            x = module.arrange(x)
        elif name in (EMBEDDING, HEAD):
            x = x[: self.architecture.vocab_size]
        getattr(parameter, "weight_loader", default_weight_loader)(parameter, x)


class Mamba3LM(_LanguageModel, HasInnerState, IsAttentionFree, SupportsMambaPrefixCaching):
    """A model whose mixers are all Mamba-3, or all Mamba-2."""


class Mamba3HybridLM(_LanguageModel, HasInnerState, IsHybrid):
    """A model with attention in some layers."""
