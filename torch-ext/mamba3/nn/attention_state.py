"""What attention carries from one call to the next. Unlike the other mixers' states, it has a limited room."""

from typing import NamedTuple

from torch import Tensor

from ..ops.attention import api as attention


class AttentionState(NamedTuple):
    """Every field has a row for each slot, and zeros are an empty slot."""

    kv: Tensor  # (slots, room + 1, 2, num_heads_kv, head_dim), the keys after their rotation
    conv: Tensor  # (slots, the width of q, k and v, d_conv), the convolution's last inputs
    lengths: Tensor  # (slots,), int64
    grows: Tensor  # (slots, 1) if kv may grow, else (slots, 0). A shape outlives any copying or reordering of the rows


def reserve(state: AttentionState, tokens: int) -> None:
    """Makes room for so many tokens in a slot, or raises if the room is fixed and too small."""
    room = state.kv.shape[1] - 1
    if tokens <= room:
        return
    if not state.grows.shape[1]:
        raise ValueError(f"the cache has room for max_seqlen = {room} tokens a slot, but needs {tokens}")
    attention.grow(state.kv, attention.place(state.lengths.new_full((1,), tokens), None, None, 1, 0))


def fixed(state: AttentionState) -> AttentionState:
    """The same memory as a state that cannot grow. No call reads its lengths on the host, so a graph can hold it."""
    return state._replace(grows=state.grows[:, :0])
