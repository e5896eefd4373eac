"""From each step's logits to its tokens: the repetition penalty, the caller's processor, and the sampler."""

import math
from collections.abc import Callable
from numbers import Real

import torch
from torch import Tensor
from torch.nn.functional import pad

from .prompts import Prompts
from .sampling import Sampler
from .transcript import Transcript

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]


class Chooser:
    """Serves one call of `generate`, and remembers on the device what later steps need."""

    def __init__(
        self,
        sample: Sampler,
        penalty: float | None,
        processor: LogitsProcessor | None,
        keeps_logprobs: bool,
        prompts: Prompts,
        transcript: Transcript,
    ) -> None:
        if penalty is not None and not (isinstance(penalty, Real) and 0 < penalty < math.inf):
            raise ValueError(f"repetition_penalty must be a finite number above 0, or None, got {penalty!r}")
        if processor is not None and not callable(processor):
            raise TypeError(f"logits_processor must be a function of ids and logits, got {type(processor).__name__}")
        self.sample, self.penalty, self.processor = sample, float(penalty or 1), processor
        self.keeps_logprobs, self.prompts, self.transcript = keeps_logprobs, prompts, transcript
        self.logprobs: list[Tensor] = []  # (B, 1) for each step
        self._seen: Tensor | None = None  # (B, any), the ids that the penalty lowers
        self._ids: Tensor | None = None  # (B, S + the steps so far), what the processor gets

    @property
    def is_argmax(self) -> bool:
        """Whether it only takes the likeliest token."""
        return self.sample.greedy and self.penalty == 1 and self.processor is None and not self.keeps_logprobs

    def __call__(self, logits: Tensor) -> Tensor:
        """(B, V) -> (B, 1), as `Sampler`. With a processor, the transcript must have every earlier step."""
        scores = logits
        if self.penalty != 1 or self.processor is not None:
            scores = self._processed(self._penalized(logits.to(torch.float32, copy=True)))
        tokens = self.sample(scores)
        if self._seen is not None:
            self._seen = torch.cat((self._seen, tokens.clamp(min=0)), dim=1)
        if self.keeps_logprobs:
            self.logprobs.append(logits.log_softmax(-1, dtype=torch.float32).gather(1, tokens.clamp(min=0)))
        return tokens

    def _penalized(self, scores: Tensor) -> Tensor:
        if self.penalty == 1:
            return scores
        V = scores.shape[1]
        if self._seen is None:  # the id V stands for padding
            rows = [row.unique().clamp(max=V) for row in self.prompts.rows]
            self._seen = Prompts(rows, None).padded(V).to(scores.device)
        wider = pad(scores, (0, 1))
        seen = wider.gather(1, self._seen)
        return wider.scatter_(1, self._seen, torch.where(seen < 0, seen * self.penalty, seen / self.penalty))[:, :V]

    def _processed(self, scores: Tensor) -> Tensor:
        if self.processor is None:
            return scores
        if self._ids is None:
            self._ids = self.prompts.padded(self.transcript.pad).to(scores.device)
        else:
            self._ids = torch.cat((self._ids, self._ids.new_tensor(self.transcript.steps[-1])[:, None]), dim=1)
        result = self.processor(self._ids, scores.contiguous())
        if not (isinstance(result, Tensor) and result.is_floating_point()):
            found = getattr(result, "dtype", type(result).__name__)
            raise TypeError(f"logits_processor must return a tensor of logits, got {found}")
        if (result.shape, result.device) != (scores.shape, scores.device):
            raise ValueError(
                f"logits_processor must return shape {tuple(scores.shape)} on {scores.device}, "
                f"got {tuple(result.shape)} on {result.device}"
            )
        return result
