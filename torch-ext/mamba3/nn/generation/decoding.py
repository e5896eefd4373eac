"""The device's part of generation: a prefill, and then a step for each token."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import cast

import torch
from torch import Tensor

from ...ops.sampling.api import NO_TOKEN
from ..base import LanguageModel
from ..cache import Cache
from .choosing import Chooser
from .conversation import continued, knows_pools
from .kept import lent_step
from .prefill import prefill
from .prompts import Prompts
from .stepping import Step
from .transcript import Transcript


def decode(
    model: LanguageModel,
    prompts: Prompts,
    count: int,
    choose: Chooser,
    transcript: Transcript,
    cache: Cache | None,
    cuda_graph: bool,
    ssm_dtype: torch.dtype | None,
) -> None:
    """Fills the transcript with up to `count` tokens for each prompt."""
    stops = bool(transcript.stops)
    with nullcontext() if cache is None else continued(model, cache, prompts, count, stops, ssm_dtype) as given:
        transcript.begin(prompts)
        if not (prompts.rows and count):
            if given is not None and any(len(row) > 1 for row in prompts.rows):
                prefill(model, Prompts([row[:-1] for row in prompts.rows], None), given)
                given.seqlen_offset += max(map(len, prompts.rows)) - 1
            return
        longest = max(map(len, prompts.rows))
        # A step that is queued early must be one that nobody can see: not a processor, not a streamer that ends the
        # call and keeps the cache, and not a mixer that would write although its row has become padding.
        ahead = choose.processor is None and (given is None or (transcript.streamer is None and knows_pools(model)))
        read = _read_behind if ahead and _is_asynchronous(model.device) else _read
        with lent_step(model, prompts, count, choose.is_argmax, given, cuda_graph, ssm_dtype) as step:
            working = cast(Cache, given or step.own)
            start = working.seqlen_offset
            transcript.record(read(_steps(model, prompts, count, choose, working, step)))
            working.seqlen_offset = start + longest + len(transcript.steps) - 1  # without a step that was all padding


def _steps(
    model: LanguageModel, prompts: Prompts, count: int, choose: Chooser, cache: Cache, step: Step
) -> Iterator[Tensor]:
    """Each step's tokens (B, 1), which the next step may overwrite."""
    slots = cache.state_indices
    ends = None if slots is None else slots.new_tensor([NO_TOKEN, *choose.transcript.stops])
    logits = step.prefill(model, prompts, cache)
    cache.seqlen_offset += max(map(len, prompts.rows))
    tokens = choose(logits)
    yield tokens
    for _ in range(count - 1):
        if slots is not None and ends is not None:
            slots.masked_fill_((tokens == ends).any(1), -1)
        result = step(model, cache, tokens)
        cache.seqlen_offset += 1
        tokens = result if step.greedy else choose(result)
        yield tokens


def _is_asynchronous(device: torch.device) -> bool:
    return device.type == "cuda"


def _read(steps: Iterator[Tensor]) -> Iterator[list[int]]:
    return (tokens.flatten().tolist() for tokens in steps)


def _read_behind(steps: Iterator[Tensor]) -> Iterator[list[int]]:
    """After the first tokens, the host waits for a step only once it has queued the next, so a GPU never idles."""
    yield next(steps).flatten().tolist()
    pending = None
    for tokens in steps:
        copy = tokens.to("cpu", non_blocking=True, copy=True)  # into pinned memory
        copied = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None
        arrived, pending = pending, (copy, copied)
        if arrived is not None:
            yield _values(*arrived)
    if pending is not None:
        yield _values(*pending)


def _values(copy: Tensor, copied: torch.cuda.Event | None) -> list[int]:
    if copied is not None:
        copied.synchronize()
    return copy.flatten().tolist()
