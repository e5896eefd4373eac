"""The split scan's public entry."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._runtime.agreement import checksum
from .._runtime.backends import check_backend
from .._runtime.op import needs_gradient, refuse_tangents
from .._runtime.torch_compat import disable_dynamo
from ..ops.scan import checks, cuda
from ..ops.scan.args import ScanArgs
from ..ops.scan.state import State
from . import local_scan
from .pieces import Pieces, agree

_TOKEN_AXES = {"q": 1, "k": 1, "v": 1, "z": 1, "angles": 1, "adt": 2, "dt": 2, "trap": 2}


@disable_dynamo  # the ranks exchange their lengths on the host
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
    backend: str = "auto",
    group: Any = None,
) -> Tensor | tuple[Tensor, State]:
    """`mamba3.forward` on a sequence of which each rank of `group` holds the next piece, of any length.

    Every rank must call it, and then run backward through it if any does. A rank gets its piece of y and of the tokens'
    gradients. The gradients of the other inputs are its share: their sum over the ranks is the whole.

    `group` is a process group, one dimension of a DeviceMesh, or None for the default group. `cu_seqlens` and
    `initial_state` are the whole sequence's, the same on every rank; the tokens past the last offset are padding.
    The arguments are those of `forward`, with this rank's S. Returns y (B, S, H, P), or with `return_state` (y, state):
    every rank gets the whole sequence's state, whose gradient is the sum of the ranks'.

    All ranks raise ValueError if they differ in a size, a dtype, an option, the gradient mode or the kind of device. A
    rank with bad input, a `backend` that cannot serve, or a device for which the group has no backend raises its own
    error, and the others a ValueError that quotes it. For any other failure before the ranks compare their arguments,
    the others raise RuntimeError. A rank outside the group raises ValueError, and does not disturb the group.
    """
    tensors = (q, k, v, q_bias, k_bias, mimo_v, mimo_o, angles, adt, dt, trap, z, mimo_z, D, norm_weight)

    def record() -> ScanArgs:
        return checks.record(tensors, initial_state, cu_seqlens, rotary, norm_eps, chunk_size)

    def describe() -> tuple[int, dict[str, Any]]:
        args = record()
        check(args, backend)
        (B, S, R, G, N), (_, _, H, P) = q.shape, v.shape
        return S, {
            **dict(zip(("B", "H", "G", "P", "N", "R", "Na"), (B, H, G, P, N, R, angles.shape[3]), strict=True)),
            "v's dtype": v.dtype,
            "rotary": rotary,
            "norm_eps": float(norm_eps),
            "the tensors left out": [name for name, x in zip(ScanArgs._fields, tensors, strict=False) if x is None],
            "whether there is an initial_state": initial_state is not None,
            "return_state": bool(return_state),
            "whether gradients are recorded": needs_gradient(args),
            **describe_boundaries(None, cu_seqlens, group),
        }

    device = next((x.device for x in (v, *tensors) if isinstance(x, Tensor) and not x.is_cpu), torch.device("cpu"))
    pieces = agree(group, device, describe)
    y, state = run(record(), backend, bool(return_state), pieces)
    return y if state is None else (y, state)


def check(args: ScanArgs, backend: str) -> None:
    """Raises for all that the scan would refuse later, between its collectives. A rank without tokens raises too."""
    check_backend(backend)
    checks.check_tensors(args)
    refuse_tangents("mamba3.distributed.forward", args)
    if backend == "cuda" and (refusal := cuda.refusal(args)):
        raise ValueError(f"backend='cuda' cannot serve this call: {refusal}")


def describe_boundaries(seq_idx: Tensor | None, cu_seqlens: Tensor | None, group: Any) -> dict[str, Any]:
    """It reads the offsets on the host, unless the ranks of `group` have agreed already."""
    offsets = None
    if cu_seqlens is not None and not isinstance(group, Pieces):
        offsets = f"{len(cu_seqlens)} offsets with {checksum(cu_seqlens.tolist())}"
    return {"whether there is a seq_idx": seq_idx is not None, "cu_seqlens, which is the whole sequence's": offsets}


def run(args: ScanArgs, backend: str, return_state: bool, pieces: Pieces) -> tuple[Tensor, State | None]:
    """`args` has passed `check` on every rank."""
    if args.cu_seqlens is not None:
        pieces = pieces.packed(args.cu_seqlens).without_tail()
    S, real = args.v.shape[1], pieces.lengths[pieces.rank]
    if real == S:
        return local_scan.scan(args, backend, return_state, pieces)
    tokens: dict[str, Any] = {
        name: x.narrow(axis, 0, real) for name, axis in _TOKEN_AXES.items() if (x := getattr(args, name)) is not None
    }
    y, state = local_scan.scan(args._replace(**tokens), backend, return_state, pieces)
    return pad(y, (0, 0) * (y.dim() - 2) + (0, S - real)), state
