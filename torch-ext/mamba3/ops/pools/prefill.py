"""What comes before and after a scan that starts from a pool and ends in one.

The scan runs on copies of the chosen rows. Thread blocks that share a sequence run in any order, so a scan that wrote
to the state which it also reads would race.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..._runtime.checks import INTEGERS, Shapes, Spec
from ..._runtime.op import needs_gradient
from ..scan.args import ScanArgs, starting_from
from ..scan.checks import check_tensors, state_fields, state_specs
from ..scan.state import State
from . import moves
from .checks import check_writable

_POOLS = {name: Shapes(state_specs(name)) for name in ("initial_state", "out_state")}
_INDICES = Shapes({"state_indices": Spec("n", INTEGERS)})


class Pools(NamedTuple):
    """`initial_state`, `out_state` and `state_indices`."""

    initial: Sequence[Tensor] | None
    out: Sequence[Tensor] | None
    indices: Tensor | None
    slots: int = 0  # how many every pool has; `load` counts them


def refuse_gradients(args: ScanArgs, pools: Pools) -> None:
    """No gradient flows back through `out_state`, which a caller who trains would not notice."""
    if pools.out is None:
        return
    initial = () if pools.initial is None else state_fields("initial_state", pools.initial)
    if needs_gradient((*args.operands, *initial, *state_fields("out_state", pools.out))):
        raise ValueError("out_state is for calls without gradients: use torch.no_grad(), or return_state=True")


def load(args: ScanArgs, pools: Pools) -> tuple[ScanArgs, Pools]:
    """Checks the whole call. Returns `args` with its initial state from the pool, and the pools for `store`."""
    initial, out, indices = pools.initial, pools.out, pools.indices
    slots = _check(args, pools)
    if indices is not None and indices.is_cpu:
        indices = moves.checked_indices(indices, slots, out is not None)
    if initial is not None:
        if indices is not None:
            initial = moves.take(State(*initial), indices, slots)
        elif out is not None and needs_gradient(args.operands):
            initial = [x.clone() for x in initial]  # backward needs it as it was
        args = starting_from(args, initial)
    return args, Pools(pools.initial, out, indices, slots)


def store(pools: Pools, y: Tensor, state: State | None, cu_seqlens: Tensor | None) -> Tensor:
    """Writes the scan's `state` to its slots. Returns y, with zeros for the sequences that are padding."""
    if pools.indices is not None:
        heads = y if y.dim() == 4 else y.flatten(2, 3)  # of all ranks
        heads = moves.without_padding(heads, pools.indices, pools.slots, cu_seqlens)
        y = heads if y.dim() == 4 else heads.view(y.shape)
    if pools.out is not None and state is not None:
        moves.put(State(*pools.out), state, pools.indices, pools.slots)
    return y


def _check(args: ScanArgs, pools: Pools) -> int:
    """Returns the number of slots that every pool has."""
    sizes, beside, slots = check_tensors(args), ("v", args.v.device), []
    # With indices a pool has any number of rows.
    rows = sizes if pools.indices is None else {axis: size for axis, size in sizes.items() if axis != "n"}
    for name, given in (("initial_state", pools.initial), ("out_state", pools.out)):
        if given is not None:
            slots.append(_POOLS[name].check(*state_fields(name, given), sizes=rows, beside=beside)["n"])
    if pools.out is not None:
        check_writable("out_state", pools.out)
    if pools.indices is not None:
        if not slots:
            raise ValueError("state_indices needs initial_state or out_state, got neither")
        _INDICES.check(pools.indices, sizes=sizes, beside=beside)
    return min(slots) if slots else sizes["n"]
