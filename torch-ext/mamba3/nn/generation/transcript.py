"""The host's part of generation: stop tokens, padding and streaming."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Protocol

import torch
from torch import Tensor

from ...ops.sampling.api import NO_TOKEN
from .prompts import Prompts


class Streamer(Protocol):
    """What transformers calls a streamer."""

    def put(self, tokens: Tensor, /) -> object: ...

    def end(self) -> object: ...


class Transcript:
    """The new tokens of each row, until all rows have stopped."""

    def __init__(
        self,
        rows: int,
        eos_token_id: int | Sequence[int] | None,
        pad_token_id: int | None,
        size: int,
        streamer: Streamer | None,
    ) -> None:
        stops = eos_token_id.tolist() if isinstance(eos_token_id, Tensor) else eos_token_id
        ids = [] if stops is None else stops if isinstance(stops, Sequence) else [stops]
        for token in ids:
            if not (isinstance(token, Integral) and 0 <= token < size):
                raise ValueError(f"eos_token_id must be an id from 0 to {size - 1} or a list of them, got {token!r}")
        if pad_token_id is not None and not isinstance(pad_token_id, Integral):
            raise TypeError(f"pad_token_id must be an integer, got {pad_token_id!r}")
        self.stops = frozenset(ids)
        self.pad = pad_token_id if pad_token_id is not None else ids[0] if ids else 0
        self.steps: list[list[int]] = []
        self.stopped: dict[int, int] = {}  # a row that has stopped -> its number of new tokens
        self.rows, self.streamer = rows, streamer

    def begin(self, prompts: Prompts) -> None:
        if self.streamer is not None:
            self.streamer.put(prompts.padded(self.pad))

    def record(self, steps: Iterable[list[int]]) -> None:
        """Takes each step's tokens, one a row, and streams them, until `steps` ends or all rows have stopped."""
        for tokens in steps:
            if NO_TOKEN in tokens:
                self._refuse([row for row, token in enumerate(tokens) if token == NO_TOKEN])
            for row in self.stopped:
                tokens[row] = self.pad
            self.steps.append(tokens)
            if not self.stops.isdisjoint(tokens):
                ends = {row: len(self.steps) for row, token in enumerate(tokens) if token in self.stops}
                self.stopped = ends | self.stopped
            if self.streamer is not None:
                self.streamer.put(torch.tensor(tokens, device="cpu"))
            if len(self.stopped) == self.rows:
                return

    def after(self, prompts: Prompts, device: torch.device) -> Tensor | list[Tensor]:
        """Each prompt and its new tokens: padded in a tensor, and cut after the stop token in a list."""
        new = torch.tensor(self.steps, dtype=torch.int64, device="cpu").view(len(self.steps), self.rows).T
        if prompts.given is not None:
            return torch.cat((prompts.given, new), dim=1).to(device)
        return [torch.cat((row, new[i, : self.stopped.get(i)])).to(device) for i, row in enumerate(prompts.rows)]

    def beside(self, prompts: Prompts, values: list[Tensor], device: torch.device) -> Tensor | list[Tensor]:
        """Each step's `values` (B, 1) for the new tokens of `after`, with zeros for its padding."""
        count = len(self.steps)
        table = torch.cat([torch.empty(self.rows, 0, dtype=torch.float32, device=device), *values[:count]], dim=1)
        if prompts.given is None:
            return [row[: self.stopped.get(i)].clone() for i, row in enumerate(table)]
        ends = torch.tensor([self.stopped.get(i, count) for i in range(self.rows)], device=device)
        return table.masked_fill(torch.arange(count, device=device) >= ends[:, None], 0)

    def _refuse(self, rows: list[int]) -> None:
        """The logits of a row that has stopped mean nothing."""
        if live := [row for row in rows if row not in self.stopped]:
            raise RuntimeError(
                f"row {live[0]} has no token to choose after {len(self.steps)} new ones: "
                "its logits hold a NaN, or are all -inf"
            )
