"""What the Mamba3 layer computes, as functions of any module that has its parameters and sizes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.agreement import checksum
from .._runtime.backends import check_backend
from .._runtime.checks import INTEGERS, Shapes, Spec
from .._runtime.op import is_plain, needs_gradient, refuse_tangents
from .._runtime.precision import FLOATS
from .._runtime.torch_compat import disable_dynamo
from ..distributed import api as split
from ..distributed.pieces import agree
from ..ops import mamba3_mixer
from ..ops.delayed import api as delayed
from ..ops.delayed.api import DelayedPool
from ..ops.scan import api as scan
from ..ops.scan.api import Pools, State
from ..ops.step.api import step_scan
from .cache import Cache
from .projection import calls_output_norm, is_fused, mixer_args, project, scan_args, scanned, stepped
from .states import Delays, delayed_place, delays_writes, is_draft

_SIZES = ("d_model", "nheads", "num_bc_heads", "headdim", "d_state", "mimo_rank", "num_rope_angles")
_SETTINGS = (*_SIZES, "is_mimo", "is_outproj_norm", "A_floor")
_SEQ_IDX = Shapes({"u": "B, S, d_model", "seq_idx": Spec("B, S", INTEGERS)})


def mix(layer: Any, u: Tensor, seq_idx: Tensor | None, cu_seqlens: Tensor | None, inference_params: Any) -> Tensor:
    """`Mamba3.forward` without a group. A single token that continues from a state takes the step's kernel."""
    _check_call(layer, u, seq_idx, cu_seqlens)
    if torch.is_grad_enabled():  # a NaN in the padding would reach in_proj's gradient, even times zero
        u = scan.zero_tail(u, cu_seqlens)
    return layer.out_proj(mix_projection(layer, layer.in_proj(u), seq_idx, cu_seqlens, inference_params))


def mix_projection(
    layer: Any, projection: Tensor, seq_idx: Tensor | None, cu_seqlens: Tensor | None, inference_params: Any
) -> Tensor:
    """From in_proj's result to out_proj's input, (B, S, H·P)."""
    B, S, _ = projection.shape
    projected, backend = mixer_args(layer, projection, seq_idx, cu_seqlens), _backend(layer)
    trains = needs_gradient(projected) and inference_params is None
    if trains and backend != "portable" and is_fused(layer, projected) and mamba3_mixer.serves(projected):
        return mamba3_mixer.mix(projected)
    if inference_params is None:
        return scanned(layer, scan_args(layer, projected), lambda call: scan.run(call, backend, False))

    pools = _pools(layer, inference_params, B if cu_seqlens is None else cu_seqlens.numel() - 1)
    state, drafts = pools.initial, is_draft(inference_params)
    steps = (drafts or (S == 1 and cu_seqlens is None)) and state is not None and not calls_output_norm(layer)
    if steps and is_fused(layer, projected) and not needs_gradient(projected):
        if drafts and seq_idx is not None and cu_seqlens is None:
            raise ValueError("a draft takes cu_seqlens, and no seq_idx")
        if not is_plain(projected[:11]):
            refuse_tangents("Mamba3", projected)
        if isinstance(state, DelayedPool):
            place = delayed_place(inference_params, state, pools.indices, cu_seqlens)
            return delayed.step_projection(projected, place, state.layout, backend).flatten(2)
        if not drafts:
            return stepped(projected, backend, state, pools.indices)
    if drafts:
        raise RuntimeError(
            "a draft needs a call without gradients, and a layer whose norms are its own and have no hooks"
        )
    args = scan_args(layer, projected)
    if steps and state is not None and not needs_gradient(args.operands):
        if not is_plain(args.operands):
            refuse_tangents("Mamba3", args.operands)
        if isinstance(state, DelayedPool):
            y = delayed.step_scan(args, delayed_place(None, state, pools.indices, None), state.layout, backend)
        else:
            y = step_scan(args, backend, state, pools.indices)
        return y.reshape(B, 1, layer.nheads * layer.headdim)
    return scanned(layer, args, lambda call: scan.run_in_pools(call, backend, False, pools))


@disable_dynamo  # the ranks exchange their lengths on the host
def mix_piece(
    layer: Any, u: Tensor, seq_idx: Tensor | None, cu_seqlens: Tensor | None, inference_params: Any, group: Any
) -> Tensor:
    """`mix` on this rank's piece of the sequence."""
    args: Any = None

    def describe() -> tuple[int, dict[str, Any]]:
        nonlocal args
        _check_call(layer, u, seq_idx, cu_seqlens)
        if inference_params is not None:
            raise ValueError("a call with a group takes no inference_params")
        args = scan_args(layer, project(layer, u, seq_idx, cu_seqlens))  # here, so that all ranks hear if it fails
        split.check(args, _backend(layer))
        return u.shape[1], {
            "B": len(u),
            **describe_settings(layer),
            "the dtype": u.dtype,
            "the projection's dtype": args.v.dtype,
            "the parameters": describe_parameters(layer, u.device),
            "whether gradients are recorded": needs_gradient(args),
            **split.describe_boundaries(seq_idx, cu_seqlens, group),
        }

    pieces = agree(group, layer.D.device, describe)
    return layer.out_proj(scanned(layer, args, lambda call: split.run(call, _backend(layer), False, pieces)))


