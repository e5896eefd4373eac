"""The device's part of generation: a prefill, and then a step for each token."""

from collections.abc import Callable, Generator, Iterator

import torch
from torch import Tensor

from ..._runtime import compiled
from ..._runtime.warnings import warn
from ...graphs import GraphManager, capture, cuda
from ...ops.step.api import empty_backlog
from ..base import LanguageModel
from ..cache import Cache
from ..layer import Mamba3
from ..projection import calls_output_norm
from .prompts import Prompts
from .sampling import Sampler

MIN_GRAPH_STEPS = 4  # a capture runs the step's Python twice and builds the graph, which so few replays do not repay
MIN_BACKLOG_BYTES = 2**24  # of one layer's ssm; below it a step waits on latency, not on memory


def decode(
    model: LanguageModel, prompts: Prompts, count: int, sample: Sampler, cuda_graph: bool, ssm_dtype: torch.dtype | None
) -> Generator[list[int], None, None]:
    """`count` tokens for each prompt, a step at a time. Close it to release the states and the graph."""
    input_ids, cu_seqlens = prompts.pack(model.device)
    longest, vocabulary = max(map(len, prompts.rows)), model.config.vocab_size
    cache = model.allocate_inference_cache(len(prompts.rows), longest + count, ssm_dtype=ssm_dtype)
    tokens = sample(model(input_ids, cu_seqlens=cu_seqlens, cache=cache, last_only=True).logits[:, 0, :vocabulary])
    cache.seqlen_offset = longest
    yield tokens.flatten().tolist()
    _add_backlogs(model, cache)

    # A greedy choice goes into the graph, so that no logits are copied out of it. A random one stays outside, where
    # any generator works, and draws what it would without a graph.
    def step(tokens: Tensor) -> Tensor:
        logits = model(tokens, cache=cache).logits[:, 0, :vocabulary]
        return sample(logits) if sample.greedy else logits

    def steps(run: Callable[[Tensor], Tensor], tokens: Tensor) -> Iterator[Tensor]:
        for _ in range(count - 1):
            tokens = run(tokens) if sample.greedy else sample(run(tokens))
            cache.seqlen_offset += 1
            yield tokens

    if not (cuda_graph and cuda.serves(tokens.device) and count > MIN_GRAPH_STEPS and _capturable(model)):
        yield from _read_behind(steps(step, tokens))
        return
    manager = GraphManager()
    try:
        yield from _read_behind(steps(capture(manager=manager)(step), tokens))
    finally:
        manager.clear()
        # No later allocation can use a dead graph's pool, and torch returns it to the driver only here.
        torch.cuda.empty_cache()


def _add_backlogs(model: LanguageModel, cache: Cache) -> None:
    """Nothing reads these states but the next step, so the kernel need not write them at every token."""
    for index, block in enumerate(model.backbone.layers):
        state = cache.key_value_memory_dict[index]
        if type(block.mixer) is not Mamba3 or block.mixer.backend == "portable" or compiled.unavailable(state.k.device):
            continue
        if calls_output_norm(block.mixer):  # then the scan takes each token
            continue
        if state.ssm.dtype is torch.float32 and state.ssm.nbytes >= MIN_BACKLOG_BYTES:
            cache._backlogs[index] = empty_backlog(state)


def _capturable(model: LanguageModel) -> bool:
    """A replay repeats no Python, so a mixer that reads `seqlen_offset` would be stuck at one position."""
    for index, block in enumerate(model.backbone.layers):
        if not getattr(block.mixer, "capturable", isinstance(block.mixer, Mamba3)):
            warn(
                f"generate runs without a CUDA graph, which is slower: layer {index}'s {type(block.mixer).__name__} "
                "does not set capturable = True. cuda_graph=False silences this.",
            )
            return False
    return True


def _read_behind(steps: Iterator[Tensor]) -> Iterator[list[int]]:
    """The values of each tensor. The host waits for one only after it has queued the next, so a GPU never idles."""
    pending = None
    for tokens in steps:
        if not tokens.is_cuda:
            yield tokens.flatten().tolist()
            continue
        copy = tokens.to("cpu", non_blocking=True)  # into pinned memory
        arrived, pending = pending, (copy, torch.cuda.current_stream(tokens.device).record_event())
        if arrived is not None:
            yield _values(*arrived)
    if pending is not None:
        yield _values(*pending)


def _values(copy: Tensor, copied: torch.cuda.Event) -> list[int]:
    copied.synchronize()
    return copy.flatten().tolist()
