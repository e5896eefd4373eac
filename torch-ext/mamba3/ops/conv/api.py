"""The convolution's public functions and its operators."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.backends import check_backend, use_cuda
from ..._runtime.checks import INTEGERS, Shapes, Spec, check_count, check_tensor, check_unexpanded, optional
from ..._runtime.op import Gradients, empty_gradients, operator
from ..packing import count_sequences
from ..pools.checks import check_slots, null_number
from ..scan.checks import check_offsets
from . import cuda, portable
from .args import Conv, Update, empty_result

_INPUTS: dict[str, Any] = {"x": "batch, C, S", "weight": "C, W", "bias": optional("C")}
_STATES = dict.fromkeys(("initial_states", "final_states_out"), optional("batch, C, W - 1"))
_SHAPES = Shapes(
    {**_INPUTS, **_STATES, "seq_idx": optional("batch, S", INTEGERS)},
    where={"W - 1": lambda sizes: sizes["W"] - 1},
    positive=["W"],
)
_INDICES = dict.fromkeys(("cache_seqlens", "conv_state_indices"), optional("batch", INTEGERS))
_UPDATE_SHAPES, _POOL_SHAPES = (
    Shapes({**_INPUTS, "conv_state": f"{rows}, C, L", **_INDICES}, positive=["W"]) for rows in ("batch", "slots")
)
_DRAFT_SHAPES = Shapes(
    {
        **_INPUTS,
        "conv_state": "slots, C, L",
        "state_indices": Spec("n, J", INTEGERS),
        "num_accepted": optional("n", INTEGERS),
    },
    positive=["W", "J"],
)
_PACKED_SHAPES = Shapes({"x": "S, C", "cu_seqlens": Spec("n + 1", INTEGERS)})


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    *,
    backend: str = "auto",
) -> Any:
    """out_t = activation(bias + Σ_k weight[:, W − 1 − k] ⊙ x_{t−k}), with every gradient.

    `x` is (batch, C, S), `weight` (C, W) and `bias` (C,). `activation` is None, "silu" or "swish". A sequence starts
    wherever `seq_idx` (batch, S) changes, and sees zeros before its start. A negative number there is padding, whose
    result and gradients are zero. `initial_states` (batch, C, W − 1) are the tokens before each row's first sequence.
    `backend` is as in `mamba3.forward`.

    Returns out in x's shape, dtype and layout. `return_final_states` adds the last W − 1 inputs of each row's last
    sequence, which go into `final_states_out` (batch, C, W − 1) if that is given. It may be `initial_states`.

    It computes in float32 or more. Not even a NaN crosses a boundary or leaves the padding, and a row that ends in
    padding has final states of zero. The kernels take W ≤ 4. They are fastest on a contiguous x, or on channel-last
    tokens that are aligned to 16 bytes, such as a slice of a projection whose widths are multiples of 8.

    >>> mamba3.ssd.causal_conv1d_fn(torch.ones(1, 1, 5), torch.ones(1, 3))
    tensor([[[1., 2., 3., 3., 3.]]])
    """
    check_backend(backend)
    _SHAPES.check(x, weight, bias, initial_states, final_states_out, seq_idx)
    if final_states_out is not None:
        check_unexpanded("final_states_out", final_states_out)
    channel_last = False
    if x.stride(1) == 1 or x.stride(2) != 1:  # a branch, so that symbolic strides give a plain bool
        channel_last = True
    c = Conv(x, weight, bias, initial_states, seq_idx, is_silu(activation), channel_last)
    out = _forward(c, backend)
    if not return_final_states:
        return out
    final = portable.final_states(c)
    return out, final if final_states_out is None else final_states_out.copy_(final)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    *,
    null_index: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """`causal_conv1d_fn` of new tokens, which it appends to `conv_state` in place. It is not differentiable.

    `x` is (batch, C) or (batch, C, S), and `conv_state` (batch, C, L) holds the last L ≥ W − 1 tokens. `weight`,
    `bias`, `activation` and `backend` are as in that function. With `cache_seqlens` (batch,) the state is a ring, whose
    column `cache_seqlens` mod L takes the first new token. With `conv_state_indices` (batch,) it is a pool of any size,
    in which each sequence has its own slot. A negative one or `null_index` is padding: no slot changes, and that
    sequence's result is zero. Returns the result in x's shape and dtype.

    A slot past the pool raises on the CPU, and is padding on a GPU. The fastest kernel takes an even C, a channel-last
    x, and a state in x's dtype with L = 3 or 4 that is contiguous or channel-last and is not a ring.
    """
    check_backend(backend)
    single = isinstance(x, Tensor) and x.dim() == 2
    tokens = x.unsqueeze(2) if single else x
    shapes = _UPDATE_SHAPES if conv_state_indices is None else _POOL_SHAPES
    sizes = shapes.check(tokens, weight, bias, conv_state, cache_seqlens, conv_state_indices)
    _check_state(conv_state, sizes["W"])
    options = is_silu(activation), null_number(null_index)
    out = _update(Update(tokens, conv_state, weight, bias, cache_seqlens, conv_state_indices, *options), backend)
    return out.squeeze(2) if single else out


def causal_conv1d_draft(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    state_indices: Tensor,
    cu_seqlens: Tensor | None = None,
    num_accepted: Tensor | None = None,
    null_index: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """An update by up to J tokens a sequence, of which any first few can be kept.

    The arguments are those of `causal_conv1d_update`. `x` is (n, C, S), or (1, C, S) with the offsets `cu_seqlens`
    (n + 1,). A sequence has the J slots `state_indices` (n, J), and the state after its token j goes to slot j. It
    starts from slot `num_accepted` − 1, with those counts (n,) of the last draft, and without them from its first.
    Returns the result in x's shape and dtype.

    The kernel takes states of up to 4 tokens.
    """
    check_backend(backend)
    n = count_sequences(x.mT, cu_seqlens, "x") if check_tensor("x", x).dim() == 3 else 0
    sizes = _DRAFT_SHAPES.check(x, weight, bias, conv_state, state_indices, num_accepted, sizes={"n": n})
    _check_state(conv_state, sizes["W"])
    if cu_seqlens is None:
        _check_length(sizes["S"], sizes["J"])
    u = Update(x, conv_state, weight, bias, None, state_indices, is_silu(activation), null_number(null_index))
    return _draft(u, cu_seqlens, num_accepted, backend)


def _check_state(conv_state: Tensor, W: int) -> None:
    if conv_state.shape[2] < W - 1:
        raise ValueError(f"conv_state must hold at least W - 1 = {W - 1} tokens, got shape {tuple(conv_state.shape)}")
    check_unexpanded("conv_state", conv_state)


def _check_length(tokens: int, J: int) -> None:
    if tokens > J:
        raise ValueError(f"state_indices has slots for a draft of J = {J} tokens, got {tokens}")


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The last `state_len` tokens of each sequence that the offsets `cu_seqlens` (n + 1,) pack into `x` (S, C).

    Returns (n, C, state_len), channel-last, with zeros before a sequence's start. Autograd differentiates it.

    It is PyTorch code on every device, and reads nothing back from a GPU.

    >>> mamba3.ssd.causal_conv1d_varlen_states(torch.arange(1.0, 5)[:, None], torch.tensor([0, 1, 4]), 2)[:, 0]
    tensor([[0., 1.],
            [3., 4.]])
    """
    sizes = _PACKED_SHAPES.check(x, cu_seqlens)
    n, kept = count_sequences(x[None], cu_seqlens, "x"), check_count("state_len", state_len)
    if sizes["S"] == 0:
        return x.new_zeros(n, kept, sizes["C"]).mT
    tokens = cu_seqlens[1:, None] + torch.arange(-kept, 0, device=x.device)
    return torch.where((tokens >= cu_seqlens[:-1, None])[..., None], x[tokens.clamp(0, sizes["S"] - 1)], 0).mT


