"""What one sequence carries from a token to the next."""

from typing import NamedTuple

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
