"""The scan's public entry, and all that a layer may use of the scan."""

from torch import Tensor

from ..._runtime.backends import check_backend
from ..delayed.pool import DelayedPool
from ..pools import prefill
from ..pools.checks import null_number
from ..pools.prefill import Pools
from .args import ScanArgs
from .checks import check_integers, check_offsets, check_seq_idx, chunk_hint, count_packed, record
from .cuda import size_refusal
from .operators import run
from .padding import zero_tail
from .state import State

__all__ = ["Pools", "ScanArgs", "State", "forward", "record", "run", "run_in_pools", "size_refusal", "zero_tail"]
__all__ += ["check_backend", "check_integers", "check_offsets", "check_seq_idx", "chunk_hint", "count_packed"]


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
    initial_state: State | DelayedPool | None = None,
    return_state: bool = False,
    out_state: State | DelayedPool | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    null_index: int | None = None,
    batch_invariant: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, State]:
    """The Mamba-3 scan, differentiable in every floating input. `reference.forward` spells out the recurrence.

    B is the batch, S tokens, H heads, G query/key groups (G divides H), P the head width, N the state width, R the MIMO
    rank (1 is SISO) and Na ≤ N/2 the number of rotary angles.

    `q` and `k` (B, S, R, G, N) get `q_bias` and `k_bias` (H, R, N), and then each token turns them by
    π · tanh(`angles`) · dt, with angles (B, S, H, Na). `rotary` "half" pairs elements (i, i + N/2), and "interleaved"
    (2i, 2i + 1). `adt` (A · dt ≤ 0), `dt` and `trap` (the trapezoid's weight before the sigmoid) are (B, H, S).
    `mimo_v`, `mimo_z` and `mimo_o` (H, R, P) take the values `v` and the gate `z` (B, S, H, P) to the R ranks, and the
    result back; None means ones. `D` (H,) is the skip connection. With `norm_weight` (H, P), each rank's output gets an
    RMS norm with `norm_eps` before the gate. v sets the precision: q, k and z are cast to its dtype, and the rest is
    read as float32 (float64 with a float64 v).

    `cu_seqlens` (n + 1,), int32 or int64 offsets from 0 to at most S, packs n sequences into B = 1. The tokens past the
    last offset are padding: their y and their gradients are zero, and they touch no state. `initial_state` has a row
    for each sequence, and None means zeros. `out_state` receives the final states in a call without gradients, and may
    be initial_state itself. With `state_indices` (n,), int32 or int64, both are pools of any size in which each
    sequence has that slot. A negative index or `null_index` is padding: no slot changes, and that sequence's y is zero.
    Either pool may be a `DelayedPool`. Where `has_initial_state` (n,) is false, a sequence starts from zeros.

    With `batch_invariant`, the bits of a sequence's y and state do not depend on what shares its batch. `chunk_size` is
    a hint: every positive value gives the same result, to rounding. `backend` is "auto", "portable", or "cuda", which
    raises where the compiled kernels cannot serve.

    Returns y (B, S, H, P) in v's dtype, or with `return_state` (y, the State after each sequence's last token).

    mimo_z needs z. `return_state` gives a row for each sequence, also with pools. Without out_state, gradients reach
    the chosen slots of initial_state. A pool that is written to needs a float32 or float64 angle, and an ssm that is
    not float16.

    The CUDA backend reads q and k in place if their rows are contiguous and aligned to 16 bytes, and v, z and y's
    gradient if they are aligned to 4 elements (8 in bfloat16). Otherwise it copies them first, as it does float64
    inputs; only Hopper's own forward pass reads v and z however they are aligned. It ignores chunk_size. There a NaN
    angle shows in y and the state's ssm, but not in its angle and k. A call without tokens succeeds on every backend.
    Double backward and forward-mode derivatives raise RuntimeError.

    >>> qk, v, bias = torch.randn(2, 9, 1, 1, 16), torch.randn(2, 9, 4, 8), torch.ones(4, 1, 16)
    >>> angles, dt = torch.randn(2, 9, 4, 8), torch.rand(2, 4, 9)
    >>> y, state = mamba3.forward(qk, qk, v, bias, bias, None, None, angles, -dt, dt, dt, return_state=True)
    >>> y.shape, state.ssm.shape
    (torch.Size([2, 9, 4, 8]), torch.Size([2, 4, 8, 16]))
    """
    check_backend(backend)
    tensors = (q, k, v, q_bias, k_bias, mimo_v, mimo_o, angles, adt, dt, trap, z, mimo_z, D, norm_weight)
    pooled = out_state is not None or state_indices is not None or null_index is not None
    if not (pooled or has_initial_state is not None or isinstance(initial_state, DelayedPool)):
        args = record(tensors, initial_state, cu_seqlens, rotary, norm_eps, chunk_size, batch_invariant)
        y, state = run(args, backend, bool(return_state))
    else:
        args = record(tensors, None, cu_seqlens, rotary, norm_eps, chunk_size, batch_invariant)
        pools = Pools(initial_state, out_state, state_indices, has_initial_state, null_number(null_index))
        prefill.refuse_gradients(args, pools)
        y, state = run_in_pools(args, backend, bool(return_state), pools)
    return y if state is None else (y, state)


def run_in_pools(args: ScanArgs, backend: str, return_state: bool, pools: Pools) -> tuple[Tensor, State | None]:
    """`run` from the states in `pools` and into them. `args` has no state, and no gradient passes `pools.out`."""
    args, pools = prefill.load(args, pools, backend)
    y, state = run(args, backend, return_state or pools.out is not None)
    return prefill.store(pools, y, state, args.cu_seqlens, backend), state if return_state else None
