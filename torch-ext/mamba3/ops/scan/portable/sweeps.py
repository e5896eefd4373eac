"""The forward and backward sweeps over the blocks.

Forward keeps nothing. Backward first recomputes the state at each block's start, then walks back and lets autograd
differentiate one block at a time, so its working memory is one block's, plus one state a block.
Results are copied to places of their own, never added by atomics, so their bits repeat.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...._runtime.op import Gradients
from ..args import STATE_FIELDS, ScanArgs, output_shape, state_layout
from ..state import State
from .blocks import Block, plan
from .chunks import scan
from .rotation import from_pairs, to_pairs

_AS_V = ("q", "k", "v", "z")  # rounded to v's dtype
SCALARS = ("adt", "dt", "trap")  # (B, H, S)
PER_TOKEN = (*_AS_V, "angles", *SCALARS)
_PARAMETERS = ("q_bias", "k_bias", "mimo_v", "mimo_o", "mimo_z", "D", "norm_weight")


def forward(args: ScanArgs, return_state: bool) -> tuple[Tensor, State | None]:
    """Contiguous y and state. The caller needs no gradient recorded."""
    with _no_autocast(args.v):
        call = _Call(args)
        y = call.token_buffer(args.v, output_shape(args))
        carry = call.carry(call.initial)
        final = call.state_buffer(call.initial) if call.packed and return_state else None
        for block in call.blocks:
            y_block, carry, ends = scan(call.record(call.inputs(block)), block, carry, call.restart(block), True)
            assert y_block is not None
            y[:, block.write] = y_block.to(y.dtype)
            if final is not None and ends is not None and block.packing is not None:
                _put_rows(final, block.packing.sequence, block.packing.last, ends)
        if not return_state:
            return call.finish(y), None
        state = carry if final is None else [x[:-1] for x in final]
        return call.finish(y), call.outward(state, [dtype for _, dtype in state_layout(args)])


def backward(args: ScanArgs, dy: Tensor, dstate: Sequence[Tensor | None]) -> Gradients:
    """The gradient of each floating tensor of `args`: contiguous, and in its dtype."""
    # Inside an operator the dispatcher has autograd switched off. Leaving inference mode switches it on again.
    with torch.inference_mode(False), torch.no_grad(), _no_autocast(args.v):
        call = _Call(args)
        carries = [call.carry(call.initial)]
        for block in call.blocks[:-1]:
            carry = scan(call.record(call.inputs(block)), block, carries[-1], call.restart(block), False).carry
            carries.append(State(*(x.clone() for x in carry)))  # a view would hold all of its block's ends

        dfinal = call.inward(dstate)
        dcarry: Sequence[Tensor] = call.carry(dfinal)
        # An empty sequence has no chunk, and so keeps this copy of the final state's gradient.
        dinitial = call.state_buffer(dfinal) if call.packed and args.state_ssm is not None else None
        grads = {name: call.token_buffer(x, x.shape) for name, x in call.tokens.items()}
        grads |= {name: torch.zeros_like(x) for name, x in call.parameters.items()}
        for block in reversed(call.blocks):
            dinputs, dcarry, drestart = _differentiate(call, block, carries.pop(), dy, dcarry, dfinal)
            for name, grad in dinputs.items():
                if name in call.tokens:
                    grads[name][:, block.write] = grad.to(grads[name].dtype)
                else:
                    grads[name] += grad
            if dinitial is not None and block.packing is not None:
                _put_rows(dinitial, block.packing.sequence, block.packing.first, drestart)

        if args.cu_seqlens is not None:  # without a real token to repeat, the spare chunks have read padding
            grads |= {name: torch.where(args.cu_seqlens[-1] > 0, grads[name], 0) for name in call.parameters}
        for name, grad in grads.items():
            grad = call.finish(grad) if name in call.tokens else grad.to(getattr(args, name).dtype)
            grads[name] = (grad.mT if name in SCALARS else grad).contiguous()
        if args.state_ssm is not None:
            dstart = dcarry if dinitial is None else [x[:-1] for x in dinitial]
            dtypes = [getattr(args, name).dtype for name in STATE_FIELDS]
            grads |= zip(STATE_FIELDS, call.outward(dstart, dtypes), strict=True)
        return dict(grads)


class _Call:
    """One call's blocks, and the way between the caller's tensors and those that `chunks.scan` takes."""

    def __init__(self, args: ScanArgs) -> None:
        self.args = args
        self.blocks = plan(args)
        self.packed = args.cu_seqlens is not None
        self.dtype = _working_dtype(args.v)
        given = {name: x for name, x in args._asdict().items() if x is not None}
        # Every tensor with a token axis, as (B, S, ...).
        self.tokens = {name: x.mT if name in SCALARS else x for name, x in given.items() if name in PER_TOKEN}
        self.parameters = {name: x.to(self.dtype).contiguous() for name, x in given.items() if name in _PARAMETERS}
        self.initial = self.inward([given.get(name) for name in STATE_FIELDS])

    def inputs(self, block: Block) -> dict[str, Tensor]:
        """A block's tokens and the parameters, in the working dtype."""
        inputs = dict(self.parameters)
        for name, x in self.tokens.items():
            x = x[:, block.read]
            inputs[name] = (x.to(self.args.v.dtype) if name in _AS_V else x).to(self.dtype)
        return inputs

    def record(self, inputs: dict[str, Any]) -> ScanArgs:
        return self.args._replace(**inputs)

    def carry(self, state: State) -> State:
        """What a sweep starts with. A packed one meets its sequences' states on the way."""
        return State(*(x.new_zeros(1, *x.shape[1:]) for x in state)) if self.packed else state

    def restart(self, block: Block) -> State | None:
        return None if block.packing is None else State(*(x[block.packing.sequence][:, None] for x in self.initial))

    def token_buffer(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        """Room for a (B, S, ...) result. Packed, it has a spare token, and zeros where no sequence lies."""
        B, S, *rest = shape
        return like.new_zeros(B, S + 1, *rest) if self.packed else like.new_empty(B, S, *rest)

    def finish(self, buffer: Tensor) -> Tensor:
        return buffer[:, :-1].clone(memory_format=torch.contiguous_format) if self.packed else buffer

    def state_buffer(self, state: State) -> State:
        """A copy with a spare row."""
        return State(*(torch.cat((x, x.new_zeros(1, *x.shape[1:]))) for x in state))

    def inward(self, state: Sequence[Tensor | None]) -> State:
        """A state or its gradient in the layout of `chunks`. A missing field is zeros, which take no memory."""
        v, fields = self.args.v, []
        for name, x, (shape, _) in zip(State._fields, state, state_layout(self.args), strict=True):
            dtype = torch.float64 if name == "angle" and v.device.type in ("cpu", "cuda") else self.dtype
            if x is None:
                x = v.new_zeros((), dtype=dtype).expand(shape)
            else:
                x = (to_pairs(x, self.args.interleaved) if name in ("ssm", "k") else x).to(dtype).contiguous()
            fields.append(x.transpose(1, 2) if name == "k" else x)
        return State(*fields)

    def outward(self, state: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> State:
        """The inverse of `inward`, in new contiguous tensors."""
        angle, ssm, k, v = state
        fields = angle, from_pairs(ssm, self.args.interleaved), from_pairs(k, self.args.interleaved).transpose(1, 2), v
        return State(*(x.new_empty(x.shape, dtype=dtype).copy_(x) for x, dtype in zip(fields, dtypes, strict=True)))


def _differentiate(
    call: _Call, block: Block, carry: State, dy: Tensor, dcarry: Sequence[Tensor], dfinal: State
) -> tuple[dict[str, Tensor], Sequence[Tensor], Sequence[Tensor]]:
    """The gradients of one block's inputs, of the state carried into it, and of the states it restarts from."""
    inputs, restart = call.inputs(block), call.restart(block)
    inputs = dict(zip(inputs, _leaves(inputs.values()), strict=True))
    carry = State(*_leaves(carry))
    restart = None if restart is None else State(*_leaves(restart))
    with torch.enable_grad():
        y, carry_out, ends = scan(call.record(inputs), block, carry, restart, True)
    assert y is not None

    dy = dy[:, block.read].to(call.dtype).contiguous()
    dends = []
    if block.packing is not None:
        dy = dy.masked_fill(~block.packing.real.view(-1, *(1,) * (dy.dim() - 2)), 0)
        for x in dfinal:
            closes = block.packing.last.view(-1, *(1,) * x.dim())
            dends.append(x[block.packing.sequence][:, None].masked_fill(~closes, 0))
    leaves = [*inputs.values(), *carry, *(restart or ())]
    grads = torch.autograd.grad([y, *carry_out, *(ends or ())], leaves, [dy, *dcarry, *dends], materialize_grads=True)
    count = len(inputs)
    return dict(zip(inputs, grads[:count], strict=True)), grads[count : count + 4], grads[count + 4 :]


def _leaves(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [(x.clone() if x.is_inference() else x.detach()).requires_grad_() for x in tensors]


def _put_rows(buffers: State, sequence: Tensor, chosen: Tensor, values: Sequence[Tensor]) -> None:
    """Copy the chosen chunks' values (m, 1, ...) to their sequences' rows. The others go to the spare row."""
    rows = sequence.masked_fill(~chosen, buffers.ssm.shape[0] - 1)
    for buffer, value in zip(buffers, values, strict=True):
        buffer[rows] = value[:, 0]


def _working_dtype(v: Tensor) -> torch.dtype:
    """float32, unless v is float64 or the user lets float32 products round to TF32 or bfloat16.

    That setting belongs to the process, and other threads read it, so it is stepped around and never changed.
    """
    matmul: Any = torch.backends.cuda.matmul if v.is_cuda else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    rounds = (v.is_cuda or v.is_cpu) and matmul.fp32_precision in ("tf32", "bf16")
    return torch.float64 if rounds or v.dtype == torch.float64 else torch.float32


def _no_autocast(x: Tensor) -> AbstractContextManager[Any]:
    kind = x.device.type
    return torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else nullcontext()
