"""The scan's public entry, and all that a layer may use of the scan."""

from torch import Tensor

from ..pools import prefill
from ..pools.prefill import Pools
from .args import ScanArgs
from .checks import check_backend, check_integers, check_seq_idx, count_packed, record
from .cuda import refusal
from .operators import run
from .padding import zero_tail
from .state import State

__all__ = ["Pools", "ScanArgs", "State", "forward", "record", "refusal", "run", "run_in_pools", "zero_tail"]
__all__ += ["check_backend", "check_integers", "check_seq_idx", "count_packed"]


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_bias: Tensor,
    k_bias: Tensor,
    mimo_v: Tensor | None,
    mimo_o: Tensor | None,
    angles: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    z: Tensor | None = None,
    mimo_z: Tensor | None = None,
    D: Tensor | None = None,
    chunk_size: int | None = None,
    *,
    rotary: str = "half",
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-5,
    cu_seqlens: Tensor | None = None,
    initial_state: State | None = None,
    return_state: bool = False,
    out_state: State | None = None,
    state_indices: Tensor | None = None,
    batch_invariant: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, State]:
    """The Mamba-3 scan, differentiable in every floating input. `reference.forward` spells out the recurrence.

    B is the batch, S tokens, H heads, G query/key groups (G divides H), P the head width, N the state width,
    R the MIMO rank (1 is SISO) and Na ≤ N/2 the number of rotary angles. `v` sets the precision: `q`, `k` and `z`
    are cast to its dtype, and the rest is read as float32 (float64 with a float64 `v`).

    Args:
        q, k: (B, S, R, G, N).
        v: (B, S, H, P).
        q_bias, k_bias: (H, R, N), added before the rotation.
        mimo_v, mimo_o: (H, R, P), from a value to its R ranks and back. None means ones.
        angles: (B, S, H, Na), raw: a token turns by π · tanh(angles) · dt.
        adt: (B, H, S), A · dt ≤ 0.
        dt: (B, H, S).
        trap: (B, H, S), the trapezoid's weight before the sigmoid.
        z: (B, S, H, P), the gate.
        mimo_z: (H, R, P), the gate's weight for each rank. None means ones.
        D: (H,), the skip connection.
        chunk_size: a hint. Every positive value gives the same result, to rounding.
        rotary: "half" pairs elements (i, i + N/2), "interleaved" pairs (2i, 2i + 1).
        norm_weight: (H, P). With it, each rank's output gets an RMS norm before the gate.
        norm_eps: that norm's epsilon.
        cu_seqlens: (n + 1,) int32 or int64 offsets from 0 to at most S, which pack n sequences into B = 1. The tokens
            past the last offset are padding: their y and their gradients are zero, and they touch no state.
        initial_state: one row a sequence, or with `state_indices` a pool of any size. None means zeros.
        return_state: also return the state after each sequence's last token, one row a sequence.
        out_state: receives that state, and may be `initial_state` itself. It is for calls without gradients.
        state_indices: (n,) int32 or int64, each sequence's slot in `initial_state` and `out_state`. A negative one
            is padding: no slot changes, and that sequence's y is zero.
        batch_invariant: the bits of a sequence's y and state do not depend on what shares its batch.
        backend: "auto", "portable", or "cuda", which raises where the compiled kernels cannot serve.

    Returns:
        y, (B, S, H, P) in `v`'s dtype, or (y, State) with `return_state`.
    """
    check_backend(backend)
    tensors = (q, k, v, q_bias, k_bias, mimo_v, mimo_o, angles, adt, dt, trap, z, mimo_z, D, norm_weight)
    if out_state is None and state_indices is None:
        args = record(tensors, initial_state, cu_seqlens, rotary, norm_eps, chunk_size, batch_invariant)
        y, state = run(args, backend, bool(return_state))
    else:
        args = record(tensors, None, cu_seqlens, rotary, norm_eps, chunk_size, batch_invariant)
        pools = Pools(initial_state, out_state, state_indices)
        prefill.refuse_gradients(args, pools)
        y, state = run_in_pools(args, backend, bool(return_state), pools)
    return y if state is None else (y, state)


def run_in_pools(args: ScanArgs, backend: str, return_state: bool, pools: Pools) -> tuple[Tensor, State | None]:
    """`run` from the states in `pools` and into them. `args` has no state, and no gradient passes `pools.out`."""
    args, pools = prefill.load(args, pools)
    y, state = run(args, backend, return_state or pools.out is not None)
    return prefill.store(pools, y, state, args.cu_seqlens), state if return_state else None
