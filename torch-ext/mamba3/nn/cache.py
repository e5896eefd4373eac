"""What a model's mixers carry from one call to the next."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Cache:
    """It has the fields of `mamba_ssm`'s InferenceParams that a mixer reads. A call always continues from it."""

    key_value_memory_dict: dict[int, Any] = field(default_factory=dict)  # each mixer's state, by its layer_idx
    seqlen_offset: int = 0  # for mixers that count positions; Mamba3 does not
    state_indices: Tensor | None = None  # each sequence's slot; None means its own row, and a negative one padding
