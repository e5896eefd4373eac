"""From a layer's projection to the arguments of its scan, and from the scan to what the second projection takes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.warnings import warn_slower
from ..ops import mamba3_mixer
from ..ops.mamba3_mixer import MixerArgs
from ..ops.scan.api import ScanArgs, chunk_hint
from ..ops.scan_inputs import scan_inputs, step_sizes
from ..ops.step.api import step
from .hooks import is_hooked

NORM_EPS = 1e-5


def project(layer: Any, u: Tensor, seq_idx: Tensor | None, cu_seqlens: Tensor | None) -> MixerArgs:
    """Calls in_proj, and gathers the parameters."""
    return mixer_args(layer, layer.in_proj(u), seq_idx, cu_seqlens)


def mixer_args(layer: Any, projection: Tensor, seq_idx: Tensor | None, cu_seqlens: Tensor | None) -> MixerArgs:
    """Gathers the parameters. The weight of a norm that must be called is not read."""
    H, P = layer.nheads, layer.headdim
    k_weight, q_weight = (None, None) if _calls_key_norms(layer) else (layer.B_norm.weight, layer.C_norm.weight)
    mimo = (layer.mimo_x, layer.mimo_o, layer.mimo_z) if layer.is_mimo else (None, None, None)
    norm_weight = layer.norm.weight.view(H, P) if layer.is_outproj_norm and not calls_output_norm(layer) else None
    parameters = k_weight, q_weight, layer.dt_bias, layer.C_bias, layer.B_bias, *mimo, layer.D, norm_weight
    # Given both, they say the same, and only cu_seqlens gives each sequence a state.
    boundaries = cu_seqlens, seq_idx if cu_seqlens is None else None
    sizes = H, P, layer.mimo_rank, layer.num_bc_heads, layer.d_state, layer.num_rope_angles
    options = NORM_EPS, float(layer.A_floor), not layer.is_mimo, bool(getattr(layer, "batch_invariant", False))
    hint = 0 if layer.chunk_size is None else chunk_hint(layer.chunk_size)
    return MixerArgs._make((projection, *parameters, *boundaries, *sizes, *options, hint))


def is_fused(layer: Any, args: MixerArgs) -> bool:
    """Whether the kernels apply all of the layer's norms."""
    return args.k_weight is not None and (args.norm_weight is not None or not layer.is_outproj_norm)


def scan_args(layer: Any, args: MixerArgs) -> ScanArgs:
    """All but q, k, dt and adt are views of the projection."""
    parts = mamba3_mixer.columns(args, args.projection)
    if not is_fused(layer, args) and args.projection.is_cuda and not torch.compiler.is_compiling():
        warn_slower("a Mamba3 layer calls its B_norm, C_norm or norm, which has hooks or was replaced")
    if args.k_weight is not None:
        return mamba3_mixer.scan_args(args, parts, *scan_inputs(mamba3_mixer.input_args(args, parts.inputs)))
    width, shape = args.R * args.G * args.N, (args.R, args.G, args.N)
    k, q, dt, a = parts.inputs.split([width, width, args.H, args.H], dim=-1)
    k, q = layer.B_norm(k.unflatten(2, shape)).flatten(2, 3), layer.C_norm(q.unflatten(2, shape)).flatten(2, 3)
    return mamba3_mixer.scan_args(args, parts, k, q, *step_sizes(dt, a, args.dt_bias, args.A_floor))


def stepped(args: MixerArgs, backend: str, state: Any, state_indices: Tensor | None) -> Tensor:
    """y (B, 1, H·P) for one token of a fused layer. Going through `scan_args` would double the views to make."""
    B, H, P = args.projection.shape[0], args.H, args.P
    z, v, inputs, trap, angles = mamba3_mixer.split(args, args.projection[:, 0])
    k, q, dt, adt = scan_inputs(mamba3_mixer.input_args(args, inputs))
    q, k = q.view(B, args.R, args.G, args.N), k.view(B, args.R, args.G, args.N)
    z, v, angles = z.view(B, H, P), v.view(B, H, P), angles[:, None].expand(-1, H, -1)
    operands = q, k, v, args.q_bias, args.k_bias, args.mimo_v, args.mimo_o, angles, adt, dt, trap
    options: dict[str, Any] = {"norm_weight": args.norm_weight, "norm_eps": args.eps, "state_indices": state_indices}
    rotary = "interleaved" if args.interleaved else "half"
    y = step(*operands, state, z, args.mimo_z, args.D, rotary=rotary, backend=backend, **options)
    return y.reshape(B, 1, H * P)


def scanned(layer: Any, args: ScanArgs, run: Callable[[ScanArgs], tuple[Tensor, Any]]) -> Tensor:
    """y (B, S, H·P) from `run`. An output norm that must be called gets each rank's y and z, (B, S, R, H·P)."""
    if args.norm_weight is not None or not layer.is_outproj_norm:
        return run(args)[0].flatten(2)
    assert args.z is not None
    y, z = run(args._replace(z=None, mimo_z=None, mimo_o=None, by_rank=True))[0], args.z[:, :, None]
    z = z if args.mimo_z is None else z * args.mimo_z.transpose(0, 1)
    y = layer.norm(y.flatten(3), z.flatten(3))
    return (y if args.mimo_o is None else y * args.mimo_o.transpose(0, 1).flatten(1)).sum(2).to(args.v.dtype)


def calls_output_norm(layer: Any) -> bool:
    return layer.is_outproj_norm and _is_changed(layer, layer.norm)


def _calls_key_norms(layer: Any) -> bool:
    return _is_changed(layer, layer.B_norm) or _is_changed(layer, layer.C_norm)


def _is_changed(layer: Any, norm: Any) -> bool:
    """Another library's layer has norms of its own classes, so there only hooks tell."""
    if is_hooked(norm):
        return True
    built = getattr(type(layer), "_norm_classes", None)
    return built is not None and (type(norm) not in built or norm.eps != NORM_EPS or norm.weight is None)
