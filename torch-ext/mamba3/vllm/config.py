"""A checkpoint's `config.json` as vLLM reads it, and what the plugin refuses to serve."""

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig
from vllm.config import VllmConfig
from vllm.transformers_utils.config_parser_base import ConfigParserBase
from vllm.transformers_utils.utils import without_trust_remote_code

from ..nn.config import LAYER, Mamba3Config
from ..nn.mamba2 import Mamba2
from ..nn.mixers import make_mixer, with_mixers
from ..ops.delayed.api import LONGEST_DRAFT

# vLLM takes a class for each kind. Neither is "Mamba3ForCausalLM", which is also a model of transformers' own.
ATTENTION_FREE, HYBRID = "Mamba3LM", "Mamba3HybridLM"


class Config(PreTrainedConfig):
    """The file's entries, and the same sizes under the names that vLLM asks for."""

    model_type = "mamba3_lm"


class Parser(ConfigParserBase):
    """It goes in front of vLLM's parser for `config.json`, since `mamba_ssm`'s files name no model type."""

    def parse(
        self,
        model: str | Path,
        trust_remote_code: bool,
        revision: str | None = None,
        code_revision: str | None = None,
        **kwargs: Any,
    ) -> tuple[dict[str, Any], PreTrainedConfig]:
        entries = PreTrainedConfig.get_config_dict(model, revision=revision, **without_trust_remote_code(kwargs))[0]
        if not _is_ours(entries):
            return super().parse(model, trust_remote_code, revision, code_revision, **kwargs)
        names = _names_for_vllm(_checked(entries))
        kept = {name: x for name, x in entries.items() if name not in ("auto_map", "model_type")}
        return entries, Config.from_dict(kept | names, name_or_path=str(model))


def architecture(vllm_config: VllmConfig) -> Mamba3Config:
    return _checked(vllm_config.model_config.hf_config.to_dict())


def ssm_dtype(vllm_config: VllmConfig) -> torch.dtype:
    cache = vllm_config.cache_config
    name = cache.mamba_cache_dtype if cache.mamba_ssm_cache_dtype == "auto" else cache.mamba_ssm_cache_dtype
    if name not in ("auto", "float32", "bfloat16"):
        raise ValueError(f"--mamba-ssm-cache-dtype must be float32 or bfloat16, got {name}")
    return torch.bfloat16 if name == "bfloat16" else torch.float32


def pages_copy() -> Any:
    """vLLM's copy of a state that stays in a request's first slot, whatever it accepts of a draft. 0.35 has none."""
    from vllm.model_executor.layers.mamba import mamba_utils  # here, since only our models need it

    return getattr(mamba_utils, "get_positional_copy_spec", None)


def check_engine(vllm_config: VllmConfig) -> None:
    """Refuses what cannot be served, before any worker starts."""
    ssm_dtype(vllm_config)
    check_draft_model(vllm_config)
    if (method := vllm_config.model_config.quantization) is not None:
        raise ValueError(f"mamba3's vLLM plugin serves no quantised weights, got the quantization {method!r}")
    drafted = 0 if vllm_config.speculative_config is None else vllm_config.speculative_config.num_speculative_tokens
    if drafted >= LONGEST_DRAFT:
        raise ValueError(f"num_speculative_tokens must be at most {LONGEST_DRAFT - 1}, got {drafted}")
    if drafted and vllm_config.cache_config.enable_prefix_caching and pages_copy() is None:
        raise ValueError("speculative decoding of this model needs vLLM 0.36, or --no-enable-prefix-caching")
    config, ranks = architecture(vllm_config), vllm_config.parallel_config.tensor_parallel_size
    layer, attention = mixers_on_meta(config)
    if isinstance(layer, Mamba2):
        _check_mamba2_split(layer, ranks)
    else:
        _check_split("Mamba-3", layer.nheads, layer.num_bc_heads, ranks)
    if attention is not None:
        _check_split("attention", attention.num_heads, attention.num_heads_kv, ranks)


def check_draft_model(vllm_config: VllmConfig) -> None:
    drafts = vllm_config.speculative_config
    if (
        drafts is not None
        and drafts.method == "draft_model"
        and isinstance(drafts.draft_model_config.hf_config, Config)
    ):
        raise ValueError(
            f"{drafts.model} cannot be the draft model, since vLLM does not take rejected tokens back out of a draft "
            "model's states. Use n-grams, or a draft model that has only attention"
        )


def mixers_on_meta(config: Mamba3Config) -> tuple[Any, Any]:
    """A whole `Mamba3` or `Mamba2` of the model, and its `MHA` or None."""
    first = min(set(range(config.n_layer)) - set(config.attn_layer_idx))
    attention = make_mixer(config.attn_layer_idx[0], config, None, "meta", None) if config.attn_layer_idx else None
    return make_mixer(first, config, None, "meta", None), attention


def _check_split(kind: str, heads: int, groups: int, ranks: int) -> None:
    if heads % ranks or (groups % ranks and ranks % groups):
        raise ValueError(
            f"--tensor-parallel-size must divide the {heads} {kind} heads, and divide or be a multiple of their "
            f"{groups} groups of keys, got {ranks}"
        )


def _check_mamba2_split(layer: Mamba2, ranks: int) -> None:
    _check_split("Mamba-2", layer.nheads, layer.ngroups, ranks)
    if layer.rmsnorm and layer.ngroups % ranks:
        raise ValueError(
            f"--tensor-parallel-size must divide the {layer.ngroups} groups of Mamba-2's norm, got {ranks}"
        )
    if (width := layer.d_inner - layer.d_ssm) % ranks:
        raise ValueError(f"--tensor-parallel-size must divide the {width} columns of Mamba-2's MLP, got {ranks}")


def _is_ours(entries: dict[str, Any]) -> bool:
    if "model_type" in entries:
        return entries["model_type"] == Config.model_type
    return isinstance(entries.get("ssm_cfg"), dict) and entries["ssm_cfg"].get("layer") in (LAYER, "Mamba2")


def _checked(entries: dict[str, Any]) -> Mamba3Config:
    config = with_mixers(Mamba3Config.from_dict(entries), None)
    if len(config.attn_layer_idx) == config.n_layer:
        raise ValueError("mamba3's vLLM plugin serves models that have Mamba3 or Mamba2 layers, and this one has none")
    if config.attn_layer_idx and not config.attn_cfg.get("causal"):
        raise ValueError("vLLM serves causal attention only, but attn_cfg.causal is not true")
    return config


def _names_for_vllm(config: Mamba3Config) -> dict[str, Any]:
    attention = mixers_on_meta(config)[1]
    names = {
        "architectures": [ATTENTION_FREE if attention is None else HYBRID],
        "hidden_size": config.d_model,
        "num_hidden_layers": config.n_layer,
        "tie_word_embeddings": config.tie_embeddings,
    }
    if attention is None:
        return names
    return names | {
        "num_attention_heads": attention.num_heads,
        "num_key_value_heads": attention.num_heads_kv,
        "head_dim": attention.head_dim,
        "layers_block_type": ["attention" if i in config.attn_layer_idx else "mamba" for i in range(config.n_layer)],
    }
