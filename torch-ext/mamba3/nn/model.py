"""The Mamba-3 language model."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._runtime.backends import check_backend
from .._runtime.op import is_plain
from .._runtime.precision import FLOATS, autocast_dtype
from .._runtime.warnings import warn
from .._runtime.weight_decay import PartlyUndecayed
from ..ops.loss import IGNORE, check_labels
from . import context_parallel, fsdp, small_batch
from .backbone import Backbone
from .base import LanguageModel
from .block import Device
from .cache import Cache
from .checkpoints import hub, weights
from .checkpoints.api import outline, save
from .checkpoints.formats import Format
from .checks import check_batch, check_inputs, check_mask
from .config import Mamba3Config
from .generation.choosing import Chooser, LogitsProcessor
from .generation.decoding import decode
from .generation.kept import MAX_GRAPHS, KeptSteps
from .generation.prompts import Batch, Prompts
from .generation.sampling import Sampler
from .generation.transcript import Streamer, Transcript
from .layout import Layout
from .mixers import Mixers, check_mixers, make_mixer, with_mixers
from .offloading import execution_device
from .output import Output, ReplicaOutput, last_positions, score
from .states import Delays
from .tied import tied_lookup


class Mamba3LM(LanguageModel):
    """An embedding, blocks and a head as `config` describes, on `device` in `dtype`, with `mamba_ssm`'s names.

    With `mixers`, layer i gets mixers[i](d_model, layer_idx=i, device=, dtype=, **config.attn_cfg) in place of the
    built-in mixer. `backend` and `batch_invariant` go to the state-space layers, and are not saved.

    `from_pretrained` makes each of those mixers twice, first on the meta device. To serve a split sequence, a mixer
    must name `group` among the parameters of its forward, or the call raises TypeError. It gets an object with the
    process `group`, this `rank`, every rank's `lengths`, this piece's `start`, the `total` length, and `add_up(x)`, a
    differentiable sum over the ranks.

    >>> model = mamba3.Mamba3LM(mamba3.Mamba3Config(d_model=64, n_layer=2, vocab_size=100))
    >>> input_ids = torch.randint(100, (2, 16))
    >>> model(input_ids, labels=input_ids).loss.backward()
    >>> model.generate(input_ids, max_new_tokens=4).shape
    torch.Size([2, 20])
    """

    def __init__(
        self,
        config: Mamba3Config,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        mixers: Mixers | None = None,
        backend: str = "auto",
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(config, Mamba3Config):
            raise TypeError(f"config must be a Mamba3Config (see its from_dict), got {type(config).__name__}")
        _check_options(dtype, mixers, backend)
        self.config = config = with_mixers(config, mixers)
        self.backbone = Backbone(
            config, lambda i: make_mixer(i, config, mixers, device, dtype, backend, batch_invariant), device, dtype
        )
        head_device = "meta" if config.tie_embeddings else device
        self.lm_head = nn.Linear(config.d_model, config.padded_vocab_size, False, head_device, dtype)
        if config.tie_embeddings:
            self.lm_head.weight = self.backbone.embedding.weight

    @property
    def device(self) -> torch.device:
        """The embedding's device, or the one that it runs on if accelerate has offloaded it."""
        device = self.backbone.embedding.weight.device
        return execution_device(self.backbone.embedding) if device.type == "meta" else device

    @property
    def dtype(self) -> torch.dtype:
        """The embedding's dtype."""
        return self.backbone.embedding.weight.dtype

    def reset_parameters(self) -> None:
        """Initialise every parameter as the constructor does, for instance after `to_empty`.

        On a sharded model every rank must call it, and the weights are those that rank 0 would draw alone.
        """
        fsdp.reshard(self)
        if not self._tied():
            with fsdp.whole(self.lm_head):
                self.lm_head.reset_parameters()
        self.backbone.reset_parameters()

    def no_weight_decay(self) -> set[str]:
        """The parameters to exempt from weight decay, by name: `fully_shard` drops the attribute that marks them."""
        names = {name for name, p in self.named_parameters() if getattr(p, "_no_weight_decay", False)}
        for owner, module in self.named_modules():
            if isinstance(module, PartlyUndecayed):
                names |= {f"{owner}.{name}" for name in module._undecayed}
        return names

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: Mapping[str, Any] | None = None) -> None:
        """Keep only each block's input for backward. `gradient_checkpointing_kwargs` go to torch's `checkpoint`.

        Both values of `use_reentrant` work. A call with a cache is not checkpointed.
        """
        self.backbone.checkpointing = {"use_reentrant": False, **(gradient_checkpointing_kwargs or {})}

    def gradient_checkpointing_disable(self) -> None:
        """Keep all of each block's activations again."""
        self.backbone.checkpointing = None

    def forward(
        self,
        input_ids: Tensor | None = None,
        labels: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        cache: Cache | None = None,
        *,
        last_only: bool = False,
        group: Any = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Output | ReplicaOutput:
        """For `input_ids` (B, S), returns `.logits` (B, S, V), with V the padded vocabulary, and `.loss`.

        The loss needs `labels` (B, S), which are not shifted: the logits at t are scored against the label at t + 1,
        and -100 is ignored. The offsets `cu_seqlens` (n + 1,) pack n sequences into B = 1; the tokens past the last are
        padding, with zero logits, and reach no loss, gradient or state. The call continues from `cache`, and updates it
        in place. `last_only` keeps the logits of each sequence's last position, (n, 1, V).

        `attention_mask` (B, S) is zero at padding, on either side, and each row then runs as if it had none.
        `inputs_embeds` (B, S, d_model) takes the place of input_ids and the embedding.

        With `group`, a process group or a 1-D DeviceMesh, each rank passes its consecutive piece of input_ids and
        labels, and the whole sequence's cu_seqlens. Every rank gets the whole sequence's loss, and the average of the
        ranks' gradients is one process's.

        With last_only an empty sequence gets zeros, and with group every rank gets every sequence's last position. The
        ranks must agree on the batch size, the configuration, cu_seqlens, last_only, whether there are labels, the
        parameters' dtypes, shapes and devices, which of them are frozen, and the gradient and checkpointing modes, or
        all of them raise.

        A mask's padding has zero logits. With a cache, the mask may have extra columns in front for earlier calls,
        which are ignored. A mask packs the rows into one, so the mixers get cu_seqlens. An eager call skips the packing
        if there is no padding, or if it is all on the right and the call has neither a cache nor last_only.

        The loss takes d_model tokens at a time, or in a large batch an eighth of them (a sixteenth in float32), up to
        4,096. If `lm_head` has hooks or was replaced, it is called on 256 tokens at a time, and a bad label on a GPU
        then fails as in torch's `cross_entropy`. An `fc2` that has hooks or was replaced keeps its input for backward.
        Logits that are read later are computed under the call's autocast and gradient modes. `DataParallel` and
        `torch.export` compute them at once.

        A call with a cache, without gradients, of up to 16 tokens in a 16-bit dtype multiplies by the package's own
        kernel, whose results differ from torch's by rounding. That covers `Mamba3` mixers, the MLPs and the head. A
        branch with hooks, adapters, a bias, a quantised weight or another class of module is called as usual, with a
        warning. So, without one, are other mixers, mHC's blocks, compiled blocks, blocks on the portable backend, and
        all modules under `torch.compile`, a mode or transform of torch, or autocast to another dtype.
        """
        pieces, layout = None, Layout(cu_seqlens)
        if group is None:
            device = None if self.backbone._is_hooked() else self.device
            shape = check_batch(input_ids, inputs_embeds, self.config.d_model, device)
            check_inputs(shape, labels, cu_seqlens, cache, device)
            check_mask(attention_mask, shape, cache is not None, device)
            if attention_mask is not None:
                must_pack = last_only or cache is not None or self.backbone._sees_ahead()
                layout = Layout.of(*shape, attention_mask, cu_seqlens, must_pack)
        else:
            others = attention_mask is not None or inputs_embeds is not None
            pieces = context_parallel.agree_on_call(
                self, group, input_ids, labels, cu_seqlens, cache, last_only, others
            )
        cu_seqlens = layout.cu_seqlens
        if labels is not None:
            labels = layout.pack(labels, IGNORE)
            if cache is not None and is_plain((labels,)):  # before the cache moves on
                check_labels(labels, self.config.padded_vocab_size)
        weight = None
        if inputs_embeds is None:
            ids = layout.pack(cast(Tensor, input_ids))
            x, weight = (None, None) if labels is None else tied_lookup(self.backbone, self.lm_head, ids)
            if x is None:
                hidden = self.backbone(ids, cu_seqlens, cache, pieces)
            else:
                hidden = self.backbone(None, cu_seqlens, cache, pieces, inputs_embeds=x)
        else:
            hidden = self.backbone(None, cu_seqlens, cache, inputs_embeds=layout.pack(inputs_embeds))
        show = partial(last_positions, cu_seqlens=cu_seqlens, pieces=pieces) if last_only else layout.unpack
        if cache is not None and labels is None:
            output = Output(None, small_batch.project(self.lm_head, show(hidden)))
        else:
            output = score(self.lm_head, hidden, show, labels, cu_seqlens, pieces, weight)
        return ReplicaOutput(output.items()) if getattr(self, "_is_replica", False) else output

    def allocate_inference_cache(
        self,
        batch_size: int,
        max_seqlen: int | None = None,
        *,
        ssm_dtype: torch.dtype | None = None,
        delayed_writes: Delays = False,
    ) -> Cache:
        """A cache with `batch_size` empty slots, whose states have `ssm_dtype`. `max_seqlen` is attention's room.

        With `delayed_writes` the states are `DelayedPool`s, or with "auto" those that the CUDA kernels would step.
        """
        if not (isinstance(batch_size, Integral) and batch_size >= 0):
            raise ValueError(f"batch_size must be an integer, 0 or more, got {batch_size!r}")
        if ssm_dtype not in (None, torch.float32, torch.bfloat16):
            raise TypeError(f"ssm_dtype must be torch.float32, torch.bfloat16 or None, got {ssm_dtype!r}")
        dtype = autocast_dtype(torch.empty(0, dtype=self.dtype, device=self.device)) or self.dtype
        return self.backbone._allocate(batch_size, max_seqlen, dtype, ssm_dtype, delayed_writes)

    @torch.no_grad()
    def generate(
        self,
        input_ids: Batch,
        max_new_tokens: int = 32,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        generator: torch.Generator | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        pad_token_id: int | None = None,
        attention_mask: Tensor | None = None,
        streamer: Streamer | None = None,
        cuda_graph: bool = True,
        ssm_dtype: torch.dtype | None = None,
        cache: Cache | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        logits_processor: LogitsProcessor | None = None,
        return_logprobs: bool = False,
    ) -> Any:
        """`input_ids` with up to `max_new_tokens` more: a tensor for (B, S), and a list of 1-D tensors for a list.

        `attention_mask` (B, S) is zero where a tensor of prompts is padding. The call continues from `cache`, and
        leaves in it all but each row's last token, with which the next turn starts.

        `repetition_penalty` lowers the logits of the call's tokens so far, and `logits_processor`(ids, logits) returns
        the logits to choose from. A `temperature` of 0 is greedy; otherwise `generator` draws from the `top_k`
        likeliest tokens, of those the fewest that hold `top_p`, and of those the ones with `min_p` of the likeliest's
        probability. Logits that are NaN raise. `return_logprobs` makes the result a pair, whose second half has the new
        tokens' log-probabilities under the model's own logits.

        A row ends with the first `eos_token_id` that it emits. In a tensor, `pad_token_id`, by default the first of
        those, follows until all rows have ended. The `put` of `streamer` gets the prompts and then each step's tokens
        (B,), on the CPU, and its `end` is called last. An `ssm_dtype` of bfloat16 makes the states smaller, and
        rounds them whenever they are written.

        On a GPU, `cuda_graph` replays the step from a graph, which the model keeps: see `keep_graphs`.

        The result is int64, on the model's device. The penalty divides the positive logits and multiplies the negative
        ones, and ignores earlier turns, since a cache holds no ids. The processor runs after it, once a step and
        outside the graph. It gets the ids so far (B, S + t) on the model's device, and float32 logits (B, vocab_size).
        For it and the streamer, a list of prompts is padded on the left. Log-probabilities are float32, as a list or as
        (B, T) with zeros for padding. A row of logits that is all −∞ raises too. An exception from the streamer ends
        the call, and its `end` is called after any error.

        The host reads each token while the GPU computes the next, except with a processor, or with both a cache and a
        streamer. Only a call for more than four tokens captures a graph. Prompts of up to 256 tokens in all, in up to
        16 rows, are padded to 256 tokens, and their prefill becomes a graph too once a call finds a kept one. That
        needs `Mamba3` layers in a 16-bit dtype, without hooks or adapters.

        If another thread's native code aborts a capture, it is tried twice more. Under torch 2.11 the capture goes
        through CUDA's driver, since torch's own would make other threads' dropout fail. A step that draws random
        numbers itself, or runs on ROCm, still uses torch's.
        """
        if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
            raise TypeError(f"streamer must have the methods put and end, got {type(streamer).__name__}")
        try:
            if any(map(fsdp.is_unit, self.modules())):
                raise RuntimeError(
                    "generate needs an unsharded model, since ranks that stop at different tokens would wait for each "
                    f"other: {fsdp.HOW_TO_GATHER}, then load that with from_pretrained"
                )
            if not (isinstance(max_new_tokens, Integral) and max_new_tokens >= 0):
                raise ValueError(f"max_new_tokens must be an integer, 0 or more, got {max_new_tokens!r}")
            sampler = Sampler(temperature, top_k, top_p, min_p, generator)
            if generator is not None and temperature and generator.device.type != self.device.type:
                raise ValueError(f"generator must be on the model's device, {self.device}, got {generator.device}")
            prompts = Prompts.read(input_ids, attention_mask, self.config.padded_vocab_size)
            transcript = Transcript(len(prompts.rows), eos_token_id, pad_token_id, self.config.vocab_size, streamer)
            choose = Chooser(sampler, repetition_penalty, logits_processor, return_logprobs, prompts, transcript)
            if cuda_graph and self.device.type == "cuda" and self.backbone._is_hooked():
                warn("generate runs without a CUDA graph under accelerate's hooks; cuda_graph=False silences this")
                cuda_graph = False
            decode(self, prompts, max_new_tokens, choose, transcript, cache, cuda_graph, ssm_dtype)
            rows = transcript.after(prompts, self.device)
            return (rows, transcript.beside(prompts, choose.logprobs, self.device)) if return_logprobs else rows
        finally:
            if streamer is not None:  # after an error too: another thread may be waiting on it
                streamer.end()

    def keep_graphs(self, max_graphs: int = MAX_GRAPHS, max_bytes: int | None = None) -> None:
        """Bound what `generate` keeps for later calls: `max_graphs` graphs, whose buffers take `max_bytes` in all.

        None is an eighth of the GPU's memory. The least recently used graph goes first.

        0 graphs keeps nothing. A graph that is too large by itself lasts for its call, with a warning. Each batch size,
        ssm_dtype, stream, setting of torch and cache of the caller's has its own graph. So has plain greedy choice,
        while all other choices share one. A hybrid's text that outgrows its room needs a new graph, and so does a call
        that finds the kept one in use by another thread. A copied or pickled model starts without graphs.
        """
        for name, bound in (("max_graphs", max_graphs), ("max_bytes", 0 if max_bytes is None else max_bytes)):
            if not (isinstance(bound, Integral) and bound >= 0):
                raise ValueError(f"{name} must be an integer, 0 or more, got {bound!r}")
        kept = KeptSteps.of(self)
        kept.max_graphs, kept.max_bytes = max_graphs, max_bytes
        kept.trim(self.device)

    def release_graphs(self) -> None:
        """Free the graphs that `generate` has kept, with their states and buffers.

        Deleting or moving the model does so too. One pool on each GPU, with the temporaries of the largest step, stays
        for later graphs.
        """
        KeptSteps.of(self).clear()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """A model that leaves a GPU must not leave its kept states behind."""
        super()._apply(*args, **kwargs)
        KeptSteps.drop_outdated(self)
        return self

    @classmethod
    def from_pretrained(
        cls,
        path_or_repo_id: str | os.PathLike[str],
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        mixers: Mixers | None = None,
        backend: str = "auto",
        batch_invariant: bool = False,
        revision: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
    ) -> "Mamba3LM":
        """The model in the folder or Hub repository `path_or_repo_id`, on `device`, in eval mode.

        A `dtype` of None keeps each tensor's own. `mixers`, `backend` and `batch_invariant` are the constructor's, and
        `revision`, `cache_dir`, `token` and `local_files_only` go to `hf_hub_download`.

        Any other dtype converts the weights, except those that a layer keeps in float32. The weights come from the
        first of `model.safetensors`, `pytorch_model.bin`, safetensors shards and pickled shards that is there. In a
        folder of `mamba3.hf`, safetensors shards come before a pickle, as in transformers. A tied weight may be stored
        under either name or both.

        Files are memory-mapped, except for a pickle that was compressed or is from before torch 1.6. Such an old
        pickle, or one saved with torch's checksums off, is checked only for its length and structure.
        """
        _check_options(dtype, mixers, backend)
        target = torch.get_default_device() if device is None else torch.device(device)
        build = partial(cls, mixers=mixers, backend=backend, batch_invariant=batch_invariant)
        options = {"revision": revision, "cache_dir": cache_dir, "token": token, "local_files_only": local_files_only}
        with hub.locate(path_or_repo_id, **options) as files:
            model, tensors = outline(files, build, dtype)
            for i in mixers or ():  # they may hold tensors that no checkpoint has, such as rotary tables
                model.backbone.layers[i].mixer = make_mixer(i, model.config, mixers, target, model.dtype)
            weights.assign(model, tensors, target, convert=dtype is not None)
        return model.eval()

    def save_pretrained(
        self,
        path: str | os.PathLike[str],
        *,
        state_dict: Mapping[str, Tensor] | None = None,
        safe_serialization: bool = False,
        max_shard_size: int | str | None = None,
    ) -> None:
        """Replace the checkpoint in the folder `path` by `config.json` and `pytorch_model.bin`, wholly or not at all.

        `state_dict` is saved in place of the model's own tensors. A sharded model needs it: this is never a collective.
        `safe_serialization` writes `model.safetensors` in place of the pickle. `max_shard_size`, in bytes or as "5GB",
        splits larger weights into shards with an index.

        Shards need `huggingface_hub`. The new files are read back before they replace the old. A model that came from a
        folder of `mamba3.hf` also gets that folder's `modeling_mamba3_lm.py`, and its `dtype` entry follows the
        weights. Wrappers of `torch.compile` and of activation checkpointing leave no trace. Any other module in place
        of a `Mamba3` or a `Mamba2` is saved as a mixer of the user's, with a warning.
        """
        save(self, Path(path).expanduser(), Mamba3LM, state_dict, Format(safe_serialization, max_shard_size))


def _check_options(dtype: torch.dtype | None, mixers: Mixers | None, backend: str) -> None:
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"dtype must be torch.bfloat16, float16, float32, float64 or None, got {dtype!r}")
    check_mixers(mixers)
    check_backend(backend)
