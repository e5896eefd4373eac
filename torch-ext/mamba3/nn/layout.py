"""Rows with padding, as the packed sequences that the mixers take."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._runtime.op import is_plain
from ..ops.loss import IGNORE
from ..ops.scan.api import check_offsets, count_packed


@dataclass(frozen=True)
class Layout:
    """Where the tokens of a (B, S) batch go. Packed, they lie in one row, with all padding after the last offset."""

    cu_seqlens: Tensor | None = None  # of the packed tokens
    mask: Tensor | None = None  # (B, S), False at padding
    rows: tuple[int, int] | None = None  # B and S, if the rows are joined
    places: Tensor | None = None  # (B · S,), each token's index in the packed row, if tokens move

    @classmethod
    def of(cls, B: int, S: int, attention_mask: Tensor | None, offsets: Tensor | None, must_pack: bool) -> "Layout":
        """`offsets` (n + 1,) bound the sequences in the joined rows, padding included. None means one in each row.

        Padding on the right changes nothing before it, so it can stay, unless the caller `must_pack` to get each
        sequence's last token or state. To know where the padding is, the mask is read on the host where it can be.
        """
        mask = None if attention_mask is None or B * S == 0 else attention_mask[:, -S:] != 0
        if mask is not None and offsets is not None:  # the mixers will see other offsets, made from these
            count_packed(offsets, 1, B * S, mask.device, "attention_mask")
            if offsets.is_cpu and is_plain((offsets,)):
                check_offsets(offsets, B * S)
        if mask is not None and is_plain((mask,)) and not (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
            full, on_the_right = torch.stack((mask.all(), (mask[:, :-1] >= mask[:, 1:]).all())).tolist()
            if full:
                mask = None
            elif on_the_right and offsets is None and not must_pack:
                return cls(None, mask)
        if mask is None:
            return cls(offsets, None, None if offsets is None or B == 1 else (B, S))

        real, index = mask.flatten(), torch.arange(B * S, device=mask.device)
        before = pad(real.cumsum(0), (1, 0))  # how many real tokens precede each position
        places = torch.where(real, before[:-1], before[-1] + index - before[:-1])
        cu_seqlens = before[::S] if offsets is None else before[offsets]
        return cls(cu_seqlens.int(), mask, (B, S), places)

    def pack(self, x: Tensor, fill: int = 0) -> Tensor:
        """(B, S, ...) as the mixers take it, with `fill` for the padding."""
        x = self.fill(x, fill)
        if self.rows is None:
            return x
        x = x.flatten(0, 1)
        return (x if self.places is None else torch.empty_like(x).index_copy(0, self.places.to(x.device), x))[None]

    def unpack(self, x: Tensor) -> Tensor:
        """The inverse of `pack`, with zeros for the padding."""
        if self.rows is not None:
            x = x[0] if self.places is None else x[0].index_select(0, self.places.to(x.device))
            x = x.unflatten(0, self.rows)
        return self.fill(x, 0)

    def count_targets(self, labels: Tensor) -> Tensor:
        """How many of the packed `labels` the loss scores: not the first of a sequence, and none past the last."""
        counted = labels != IGNORE
        if self.cu_seqlens is None:
            return counted[:, 1:].sum()
        offsets, S = self.cu_seqlens.to(labels.device, torch.int64), labels.shape[1]
        counted = counted & (torch.arange(S, device=labels.device) < offsets[-1])
        return pad(counted, (0, 1)).index_fill(1, offsets, False).sum()

    def fill(self, x: Tensor, fill: int) -> Tensor:
        """(B, S, ...) with `fill` for the padding, and every token in its place."""
        return x if self.mask is None else torch.where(self.mask.to(x.device)[(..., *[None] * (x.dim() - 2))], x, fill)
