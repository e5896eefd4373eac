"""From a caller's arguments to a checked ScanArgs. `check_offsets` alone reads values, and runs inside the operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.backends import check_backend as check_backend
from ..._runtime.checks import INTEGERS, Shapes, Sizes, Spec, check_device, check_number, check_tensor, optional
from .args import NO_STATE, ScanArgs


def operand_specs(S: str = ", S") -> dict[str, str | Spec]:
    """The fields of ScanArgs up to the state. A step's have no axis `S`."""
    keys, values, scalars, mimo = f"B{S}, R, G, N", f"B{S}, H, P", f"B, H{S}", optional("H, R, P")
    return {
        **{"q": keys, "k": keys, "v": values, "q_bias": "H, R, N", "k_bias": "H, R, N", "mimo_v": mimo, "mimo_o": mimo},
        **{"angles": f"B{S}, H, Na", "adt": scalars, "dt": scalars, "trap": scalars, "z": optional(values)},
        **{"mimo_z": mimo, "D": optional("H"), "norm_weight": optional("H, P")},
    }


def state_specs(name: str) -> dict[str, str]:
    axes = {"angle": "n, H, Na", "ssm": "n, H, P, N", "k": "n, R, H, N", "v": "n, H, P"}
    return {f"{name}.{field}": x for field, x in axes.items()}


_OPERANDS = Shapes(operand_specs(), beside="v")
_INITIAL_STATE = Shapes(state_specs("initial_state"))
_SEQ_IDX = Shapes({"seq_idx": Spec("B, S", INTEGERS)})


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
    # A small call feels each function, so the usual values pass without one.
    interleaved = rotary != "half" and is_interleaved(rotary)
    eps = norm_eps if type(norm_eps) is float and norm_eps >= 0 else check_number("norm_eps", norm_eps, 0)
    hint = 0 if chunk_size is None else chunk_hint(chunk_size)
    state = NO_STATE if initial_state is None else state_fields("initial_state", initial_state)
    return ScanArgs._make((*tensors, *state, cu_seqlens, None, interleaved, eps, False, bool(batch_invariant), hint))


def is_interleaved(rotary: str) -> bool:
    if rotary != "half" and rotary != "interleaved":
        raise ValueError(f"rotary must be 'half' or 'interleaved', got {rotary!r}")
    return rotary == "interleaved"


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
    for field, x in zip(("angle", "ssm", "k", "v"), state, strict=True):
        if x is None:
            check_tensor(f"{name}.{field}", x)
    return state


def check_tensors(args: ScanArgs) -> Sizes:
    """Returns the sizes, with n for the number of sequences."""
    sizes = _OPERANDS.check(*args.operands)
    B, S, device = sizes["B"], sizes["S"], args.v.device
    sizes["n"] = B if args.cu_seqlens is None else count_packed(args.cu_seqlens, B, S, device)
    if (initial := args.initial) is not None:
        _INITIAL_STATE.check(*initial, sizes=sizes, beside=("v", device))
    check_sizes(sizes, args.z, args.mimo_z)
    if args.seq_idx is not None:
        check_seq_idx(args.seq_idx, B, S, device)
    return sizes


def check_sizes(sizes: Sizes, z: Tensor | None, mimo_z: Tensor | None) -> None:
    """How the sizes bear on each other."""
    R, G, N, H, P, Na = sizes["R"], sizes["G"], sizes["N"], sizes["H"], sizes["P"], sizes["Na"]
    if R == 0 or G == 0 or N == 0 or N % 2 != 0:
        raise ValueError(f"q must have R ≥ 1, G ≥ 1 and an even N ≥ 2, got R = {R}, G = {G} and N = {N}")
    if H == 0 or P == 0:
        raise ValueError(f"v must have H ≥ 1 and P ≥ 1, got H = {H} and P = {P}")
    if H % G != 0:
        raise ValueError(f"the groups of q and k must divide the heads of v, got G = {G} and H = {H}")
    if 2 * Na > N:
        raise ValueError(f"angles must have Na ≤ N/2 = {N // 2}, got Na = {Na}")
    if mimo_z is not None and z is None:
        raise ValueError("mimo_z needs z, got z=None")


def check_integers(name: str, x: object, device: torch.device, beside: str = "v") -> None:
    check_device(name, check_tensor(name, x, INTEGERS), beside, device)


def check_seq_idx(seq_idx: Tensor, B: int, S: int, device: torch.device, beside: str = "v") -> None:
    _SEQ_IDX.check(seq_idx, sizes={"B": B, "S": S}, beside=(beside, device))


def count_packed(cu_seqlens: Tensor, B: int, S: int, device: torch.device, beside: str = "v") -> int:
    """The number of sequences, once all but the values of `cu_seqlens` is checked."""
    check_integers("cu_seqlens", cu_seqlens, device, beside)
    shape = cu_seqlens.shape
    if len(shape) != 1 or shape[0] == 0 or (shape[0] == 1 and S != 0):
        raise ValueError(f"cu_seqlens must have shape (n + 1,) for n sequences, got {tuple(shape)}")
    if B != 1:
        raise ValueError(f"cu_seqlens needs B = 1, got B = {B}")
    return shape[0] - 1


def check_offsets(cu_seqlens: Tensor, S: int) -> None:
    """Check the values of `cu_seqlens`, which is on the CPU. The tokens past the last offset are padding."""
    offsets = cu_seqlens.tolist()
    if offsets[0] != 0 or offsets[-1] > S:
        raise ValueError(f"cu_seqlens must run from 0 to at most S = {S}, got {offsets[0]} to {offsets[-1]}")
    for i in range(1, len(offsets)):
        if offsets[i] < offsets[i - 1]:
            raise ValueError(f"cu_seqlens must not decrease, got {offsets[i]} after {offsets[i - 1]} at index {i}")
