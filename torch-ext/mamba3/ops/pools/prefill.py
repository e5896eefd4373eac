"""What comes before and after a scan that starts from a pool and ends in one.

The scan runs on copies of the chosen rows. Thread blocks that share a sequence run in any order, so a scan that wrote
to the state which it also reads would race.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.checks import INTEGERS, Shapes, optional
from ..._runtime.op import needs_gradient
from ..delayed.args import Place
from ..delayed.checks import check_dtype, check_place
from ..delayed.pool import DelayedPool
from ..scan.args import ScanArgs, starting_from
from ..scan.checks import check_tensors, state_fields, state_specs
from ..scan.state import State
from . import moves
from .checks import check_writable

_POOLS = {name: Shapes(state_specs(name)) for name in ("initial_state", "out_state")}
_INDICES = Shapes({"state_indices": optional("n", INTEGERS), "has_initial_state": optional("n", (torch.bool,))})


class Pools(NamedTuple):
    """`initial_state`, `out_state`, `state_indices`, `has_initial_state` and `null_index`."""

    initial: Sequence[Tensor] | DelayedPool | None
    out: Sequence[Tensor] | DelayedPool | None
    indices: Tensor | None
    has_initial: Tensor | None = None
    null_index: int = -1
    slots: int = 0  # how many every pool has; `load` counts them


def refuse_gradients(args: ScanArgs, pools: Pools) -> None:
    """No gradient flows back through `out_state`, which a caller who trains would not notice."""
    if pools.out is None:
        return
    given = {"initial_state": pools.initial, "out_state": pools.out}
    states = [state_fields(name, x) for name, x in given.items() if x is not None and not isinstance(x, DelayedPool)]
    if needs_gradient((*args.operands, *[x for state in states for x in state])):
        raise ValueError("out_state is for calls without gradients: use torch.no_grad(), or return_state=True")


def load(args: ScanArgs, pools: Pools, backend: str = "auto") -> tuple[ScanArgs, Pools]:
    """Checks the whole call. Returns `args` with its initial state from the pool, and the pools for `store`."""
    initial, out, indices, has_initial, null_index, _ = pools
    slots = _check(args, pools)
    if indices is None and (null_index >= 0 or has_initial is not None):
        indices = torch.arange(slots, device=args.v.device)
    if indices is not None and null_index >= 0:
        indices = torch.where(indices == null_index, -1, indices)
    if indices is not None and indices.is_cpu:
        indices = moves.checked_indices(indices, slots, out is not None)
    read = indices if indices is None or has_initial is None else torch.where(has_initial, indices, -1)
    if isinstance(initial, DelayedPool):
        initial = initial.read(read, backend=_for_moves(backend))
    elif initial is not None and read is not None:
        initial = moves.take(State(*initial), read, slots)
    elif initial is not None and out is not None and needs_gradient(args.operands):
        initial = [x.clone() for x in initial]  # backward needs it as it was
    return args if initial is None else starting_from(args, initial), Pools(pools.initial, out, indices, slots=slots)


def store(pools: Pools, y: Tensor, state: State | None, cu_seqlens: Tensor | None, backend: str = "auto") -> Tensor:
    """Writes the scan's `state` to its slots. Returns y, with zeros for the sequences that are padding."""
    if pools.indices is not None:
        heads = y if y.dim() == 4 else y.flatten(2, 3)  # of all ranks
        heads = moves.without_padding(heads, pools.indices, pools.slots, cu_seqlens)
        y = heads if y.dim() == 4 else heads.view(y.shape)
    if isinstance(pools.out, DelayedPool) and state is not None:
        pools.out.write(state, pools.indices, backend=_for_moves(backend))
    elif pools.out is not None and state is not None:
        moves.put(State._make(pools.out), state, pools.indices, pools.slots)
    return y


def _for_moves(backend: str) -> str:
    """A move that could not take the kernels must not fail a call whose scan has run."""
    return "portable" if backend == "portable" else "auto"


def _check(args: ScanArgs, pools: Pools) -> int:
    """Returns the number of slots that every pool has."""
    sizes, beside, slots = check_tensors(args), ("v", args.v.device), []
    # With indices a pool has any number of rows.
    rows = sizes if pools.indices is None else {axis: size for axis, size in sizes.items() if axis != "n"}
    for name, given in (("initial_state", pools.initial), ("out_state", pools.out)):
        if isinstance(given, DelayedPool):
            check_dtype("v", args.v, given.layout)
            slots.append(
                check_place(Place(given.pages, given.marks, pools.indices), given.layout, sizes, beside)["slots"]
            )
        elif given is not None:
            slots.append(_POOLS[name].check(*state_fields(name, given), sizes=rows, beside=beside)["n"])
    if pools.out is not None and not isinstance(pools.out, DelayedPool):
        check_writable("out_state", pools.out)
    if pools.indices is not None and not slots:
        raise ValueError("state_indices needs initial_state or out_state, got neither")
    if pools.has_initial is not None and pools.initial is None:
        raise ValueError("has_initial_state needs initial_state, got initial_state=None")
    _INDICES.check(pools.indices, pools.has_initial, sizes=sizes, beside=beside)
    return min(slots) if slots else sizes["n"]