def describe_settings(layer: Any) -> dict[str, Any]:
    """The attributes that the ranks of a split sequence must share."""
    return {name: getattr(layer, name) for name in _SETTINGS}


def describe_parameters(module: Any, device: torch.device) -> str:
    """Their dtypes, shapes and places beside `device`. Where these are equal, torch refuses on all ranks or on none."""
    rows = [  # FSDP1 shows each rank a flat part of its own size
        (str(p.dtype), hasattr(p, "_fsdp_flattened") or p.shape, p.device.type, p.device == device)
        for p in module.parameters()
    ]
    kinds = Counter(f"{dtype.removeprefix('torch.')} on {kind}" for dtype, _, kind, _ in rows)
    return f"{', '.join(f'{count} in {kind}' for kind, count in kinds.items())} with {checksum(rows)}"


def foresee_refusal(layer: Any, B: int, S: int, dtype: torch.dtype, device: torch.device) -> str | None:
    """Why the layer's backend would refuse a projection in `dtype`, or None. It raises for a bad attribute."""
    if layer.chunk_size is not None:
        scan.chunk_hint(layer.chunk_size)
    if _backend(layer) != "cuda":
        return None
    v = torch.empty((), dtype=dtype, device=device)
    return scan.size_refusal(v, B * S, layer.nheads, layer.headdim, layer.mimo_rank, layer.d_state)


def mix_token(layer: Any, u: Tensor, state: Sequence[Tensor], state_indices: Tensor | None) -> Tensor:
    """(B, d_model) or (B, 1, d_model) -> the same. It updates `state`, and is not differentiable."""
    token = u[:, 0] if isinstance(u, Tensor) and u.dim() == 3 and u.shape[1] == 1 else u
    _check_input(layer, token, 2, "B, d_model")
    with torch.no_grad():
        args, backend = scan_args(layer, project(layer, token[:, None], None, None)), _backend(layer)
        if calls_output_norm(layer):  # the step's kernel sums over the ranks
            pools = Pools(state, state, state_indices)
            y = scanned(layer, args, lambda call: scan.run_in_pools(call, backend, False, pools))
        else:
            y = step_scan(args, backend, state, state_indices)
        return layer.out_proj(y.reshape(y.shape[0], 1, layer.nheads * layer.headdim)).view(u.shape)


def zero_state(
    layer: Any, rows: int, device: Any, dtype: torch.dtype | None, ssm_dtype: torch.dtype | None, delays: Delays = False
) -> State | DelayedPool:
    """`Mamba3.allocate_inference_cache` for `rows` sequences."""
    weight = layer.in_proj.weight
    if weight.dtype not in FLOATS:  # quantised
        weight = layer.B_norm.weight
    sizes: dict[str, Any] = dict(
        H=layer.nheads, P=layer.headdim, N=layer.d_state, R=layer.mimo_rank, Na=layer.num_rope_angles
    )
    device = weight.device if device is None else device
    sizes |= {"dtype": dtype or weight.dtype, "ssm_dtype": ssm_dtype}
    steps = _backend(layer) != "portable" and not calls_output_norm(layer)
    return (DelayedPool if delays_writes(delays, steps, sizes, device) else State).zeros(rows, **sizes, device=device)


def _pools(layer: Any, params: Any, sequences: int) -> Pools:
    """`mamba_ssm` reuses its InferenceParams by setting seqlen_offset to 0, and leaves the old states in it."""
    if layer.layer_idx is None:
        raise ValueError("inference_params needs a layer that was built with layer_idx, got layer_idx=None")
    states, indices = params.key_value_memory_dict, getattr(params, "state_indices", None)
    if layer.layer_idx not in states:
        if indices is not None:
            raise ValueError(f"state_indices needs a pool, but the cache has none for layer {layer.layer_idx}")
        states[layer.layer_idx] = zero_state(layer, sequences, None, None, None)
    state = states[layer.layer_idx]
    return Pools(state if isinstance(params, Cache) or params.seqlen_offset > 0 else None, state, indices)


def _check_call(layer: Any, u: Tensor, seq_idx: Tensor | None, cu_seqlens: Tensor | None) -> None:
    _check_input(layer, u, 3, "B, S, d_model")
    if seq_idx is not None:
        _SEQ_IDX.check(u, seq_idx)
    if cu_seqlens is not None:
        scan.count_packed(cu_seqlens, u.shape[0], u.shape[1], u.device, "u")


def _check_input(layer: Any, u: Tensor, rank: int, axes: str) -> None:
    if not isinstance(u, Tensor):
        raise TypeError(f"u must be a tensor, got {type(u).__name__}")
    if u.dim() != rank or u.shape[-1] != layer.d_model:
        raise ValueError(f"u must have shape ({axes}) with d_model = {layer.d_model}, got {tuple(u.shape)}")


def _backend(layer: Any) -> str:
    backend = getattr(layer, "backend", "auto")
    check_backend(backend)
    return backend
