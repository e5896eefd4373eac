"""What one sequence carries from a token to the next."""

from typing import NamedTuple

import torch
from torch import Tensor


class State(NamedTuple):
    """The recurrence after a sequence's last token, one row a sequence, in the layout of `mamba_ssm`.

    `angle` and `ssm` are float32 (float64 with a float64 `v`); `k` and `v` have `v`'s dtype.
    Store a state as `state._asdict()`: a pickled class would carry the module name of one build.
    """

    angle: Tensor  # (n, H, Na), θ modulo 2π
    ssm: Tensor  # (n, H, P, N), S
    k: Tensor  # (n, R, H, N), the last key K, with its bias and rotation
    v: Tensor  # (n, H, P), the last value, before mimo_v

    @classmethod
    def zeros(
        cls,
        n: int,
        *,
        H: int,
        P: int,
        N: int,
        R: int,
        Na: int,
        dtype: torch.dtype,
        ssm_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> "State":
        """A pool of `n` states on `device`, from which sequences start.

        `H`, `P`, `N`, `R` and `Na` are `forward`'s sizes, and `dtype` is v's. `ssm_dtype` may be bfloat16 for `step`.
        """
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        return cls(
            torch.zeros(n, H, Na, dtype=wide, device=device),
            torch.zeros(n, H, P, N, dtype=ssm_dtype or wide, device=device),
            torch.zeros(n, R, H, N, dtype=dtype, device=device),
            torch.zeros(n, H, P, dtype=dtype, device=device),
        )
