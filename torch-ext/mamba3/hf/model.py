"""The models of transformers, over the package's own modules."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from .._runtime.backends import check_backend
from .._runtime.op import is_plain
from .._runtime.precision import autocast_dtype
from ..nn.backbone import EMBEDDING_STD, Stack, checkpointed
from ..nn.cache import Cache
from ..nn.checks import check_batch, check_tokens
from ..nn.layout import Layout
from ..nn.mixers import make_mixer, with_mixers
from ..nn.output import score
from ..nn.tied import tied_lookup
from ..ops.loss import IGNORE, check_labels
from . import batches
from .cache import Mamba3Cache, Tokens
from .config import Mamba3Config
from .output import TrainingOutput


class Mamba3PreTrainedModel(PreTrainedModel):
    config_class = Mamba3Config
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    _supports_sdpa = True  # a hybrid's attention is torch's, whether "sdpa" or "eager" is asked for
    _input_embed_layer = "embedding"
    _no_split_modules = ["Block", "HyperBlock"]
    _skip_keys_device_placement = ["cache"]

    @property
    def _stack(self) -> "Mamba3Model":
        return cast(Mamba3Model, self.base_model)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """As `Mamba3LM` does. Those of the module's parameters that a checkpoint gave are left as they are."""
        own = list(module.parameters(recurse=False))
        drawn = {p for p in own if not getattr(p, "_is_hf_initialized", False)}
        if not drawn:
            return
        loaded = [(p, p.clone()) for p in own if p not in drawn]
        if isinstance(module, nn.Embedding):  # a resize makes one of torch's own
            nn.init.normal_(module.weight, std=EMBEDDING_STD)
        elif reset := getattr(module, "reset_parameters", None):
            reset()
        if isinstance(module, nn.Linear):
            self._stack._shrink_branches(only=module.weight)
        for p, values in loaded:
            p.copy_(values)

    def _set_gradient_checkpointing(
        self, enable: bool = True, gradient_checkpointing_func: Callable[..., Any] = checkpoint, every_n_layers: int = 1
    ) -> None:
        super()._set_gradient_checkpointing(enable, gradient_checkpointing_func, every_n_layers)
        self._stack._checkpoint_every = every_n_layers

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoModel") -> None:
        """Does nothing. transformers would copy this source file into every saved folder, where it cannot run."""

    def _read(
        self,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cache: Any,
        use_cache: bool | None,
        keywords: dict[str, Any],
    ) -> tuple[tuple[int, int], Layout | None, Mamba3Cache | None]:
        shape = check_batch(input_ids, inputs_embeds, self.config.d_model, None)
        by_default = self.config.use_cache and not self.training
        must_pack = attention_mask is not None and self._stack._sees_ahead()
        layout, cache = batches.read(
            shape, attention_mask, position_ids, cache, use_cache, by_default, must_pack, keywords
        )
        return shape, layout, cache


class Mamba3Model(Mamba3PreTrainedModel, Stack):
    """The embedding, the blocks and the last norm of `config`. `backend` and `batch_invariant` are `Mamba3LM`'s."""

    def __init__(self, config: Mamba3Config, backend: str = "auto", batch_invariant: bool = False) -> None:
        super().__init__(config)
        check_backend(backend)
        plain = with_mixers(config.architecture(), None)
        self._build(plain, lambda i: make_mixer(i, plain, None, None, None, backend, batch_invariant), None, None)
        self.gradient_checkpointing, self._checkpoint_every = False, 1
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Mamba3Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """`last_hidden_state` (B, S, d_model), zero at padding. The arguments are those of `Mamba3ForCausalLM`."""
        layout = kwargs.pop("_layout", None)  # the head's model has already read this call's keywords
        if layout is None:
            _, layout, cache = self._read(
                input_ids, inputs_embeds, attention_mask, position_ids, cache, use_cache, kwargs
            )
        collect = bool(self.config.output_hidden_states if output_hidden_states is None else output_hidden_states)
        x = self.embedding(input_ids) if inputs_embeds is None else inputs_embeds
        if cache is None:
            states = self._hidden_states(x, layout, None, collect)
        else:
            states = self._continued(x, attention_mask, cache, collect)
        return BaseModelOutputWithPast(
            last_hidden_state=states[-1], cache=cache, hidden_states=tuple(states) if collect else None
        )

    def _hidden_states(self, x: Tensor, layout: Layout, states: Cache | None, collect: bool) -> list[Tensor]:
        """The last norm's result, after the stream before each block if `collect`."""
        blocks = self._blocks()
        if self.gradient_checkpointing and self.training and states is None and torch.is_grad_enabled():
            for i in range(0, len(blocks), self._checkpoint_every):
                blocks[i] = checkpointed(blocks[i], self._gradient_checkpointing_func)
            x = x if x.requires_grad else x.detach().requires_grad_()  # or the reentrant kind gives no gradients
        streams: list[Tensor] = []
        last = self._run(blocks, layout.pack(x), layout.cu_seqlens, states, None, streams if collect else None)
        return [layout.unpack(stream) for stream in (*streams, last)]

    def _continued(self, x: Tensor, mask: Tensor | None, cache: Mamba3Cache, collect: bool) -> list[Tensor]:
        B, S, _ = x.shape

        def run(tokens: Tokens, states: Cache) -> list[Tensor]:
            layout = Layout.of(B, tokens.length, tokens.mask, None, must_pack=True)
            return [y[:, tokens.length - S :] for y in self._hidden_states(tokens.embeds, layout, states, collect)]

        tokens = Tokens(x, None if mask is None else mask[:, mask.shape[1] - S :])
        return cache.advance(tokens, partial(self._allocate, B, None, autocast_dtype(x) or x.dtype, None), run)


