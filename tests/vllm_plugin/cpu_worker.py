"""vLLM's CPU worker, without the compiled library that only its build for CPUs has."""

import torch
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.worker.cpu_worker import CPUWorker

# It binds the process's memory to a NUMA node.
torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
torch.library.impl("_C::init_cpu_memory_env", "default", lambda nodes: None)

# On a processor with AMX, vLLM would pack bfloat16 weights for that library's products.
torch.cpu._is_amx_tile_supported = lambda: False

# vLLM's paged attention for GPUs runs in Triton's interpreter. It asks for the card, to choose a tile.
register_backend(AttentionBackendEnum.CPU_ATTN, AttentionBackendEnum.TRITON_ATTN.get_path())
torch.cuda.get_device_capability = lambda device=None: (9, 0)


class Worker(CPUWorker):
    def compile_or_warm_up_model(self):
        self.vllm_config.kernel_config.enable_jit_warmup = False  # an interpreter has nothing to warm up
        return super().compile_or_warm_up_model()
