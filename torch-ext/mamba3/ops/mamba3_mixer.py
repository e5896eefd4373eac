"""All that lies between a Mamba3 layer's two projections, as one operator for training on the compiled kernels.

It runs the kernels of `scan_inputs` and of the scan, and so gives their bits. What it adds is their backward pass as
one: each gradient is written into its columns of the projection's, where autograd would concatenate them, and that of
the angles comes summed over the heads. It keeps the projection and the scan's checkpoints, and nothing else.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.op import Gradients, Operator, suits_operator
from . import scan_inputs
from .scan import checks, cuda
from .scan.args import NO_STATE, ScanArgs
from .scan_inputs import InputArgs

_ALIGNMENT = 8  # elements: the scan moves q and k 16 bytes at a time


class MixerArgs(NamedTuple):
    """A layer's projection and parameters. The fields that the scan has too are as in ScanArgs."""

    projection: Tensor  # (B, S, 2·H·P + 2·R·G·N + 3·H + Na), in the order z, v, k, q, dt, a, trap, angles
    k_weight: Tensor  # (N,)
    q_weight: Tensor  # (N,)
    dt_bias: Tensor  # (H,)
    q_bias: Tensor
    k_bias: Tensor
    mimo_v: Tensor | None
    mimo_o: Tensor | None
    mimo_z: Tensor | None
    D: Tensor
    norm_weight: Tensor | None
    cu_seqlens: Tensor | None
    seq_idx: Tensor | None
    H: int
    P: int
    R: int
    G: int
    N: int
    Na: int
    eps: float  # of all three norms
    A_floor: float
    interleaved: bool
    batch_invariant: bool
    chunk_size: int


_TENSORS = MixerArgs._fields.index("H")
_INPUT_PARAMETERS = ("k_weight", "q_weight", "dt_bias")
_SCAN_PARAMETERS = ("q_bias", "k_bias", "mimo_v", "mimo_o", "mimo_z", "D", "norm_weight")


class Columns(NamedTuple):
    """Views of a projection, or of its gradient."""

    z: Tensor  # (B, S, H, P)
    v: Tensor  # (B, S, H, P)
    inputs: Tensor  # (B, S, 2·R·G·N + 2·H), for `scan_inputs`
    trap: Tensor  # (B, H, S)
    angles: Tensor  # (B, S, H, Na), with one place for all heads


def split(args: MixerArgs, x: Tensor) -> tuple[Tensor, ...]:
    """The fields of `Columns`, each as (..., its width)."""
    H, P = args.H, args.P
    return x.split_with_sizes([H * P, H * P, 2 * (args.R * args.G * args.N + H), H, args.Na], -1)


def columns(args: MixerArgs, x: Tensor) -> Columns:
    H, P = args.H, args.P
    z, v, inputs, trap, angles = split(args, x)
    shared = angles[:, :, None].expand(-1, -1, H, -1)
    return Columns(z.unflatten(2, (H, P)), v.unflatten(2, (H, P)), inputs, trap.mT, shared)


def input_args(args: MixerArgs, x: Tensor) -> InputArgs:
    return InputArgs(x, args.k_weight, args.q_weight, args.dt_bias, args.eps, args.A_floor)


def scan_args(args: MixerArgs, parts: Columns, k: Tensor, q: Tensor, dt: Tensor, adt: Tensor) -> ScanArgs:
    """The scan's call, from the projection's `parts` and the results of `scan_inputs`."""
    vectors = q.unflatten(2, (args.R, args.G)), k.unflatten(2, (args.R, args.G)), parts.v
    operands = *vectors, args.q_bias, args.k_bias, args.mimo_v, args.mimo_o, parts.angles, adt.mT, dt.mT, parts.trap
    options = args.interleaved, args.eps, False, args.batch_invariant, args.chunk_size
    others = parts.z, args.mimo_z, args.D, args.norm_weight, *NO_STATE, args.cu_seqlens, args.seq_idx
    return ScanArgs._make((*operands, *others, *options))


def whole_scan_args(args: MixerArgs) -> ScanArgs:
    """The scan's call, for a layer whose norms the kernels apply."""
    parts = columns(args, args.projection)
    return scan_args(args, parts, *scan_inputs.scan_inputs(input_args(args, parts.inputs)))


