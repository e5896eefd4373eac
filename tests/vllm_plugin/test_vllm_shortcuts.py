"""The host's work that the plugin leaves out where each request keeps one slot: no attention, no prefix cache."""

import pytest
import torch
from vllm.config import CUDAGraphMode

from engines import BUDGET, running, written_by_mamba_ssm

LONGEST = 64
LENGTHS, COUNTS = (1, 5, BUDGET + 4, 2, 17, 1), [3, 9, LONGEST - BUDGET - 4, 1, 7, 6]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """It has slots for three of its four requests."""
    path = written_by_mamba_ssm("lm_mimo", tmp_path_factory.mktemp("mimo"))
    with running(path, num_gpu_blocks_override=4, max_model_len=LONGEST) as engine:
        yield engine


def test_a_running_request_needs_no_more_cache(engine, monkeypatch):
    """vLLM's own search agrees, up to the longest sequence."""
    cache = engine.llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager
    allocate, skipped = vars(cache)["allocate_slots"], []

    def both(request, *args, **kwargs):
        blocks = allocate(request, *args, **kwargs)
        if request.status.name == "RUNNING":
            skipped.append(type(cache).allocate_slots(cache, request, *args, **kwargs) is blocks)
        return blocks

    monkeypatch.setattr(cache, "allocate_slots", both)
    engine.check(engine.prompts(*LENGTHS, seed=0), COUNTS)
    assert skipped and all(skipped)
    assert max(map(len, engine.calls("step"))) == 3 == cache.block_pool.get_num_free_blocks()


def test_steps_of_one_size_share_their_description(engine, monkeypatch):
    """The CPU has no graphs, so the builder is given what it has for them."""
    ((group,),) = engine.llm.collective_rpc(lambda worker: worker.model_runner.attn_groups)[0]
    builder = group.get_metadata_builder(0)
    monkeypatch.setattr(builder.compilation_config, "cudagraph_mode", CUDAGraphMode.FULL_DECODE_ONLY)
    monkeypatch.setattr(builder, "decode_cudagraph_max_bs", 4)
    monkeypatch.setattr(builder, "state_indices_tensor_d", torch.zeros(4, 1, dtype=torch.int32))
    monkeypatch.setattr(builder, "steps", {})
    engine.check(engine.prompts(*LENGTHS, seed=1), COUNTS)
    assert 0 < len(builder.steps) < len({tuple(slots) for slots in engine.calls("step")})
