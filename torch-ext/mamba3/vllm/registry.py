"""The tables in which vLLM looks a model up. Only a process that serves ours imports the model's modules."""

from vllm import ModelRegistry
from vllm.config import CompilationMode, VllmConfig
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, MambaModelConfig
from vllm.transformers_utils.config import _CONFIG_FORMAT_TO_CONFIG_PARSER
from vllm.v1.attention.backends.registry import register_backend

from .config import ATTENTION_FREE, HYBRID, Parser, check_engine


class EngineDefaults(MambaModelConfig):
    @classmethod
    def verify_and_update_config(cls, vllm_config: VllmConfig) -> None:
        from .capacity import limit_requests

        check_engine(vllm_config)
        limit_requests(vllm_config)
        # The model runs on fused kernels already. Without a compiler, vLLM captures whole decoding steps.
        vllm_config.compilation_config.mode = CompilationMode.NONE
        scheduler, caches = vllm_config.scheduler_config, vllm_config.cache_config.enable_prefix_caching
        if scheduler.scheduler_cls is None and vllm_config.model_config.is_attention_free and not caches:
            scheduler.scheduler_cls = f"{__package__}.scheduler.make_scheduler"
        super().verify_and_update_config(vllm_config)


def fill_tables() -> None:
    if HYBRID in MODELS_CONFIG_MAP:
        return
    for name in (ATTENTION_FREE, HYBRID):
        ModelRegistry.register_model(name, f"{__package__}.model:{name}")
        MODELS_CONFIG_MAP[name] = EngineDefaults
    register_backend("MAMBA3_POOLS", f"{__package__}.stateful.Backend", is_mamba=True)
    # `register_config_parser` would warn the users of every other model, whose configurations pass through unchanged.
    parsers = _CONFIG_FORMAT_TO_CONFIG_PARSER
    parsers["hf"] = type(Parser.__name__, (Parser, parsers["hf"]), {})
