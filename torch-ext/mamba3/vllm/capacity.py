"""How many requests a GPU has states for."""

import logging

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from ..nn.model import Mamba3LM
from .config import architecture
from .stateful import slot_shapes
from .states import WORD

STATES_SHARE = 0.75  # of the memory that the weights leave; the rest is for activations and graphs


def limit_requests(vllm_config: VllmConfig) -> None:
    """Lowers vLLM's default of `max_num_seqs`, since it does not start with graphs unless each of them has a slot."""
    scheduler = vllm_config.scheduler_config
    if scheduler.max_num_seqs not in EngineArgs.get_batch_defaults(vllm_config.parallel_config.world_size)[1].values():
        return
    if 0 < (most := _requests_that_fit(vllm_config)) < scheduler.max_num_seqs:
        logging.getLogger("vllm.mamba3").warning(
            "The states of %d requests would fill the GPU, so max_num_seqs is %d.", scheduler.max_num_seqs, most
        )
        scheduler.max_num_seqs = most


def _requests_that_fit(vllm_config: VllmConfig) -> int:
    config, cache = architecture(vllm_config), vllm_config.cache_config
    slot = sum(words for (words,) in slot_shapes(vllm_config, config)) * WORD.itemsize
    weights = sum(p.numel() for p in Mamba3LM(config, "meta").parameters()) * vllm_config.model_config.dtype.itemsize
    memory = current_platform.get_device_total_memory() * cache.resolved_gpu_memory_utilization
    room = cache.kv_cache_memory_bytes or STATES_SHARE * (memory - weights / vllm_config.parallel_config.world_size)
    return int(room) // (slot * (config.n_layer - len(config.attn_layer_idx)))
