"""From a caller's arguments to a checked ScanArgs.

torch.compile traces these checks: they read metadata only, and build no message unless they fail. They raise
ValueError or TypeError. `check_offsets` alone reads values, and runs inside the operator.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._runtime.precision import FLOATS, check_floating
from .args import DIFFERENTIABLE, ScanArgs

NAMES = tuple(name.replace("state_", "initial_state.") for name in ScanArgs._fields[:DIFFERENTIABLE])
_AXES = {
    **dict.fromkeys(("q", "k"), "B, S, R, G, N"),
    **dict.fromkeys(("v", "z"), "B, S, H, P"),
    **dict.fromkeys(("q_bias", "k_bias"), "H, R, N"),
    **dict.fromkeys(("mimo_v", "mimo_o", "mimo_z"), "H, R, P"),
    **dict.fromkeys(("adt", "dt", "trap"), "B, H, S"),
    "angles": "B, S, H, Na",
    "D": "H,",
    "norm_weight": "H, P",
}
_STATE_AXES = {"angle": "n, H, Na", "ssm": "n, H, P, N", "k": "n, R, H, N", "v": "n, H, P"}
_REQUIRED = frozenset(("q", "k", "v", "q_bias", "k_bias", "angles", "adt", "dt", "trap"))
_FLOATS = frozenset(FLOATS)
_NO_STATE = (None, None, None, None)


def record(
    tensors: tuple[Any, ...],
    initial_state: Sequence[Tensor] | None,
    cu_seqlens: Tensor | None,
    rotary: str,
    norm_eps: float,
    chunk_size: int | None,
    batch_invariant: bool = False,
) -> ScanArgs:
    """A call's record, with all but its tensors checked. `tensors` are ScanArgs' fields up to the state."""
    check_options(rotary, norm_eps)
    hint = 0 if chunk_size is None else chunk_hint(chunk_size)
    state = _NO_STATE if initial_state is None else state_fields("initial_state", initial_state)
    options = (rotary == "interleaved", float(norm_eps), False, bool(batch_invariant), hint)
    return ScanArgs(*tensors, *state, cu_seqlens, None, *options)  # type: ignore[call-arg]


def check_backend(backend: str) -> None:
    if backend not in ("auto", "cuda", "portable"):
        raise ValueError(f"backend must be 'auto', 'cuda' or 'portable', got {backend!r}")


def check_options(rotary: str, norm_eps: float) -> None:
    if rotary != "half" and rotary != "interleaved":
        raise ValueError(f"rotary must be 'half' or 'interleaved', got {rotary!r}")
    if not isinstance(norm_eps, (float, int)):
        raise TypeError(f"norm_eps must be a number, got {type(norm_eps).__name__}")
    if not norm_eps >= 0:
        raise ValueError(f"norm_eps must be at least 0, got {norm_eps}")


def check_offsets(cu_seqlens: Tensor, S: int) -> None:
    """Check the values of `cu_seqlens`, which is on the CPU. The tokens past the last offset are padding."""
    offsets = cu_seqlens.tolist()
    if offsets[0] != 0 or offsets[-1] > S:
        raise ValueError(f"cu_seqlens must run from 0 to at most S = {S}, got {offsets[0]} to {offsets[-1]}")
    for i in range(1, len(offsets)):
        if offsets[i] < offsets[i - 1]:
            raise ValueError(f"cu_seqlens must not decrease, got {offsets[i]} after {offsets[i - 1]} at index {i}")


def chunk_hint(chunk_size: int) -> int:
    if not isinstance(chunk_size, int):
        raise TypeError(f"chunk_size must be an int, got {type(chunk_size).__name__}")
    if chunk_size <= 0:
        raise ValueError(f"chunk_size must be positive, got {chunk_size}")
    return min(chunk_size, 2**31 - 1)  # so that it fits any backend's integers


def state_fields(name: str, state: Sequence[Tensor]) -> Sequence[Tensor]:
    if not isinstance(state, (tuple, list)):
        raise TypeError(f"{name} must be a State (angle, ssm, k, v), got {type(state).__name__}")
    if len(state) != 4:
        raise ValueError(f"{name} must have 4 fields (angle, ssm, k, v), got {len(state)}")
    for field, x in zip(_STATE_AXES, state, strict=True):
        if x is None:
            raise TypeError(f"{name}.{field} must be a tensor, got None")
    return state


def check_tensors(args: ScanArgs) -> None:
    try:
        B, S, R, G, N = args.q.shape
        _, _, H, P = args.v.shape
        _, _, _, Na = args.angles.shape
        device = args.v.device
    except (AttributeError, TypeError, ValueError):
        _check_ranks(args)
        raise
    n = B if args.cu_seqlens is None else count_packed(args.cu_seqlens, B, S, device)

    qk, vz, bias, mimo, scalar = (B, S, R, G, N), (B, S, H, P), (H, R, N), (H, R, P), (B, H, S)
    shapes: tuple[tuple[int, ...], ...]
    shapes = qk, qk, vz, bias, bias, mimo, mimo, (B, S, H, Na), scalar, scalar, scalar, vz, mimo, (H,), (H, P)
    if args.state_ssm is not None:
        shapes += (n, H, Na), (n, H, P, N), (n, R, H, N), (n, H, P)
    if not isinstance(args.v, Tensor):  # an array has a shape and a device too, but they say nothing of the others
        _check_ranks(args)
    check_each(args, shapes, NAMES, device)
    check_sizes(qk, vz, Na, args.z, args.mimo_z)
    if args.seq_idx is not None:
        check_seq_idx(args.seq_idx, B, S, device)


def check_each(
    tensors: Sequence[Any],
    shapes: Sequence[tuple[int, ...]],
    names: Sequence[str],
    device: torch.device,
    tokens: bool = True,
) -> None:
    """The floating tensors, up to the end of `shapes`. Without `tokens` the messages leave out the S axis."""
    for x, shape, name in zip(tensors, shapes, names):  # noqa: B905
        if isinstance(x, Tensor):
            if x.shape != shape or x.dtype not in _FLOATS or x.device != device:
                _refuse(name, x, shape, device, tokens)
        elif x is not None or name in _REQUIRED:
            _refuse(name, x, shape, device, tokens)


def check_sizes(qk: tuple[int, ...], vz: tuple[int, ...], Na: int, z: Tensor | None, mimo_z: Tensor | None) -> None:
    """How the sizes bear on each other, from the shapes of q and v with or without an S axis."""
    (R, G, N), (H, P) = qk[-3:], vz[-2:]
    if R == 0 or G == 0 or N == 0 or N % 2 != 0:
        raise ValueError(f"q must have R ≥ 1, G ≥ 1 and an even N ≥ 2, got ({_axes('q', len(qk) == 5)}) = {qk}")
    if H == 0 or P == 0:
        raise ValueError(f"v must have H ≥ 1 and P ≥ 1, got ({_axes('v', len(vz) == 4)}) = {vz}")
    if H % G != 0:
        raise ValueError(f"the groups of q and k must divide the heads of v, got G = {G} and H = {H}")
    if 2 * Na > N:
        raise ValueError(f"angles must have Na ≤ N/2 = {N // 2}, got Na = {Na}")
    if mimo_z is not None and z is None:
        raise ValueError("mimo_z needs z, got z=None")


def check_rank(name: str, x: object, rank: int, tokens: bool = True) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}") from None
    if x.dim() != rank:
        raise ValueError(f"{name} must have {rank} axes ({_axes(name, tokens)}), got shape {tuple(x.shape)}") from None


def check_integers(name: str, x: object, device: torch.device, beside: str = "v") -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {x.dtype}")
    if x.device != device:
        raise ValueError(f"{name} must be on {beside}'s device, {device}, got {x.device}")


def check_seq_idx(seq_idx: Tensor, B: int, S: int, device: torch.device, beside: str = "v") -> None:
    check_integers("seq_idx", seq_idx, device, beside)
    if seq_idx.shape != (B, S):
        raise ValueError(f"seq_idx must have shape (B, S) = {(B, S)}, got {tuple(seq_idx.shape)}")


def _check_ranks(args: ScanArgs) -> None:
    """Say why one of the three tensors that set the sizes did not give them."""
    for name, x, rank in (("q", args.q, 5), ("v", args.v, 4), ("angles", args.angles, 4)):
        check_rank(name, x, rank)


def _axes(name: str, tokens: bool) -> str:
    if "." in name:
        return _STATE_AXES[name.partition(".")[2]]
    return _AXES[name] if tokens else _AXES[name].replace(", S", "")


def count_packed(cu_seqlens: Tensor, B: int, S: int, device: torch.device, beside: str = "v") -> int:
    check_integers("cu_seqlens", cu_seqlens, device, beside)
    shape = cu_seqlens.shape
    if len(shape) != 1 or shape[0] == 0 or (shape[0] == 1 and S != 0):
        raise ValueError(f"cu_seqlens must have shape (n + 1,) for n sequences, got {tuple(shape)}")
    if B != 1:
        raise ValueError(f"cu_seqlens needs B = 1, got B = {B}")
    return shape[0] - 1


def _refuse(name: str, x: object, shape: tuple[int, ...], device: torch.device, tokens: bool) -> NoReturn:
    x = check_floating(name, x)
    if x.device != device:
        raise ValueError(f"{name} must be on v's device, {device}, got {x.device}")
    raise ValueError(f"{name} must have shape ({_axes(name, tokens)}) = {shape}, got {tuple(x.shape)}")