class Mamba3ForCausalLM(Mamba3PreTrainedModel, GenerationMixin):
    """The model of `config` with its head, under `mamba_ssm`'s names. `backend` and `batch_invariant` are `Mamba3LM`'s.

    It takes no `mixers`. `attn_implementation` may be "sdpa" or "eager", and both run torch's attention.
    `resize_token_embeddings` takes any size.

    >>> model = mamba3.hf.Mamba3ForCausalLM(mamba3.hf.Mamba3Config(d_model=64, n_layer=2, vocab_size=100))
    >>> input_ids = torch.randint(100, (2, 16))
    >>> model(input_ids, labels=input_ids).loss.backward()
    >>> model.generate(input_ids, max_new_tokens=4, num_beams=2).shape
    torch.Size([2, 20])
    """

    _tied_weights_keys = {"lm_head.weight": "backbone.embedding.weight"}

    def __init__(self, config: Mamba3Config, backend: str = "auto", batch_invariant: bool = False) -> None:
        super().__init__(config)
        self.backbone = Mamba3Model(config, backend, batch_invariant)
        self.lm_head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Mamba3Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """The arguments mean what they do in transformers. Each sequence gets the result that it would have alone.

        `attention_mask` (B, S) is zero at padding. A row holds several sequences if `cu_seq_lens_q` or `seq_idx` in
        `kwargs` say so, or else if `position_ids` start again. The loss never holds the logits, and covers every
        position whatever `logits_to_keep` is. Its sum is divided by `num_items_in_batch` if `kwargs` has that.

        `logits_to_keep` is a number of last positions, or a tensor of positions.

        A position that does not increase starts a sequence, and positions have no other effect. The host reads the
        mask, seq_idx and position_ids, which waits for the GPU. Under `torch.compile` the last two break the graph. The
        loss takes `labels` or `shift_labels`, and skips padding and each sequence's first label. In training mode with
        labels, the logits are computed only if they are read by attribute or index.

        A call in eval mode makes a cache by default, unless its rows are packed. `output_hidden_states` gives the
        residual stream before each block and the last norm's result; with hyper-connections, the mean of the stream's
        copies. Any unknown keyword, such as `output_attentions`, warns and has no effect.
        """
        targets = kwargs.pop("shift_labels", None)
        shape, layout, cache = self._read(
            input_ids, inputs_embeds, attention_mask, position_ids, cache, use_cache, kwargs
        )
        check_tokens("labels", labels, shape, None)
        check_tokens("shift_labels", targets, shape, None)
        if cache is not None and labels is not None and is_plain((labels,)):  # before the cache moves on
            check_labels(labels, self.config.vocab_size)
        weight = None
        if input_ids is not None and (labels is not None or targets is not None):
            inputs_embeds, weight = tied_lookup(self.backbone, self.lm_head, input_ids)
            input_ids = input_ids if weight is None else None
        base = self.backbone(
            *(input_ids, attention_mask, None, cache, inputs_embeds, None, output_hidden_states),
            _layout=layout,
            return_dict=True,
        )
        hidden, rest = base.last_hidden_state, {"cache": cache, "hidden_states": base.hidden_states}
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        if labels is None and targets is None:
            return CausalLMOutputWithPast(logits=self.lm_head(hidden[:, kept]), **rest)

        if layout is None:
            layout = Layout.of(*shape, attention_mask, None, must_pack=False)
        if targets is not None:  # each is the label of the next position, which the last one lacks
            hidden, labels, layout = pad(hidden, (0, 0, 0, 1)), pad(layout.fill(targets, IGNORE), (1, 0)), Layout()
        labels = layout.pack(cast(Tensor, labels), IGNORE)
        output = score(
            self.lm_head,
            layout.pack(hidden),
            lambda x: layout.unpack(x)[:, : shape[1]][:, kept],
            labels,
            layout.cu_seqlens,
            weight=weight,
        )
        loss, items = cast(Tensor, output.loss), kwargs.get("num_items_in_batch")
        if items is not None:
            items = items.to(loss.device).clamp(min=1) if isinstance(items, Tensor) else max(items, 1)
            loss = loss * layout.count_targets(labels).to(loss.device) / items
        if self.training and torch.is_grad_enabled():
            return TrainingOutput(loss=loss, logits=cast(Tensor, output), **rest)
        return CausalLMOutputWithPast(loss=loss, logits=output.logits, **rest)

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        """Opened untied, the pickle of a tied model gives two parameters over one memory. This separates them."""
        super().tie_weights(*args, **kwargs)
        head: Any = getattr(self.lm_head, "weight", None)
        embedding = self.backbone.embedding.weight
        separate = type(head) is nn.Parameter and head is not embedding and head.device == embedding.device
        if separate and not self.config.tie_embeddings and not embedding.is_meta and embedding.is_set_to(head):
            self.lm_head.weight.data = embedding.detach().clone()

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, *args: Any, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        inputs = super().prepare_inputs_for_generation(input_ids, *args, inputs_embeds=inputs_embeds, **kwargs)
        inputs.pop("position_ids", None)  # the states count positions, and a row of prompts is one sequence
        return batches.padded_on_the_left(inputs)

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        if model_kwargs.get("cache") is not None or generation_config.use_cache is False:
            cast(Any, super())._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)
            return
        if (kind := generation_config.cache_implementation) not in (None, "dynamic"):
            raise ValueError(f"the model has its own kind of cache, so cache_implementation cannot be {kind!r}")
        model_kwargs["cache"] = cache = Mamba3Cache()
        if generation_config.is_assistant:
            cache.activate_past_recording()
