"""The public face of a pool with delayed writes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.backends import check_backend
from ..._runtime.checks import Shapes, check_count, check_tensor
from ..pools.checks import null_number
from ..scan.checks import state_fields, state_specs
from ..scan.state import State
from . import moves
from .args import Place
from .checks import check_place
from .pages import LONGEST_DRAFT, MARK_WORDS, WIDEST_WINDOW, WORD, Layout

_STATE, _SSM = Shapes(state_specs("state")), Shapes({"state": "n, H, P, N"})


class DelayedPool(NamedTuple):
    """States of Mamba-3 or Mamba-2 that keep their last few tokens beside them, and are written once in several.

    `pages` and `marks` are opaque, with a row for each slot. Zeroing a row of both starts a new sequence there, and
    copying a row of both copies the sequence. `layout` has the arguments of `zeros`.

    >>> pool = mamba3.DelayedPool.zeros(2, H=4, P=16, N=16, R=1, Na=8, dtype=torch.float32)
    >>> qk, v, bias, dt = torch.randn(2, 1, 1, 16), torch.randn(2, 4, 16), torch.ones(4, 1, 16), torch.rand(2, 4)
    >>> y = mamba3.step(qk, qk, v, bias, bias, None, None, torch.randn(2, 4, 8), -dt, dt, dt, pool)
    >>> torch.equal(pool.read().v, v)
    True
    """

    pages: Tensor  # (slots, H, words)
    marks: Tensor  # (slots, H, 4)
    layout: Layout

    @classmethod
    def zeros(
        cls,
        n: int,
        *,
        H: int,
        P: int,
        N: int,
        R: int = 1,
        Na: int = 0,
        dtype: torch.dtype,
        ssm_dtype: torch.dtype | None = None,
        window: int | None = None,
        seed: int = 0,
        device: torch.device | str | None = None,
    ) -> "DelayedPool":
        """A pool of `n` slots on `device`, from which sequences start.

        `H`, `P`, `N`, `R` and `Na` are `forward`'s sizes, and the last two default to Mamba-2's. `dtype` is v's, and
        not float64. A state is written once in `window` tokens, from 1 to 16: by default 8 for a float32 state with
        R > 2, and otherwise 16. `ssm_dtype` may be bfloat16, whose rounding is stochastic, and follows `seed`.

        A float32 pool also takes 16-bit inputs, and a float32 state loses no bit by the delay. A shorter window takes
        less memory, and rounds a bfloat16 state more often. The seed is below 2³², and the same seed and calls give the
        same bits in any slot.
        """
        ssm_dtype = ssm_dtype or torch.float32
        for name, size in {"H": H, "P": P, "N": N, "R": R}.items():
            check_count(name, size)
        if dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise TypeError(f"dtype must be float32, bfloat16 or float16, got {dtype}")
        if ssm_dtype not in (torch.float32, torch.bfloat16):
            raise TypeError(f"ssm_dtype must be float32 or bfloat16, got {ssm_dtype}")
        if window is None:  # a long ring of many ranks costs more to read than the writes that it saves
            window = LONGEST_DRAFT if R > 2 and ssm_dtype is torch.float32 else WIDEST_WINDOW
        if check_count("window", window) > WIDEST_WINDOW:
            raise ValueError(f"window must be at most {WIDEST_WINDOW}, got {window}")
        for name, number, most in (("Na", Na, N // 2), ("seed", seed, 2**32 - 1)):
            if not isinstance(number, int):
                raise TypeError(f"{name} must be an int, got {type(number).__name__}")
            if not 0 <= number <= most:
                raise ValueError(f"{name} must be from 0 to {most}, got {number}")
        layout = Layout(P, N, R, Na, window, dtype, ssm_dtype, seed)
        pages, marks = (torch.zeros(n, H, words, dtype=WORD, device=device) for words in (layout.words, MARK_WORDS))
        return cls(pages, marks, layout)

    def read(
        self, state_indices: Tensor | None = None, *, null_index: int | None = None, backend: str = "auto"
    ) -> State:
        """The complete `State` of the slots `state_indices` (n,), or of all. Its `ssm` is float32.

        Padding, which is a negative index or `null_index`, reads as zeros. `backend` is as in `mamba3.forward`.
        """
        check_backend(backend)
        place = Place(self.pages, self.marks, state_indices, null_number(null_index))
        check_place(place, self.layout, {})
        return moves.take(place, self.layout, backend)[0]

    def write(
        self,
        state: State | Tensor,
        state_indices: Tensor | None = None,
        *,
        null_index: int | None = None,
        backend: str = "auto",
    ) -> None:
        """Puts the rows of `state` into the slots `state_indices` (n,), or into all. Mamba-2's is its ssm alone.

        Padding, which is a negative index or `null_index`, is skipped. `backend` is as in `mamba3.forward`.
        """
        check_backend(backend)
        fields: Sequence[Tensor | None]
        if isinstance(state, Tensor):
            ssm, fields, sizes = state, (None, state, None, None), _SSM.check(state) | {"R": 1, "Na": 0}
        else:
            fields = state_fields("state", state)
            ssm, sizes = state[1], _STATE.check(*fields)
        place = Place(self.pages, self.marks, state_indices, null_number(null_index))
        check_place(place, self.layout, sizes, ("the state", ssm.device))
        moves.put(place, self.layout, fields[0], ssm, fields[2], fields[3], backend)

    def accept(
        self, num_accepted: Tensor, state_indices: Tensor | None = None, *, null_index: int | None = None
    ) -> None:
        """Keeps the first `num_accepted` (n,) tokens of each sequence's last draft or step, and forgets the rest.

        `state_indices` and `null_index` are those of that call. Afterwards nothing more can be taken back.
        """
        place = Place(self.pages, self.marks, state_indices, null_number(null_index), None, num_accepted)
        check_tensor("num_accepted", num_accepted, (torch.int32, torch.int64))
        check_place(place, self.layout, {}, drafts=True)
        moves.accept(place, self.layout)
