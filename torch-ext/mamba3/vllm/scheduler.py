"""vLLM's scheduler, without the search for more cache that it makes for each running request at each step.

Without attention and prefix caching, a request gets all of its slots when it starts, so that search finds nothing.
It takes two thirds of the time to schedule a step, in the thread that also launches the GPU's work.
"""

from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.request import Request, RequestStatus


def make_scheduler(vllm_config: VllmConfig, **arguments: Any) -> Scheduler:
    """Stands for a class, since vLLM decides on asynchronous scheduling only after the plugin has named one."""
    kind = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    scheduler = kind(vllm_config=vllm_config, **arguments)
    cache = scheduler.kv_cache_manager
    if not cache.enable_caching and all(isinstance(x, MambaManager) for x in cache.coordinator.single_type_managers):
        _allocate_once(cache)  # but not beside a draft model that has attention
    return scheduler


def _allocate_once(cache: Any) -> None:
    allocate, nothing = cache.allocate_slots, cache.empty_kv_cache_blocks

    def allocate_slots(request: Request, *args: Any, **kwargs: Any) -> Any:
        return nothing if request.status is RequestStatus.RUNNING else allocate(request, *args, **kwargs)

    cache.allocate_slots = allocate_slots