def serves(args: MixerArgs) -> bool:
    """Whether the kernels take this call. If not, the separate operators say why."""
    x, H, P, R, N = args.projection, args.H, args.P, args.R, args.N
    inputs = 2 * (R * args.G * N + H)
    if x.dim() != 3 or x.shape[2] != 2 * H * P + inputs + H + args.Na or args.dt_bias.shape != (H,):
        return False
    if any(isinstance(x, Tensor) and x.dtype is torch.float64 for x in args[:_TENSORS]):
        return False
    if not suits_operator(args[:_TENSORS]) or cuda.size_refusal(x, x.shape[0] * x.shape[1], H, P, R, N) is not None:
        return False
    return args.k_weight.shape == (N,) and scan_inputs.uses_kernel(input_args(args, x[..., :inputs]), warn=False)


def mix(args: MixerArgs) -> Tensor:
    """y (B, S, H·P) of a call that the kernels serve."""
    return _operator(args)[0]


def _empty_steps(args: MixerArgs) -> tuple[Tensor, ...]:
    """dt and A·dt, or their gradients, (B, S, H). They lie by head, as the scan reads and writes them."""
    B, S, _ = args.projection.shape
    return args.projection.new_empty(2, args.H, B, S, dtype=torch.float32).permute(0, 2, 3, 1).unbind()


def _prepared(args: MixerArgs) -> tuple[InputArgs, ScanArgs]:
    parts = columns(args, args.projection)
    inputs = input_args(args, parts.inputs)
    B, S, _ = args.projection.shape
    k, q = args.projection.new_empty(2, B, S, args.R * args.G, args.N).unbind()
    results = k, q, *_empty_steps(args)
    scan_inputs.forward.fill(inputs, *results)
    return inputs, scan_args(args, parts, *results)


def _forward(args: MixerArgs) -> tuple[Tensor, Tensor]:
    _, call = _prepared(args)
    checks.check_tensors(call)
    y, saved = _empty_results(args)
    cuda.fill(call, y.unflatten(2, (args.H, args.P)), None, saved)
    return y, saved


def _empty_results(args: MixerArgs) -> tuple[Tensor, Tensor]:
    x, (B, S, _) = args.projection, args.projection.shape
    size = cuda.saved_size(x.dtype, B * S, args.H, args.P, args.R, args.N)
    return x.new_empty(B, S, args.H * args.P), x.new_empty(size, dtype=torch.uint8)


def _empty_gradients(args: MixerArgs, saved: Tensor, dy: Tensor) -> Gradients:
    B, S, width = args.projection.shape
    padding = -width % _ALIGNMENT
    rows = args.projection.new_empty(B, S, width + padding)
    if padding:  # a matrix product may read past a row's end and multiply that by zero, as oneDNN's does
        rows[..., width:].zero_()
    grads: Gradients = {"projection": rows[..., :width]}
    for name in _INPUT_PARAMETERS + _SCAN_PARAMETERS:
        x = getattr(args, name)
        grads[name] = None if x is None else x.new_empty(x.shape)
    return grads


def _backward(args: MixerArgs, saved: Tensor, dy: Tensor) -> Gradients:
    grads: dict[str, Any] = _empty_gradients(args, saved, dy)
    inputs, call = _prepared(args)
    parts, width = columns(args, grads["projection"]), args.R * args.G * args.N
    dk, dq = parts.inputs[..., : 2 * width].unflatten(2, (2, -1, args.N)).unbind(2)
    ddt, dadt = _empty_steps(args)
    targets = scan_args(args._replace(**{name: grads[name] for name in _SCAN_PARAMETERS}), parts, dk, dq, ddt, dadt)
    cuda.fill_gradients(call, saved, dy.unflatten(2, (args.H, args.P)), NO_STATE, targets.floating)
    scan_inputs.backward.fill(inputs, dk, dq, ddt, dadt, parts.inputs, *[grads[name] for name in _INPUT_PARAMETERS])
    return grads


_operator = Operator(
    "mamba3_mixer",
    _forward,
    fake=_empty_results,
    results=("y", "saved"),
    any_strides=True,
    user="mamba3.forward",
    hint="; mamba3.reference.forward has",
)
Operator("mamba3_mixer_backward", _backward, fake=_empty_gradients, backward_of=_operator, any_strides=True)
