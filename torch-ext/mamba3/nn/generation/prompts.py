"""The forms that `generate` takes its prompts in."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Batch = Tensor | Sequence[Tensor | Sequence[int]]


@dataclass(frozen=True)
class Prompts:
    rows: list[Tensor]  # 1-D int64 on the CPU, without padding
    given: Tensor | None  # (B, S) on the CPU with its padding, if they came as one tensor

    @classmethod
    def read(cls, input_ids: Batch, attention_mask: Tensor | None, vocabulary: int) -> "Prompts":
        """Checks the `input_ids` and `attention_mask` of `generate`. Ids must be below `vocabulary`."""
        given = None
        if isinstance(input_ids, Tensor):
            given = _integers("input_ids", input_ids, 2, "(B, S); for one prompt, use input_ids[None]")
            rows = list(given) if attention_mask is None else _unpad(given, attention_mask)
        elif not isinstance(input_ids, Sequence) or isinstance(input_ids, (str, bytes)):
            raise TypeError(f"input_ids must be a tensor or a list of prompts, got {type(input_ids).__name__}")
        elif attention_mask is not None:
            raise ValueError("attention_mask needs input_ids as one tensor; the prompts of a list have no padding")
        else:
            rows = [_row(f"input_ids[{i}]", row) for i, row in enumerate(input_ids)]
        for i, row in enumerate(rows):
            if len(row) == 0:
                raise ValueError(f"prompt {i} is empty, but needs a token to go on from")
            if len(bad := row[(row < 0) | (row >= vocabulary)]):
                raise ValueError(
                    f"prompt {i} holds the id {int(bad[0])}, but input_ids must be from 0 to {vocabulary - 1}"
                )
        return cls(rows, given)

    def pack(self, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """input_ids and cu_seqlens. Equal lengths need no offsets, so they suit mixers that take none."""
        lengths = [len(row) for row in self.rows]
        if len(set(lengths)) == 1:
            return torch.stack(self.rows).to(device), None
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return torch.cat(self.rows)[None].to(device), offsets.to(device)

    def padded(self, pad: int) -> Tensor:
        """(B, S): as they were given, or padded on the left."""
        if self.given is not None:
            return self.given.clone()
        if not self.rows:
            return torch.empty(0, 0, dtype=torch.int64, device="cpu")
        return pad_sequence(self.rows, batch_first=True, padding_value=pad, padding_side="left")


def _integers(name: str, x: Tensor, rank: int, shape: str) -> Tensor:
    if x.dim() != rank:
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but must be {shape}")
    if x.numel() and (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool):
        raise TypeError(f"{name} must hold integers, got {x.dtype}")
    return x.to("cpu", torch.int64)


def _row(name: str, row: Tensor | Sequence[int]) -> Tensor:
    if isinstance(row, Tensor):
        return _integers(name, row, 1, "(S,)")
    try:
        return torch.tensor([operator.index(token) for token in row], dtype=torch.int64, device="cpu")
    except TypeError:
        raise TypeError(f"{name} must be a prompt, a list or a 1-D tensor of ids, got {row!r:.60}") from None


def _unpad(input_ids: Tensor, attention_mask: Tensor) -> list[Tensor]:
    if not isinstance(attention_mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor, got {type(attention_mask).__name__}")
    if attention_mask.shape != input_ids.shape:
        wanted, found = tuple(input_ids.shape), tuple(attention_mask.shape)
        raise ValueError(f"attention_mask must have the shape of input_ids, {wanted}, got {found}")
    return [row[mask] for row, mask in zip(input_ids, attention_mask.cpu() != 0, strict=True)]