def is_silu(activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation must be None, 'silu' or 'swish', got {activation!r}")
    return activation is not None


def fill_forward(c: Conv, backend: str, out: Tensor) -> None:
    (cuda if use_cuda(backend, c.x, cuda.refusal, c, c.initial) else portable).forward(c, out)


def fill_backward(c: Conv, backend: str, dout: Tensor, *grads: Tensor | None) -> None:
    """`grads` are those of x, the weight, the bias and the initial state. A channel-last dx may have gaps."""
    (cuda if use_cuda(backend, c.x, cuda.refusal, c, c.initial) else portable).backward(c, dout, grads)


def _fill_update(u: Update, backend: str, out: Tensor) -> None:
    if u.indices is not None and u.indices.is_cpu:
        check_slots(u.indices, len(u.state), distinct=True, name="conv_state_indices", null_index=u.null_index)
    if out.numel():
        (cuda if use_cuda(backend, u.x, cuda.refusal, u, u.state) else portable).update(u, out)


@operator("conv_forward", fill=fill_forward, user="causal_conv1d_fn")
def _forward(c: Conv, backend: str) -> Tensor:
    return empty_result(c.x, c.channel_last)


@operator("conv_backward", fill=fill_backward, backward_of=_forward)
def _backward(c: Conv, backend: str, dout: Tensor) -> Gradients:
    return {"x": empty_result(c.x, c.channel_last), **empty_gradients(weight=c.weight, bias=c.bias, initial=c.initial)}


@operator("conv_update", fill=_fill_update, mutates=["state"])
def _update(u: Update, backend: str) -> Tensor:
    return empty_result(u.x, channel_last=True)


def _fill_draft(u: Update, cu_seqlens: Tensor | None, num_accepted: Tensor | None, backend: str, out: Tensor) -> None:
    if u.indices is not None and u.indices.is_cpu:
        check_slots(u.indices.flatten(), len(u.state), distinct=True, null_index=u.null_index)
        if cu_seqlens is not None:
            check_offsets(cu_seqlens, u.x.shape[2])
            _check_length(max(cu_seqlens.diff().tolist(), default=0), u.indices.shape[1])
    if out.numel():
        (cuda if use_cuda(backend, u.x, cuda.draft_refusal, u) else portable).draft(u, cu_seqlens, num_accepted, out)


@operator("conv_draft", fill=_fill_draft, mutates=["state"])
def _draft(u: Update, cu_seqlens: Tensor | None, num_accepted: Tensor | None, backend: str) -> Tensor:
    return empty_result(u.x, channel_last=True)
