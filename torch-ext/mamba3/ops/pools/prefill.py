"""What comes before and after a scan that starts from a pool and ends in one.

The scan runs on copies of the chosen rows. Thread blocks that share a sequence run in any order, so a scan that wrote
to the state which it also reads would race.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..._runtime.dispatch import needs_gradient
from ..scan import checks
from ..scan.args import DIFFERENTIABLE, ScanArgs, starting_from, state_layout
from ..scan.state import State
from . import moves
from .checks import check_indices, check_writable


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
    initial = () if pools.initial is None else checks.state_fields("initial_state", pools.initial)
    if needs_gradient((*args[:DIFFERENTIABLE], *initial, *checks.state_fields("out_state", pools.out))):
        raise ValueError("out_state is for calls without gradients: use torch.no_grad(), or return_state=True")


def load(args: ScanArgs, pools: Pools) -> tuple[ScanArgs, Pools]:
    """Checks the whole call. Returns `args` with its initial state from the pool, and the pools for `store`."""
    checks.check_tensors(args)
    initial, out, indices = pools.initial, pools.out, pools.indices
    slots = _check(args, pools)
    if indices is not None:
        indices = moves.checked_indices(indices, slots, out is not None)
    if initial is not None:
        if indices is not None:
            initial = moves.take(initial, indices, slots)
        elif out is not None and needs_gradient(args[:DIFFERENTIABLE]):
            initial = [x.clone() for x in initial]  # backward needs it as it was
        args = starting_from(args, initial)
    return args, Pools(pools.initial, out, indices, slots)


def store(pools: Pools, y: Tensor, state: State | None, cu_seqlens: Tensor | None) -> Tensor:
    """Writes the scan's `state` to its slots. Returns y, with zeros for the sequences that are padding."""
    if pools.indices is not None:
        y = moves.without_padding(y, pools.indices, pools.slots, cu_seqlens)
    if pools.out is not None and state is not None:
        moves.put(pools.out, pools.indices, pools.slots, state)
    return y


def _check(args: ScanArgs, pools: Pools) -> int:
    """Returns the number of slots that every pool has."""
    rows = [shape for shape, _ in state_layout(args)]
    sequences, device, sizes = rows[0][0], args.v.device, []
    for name, given in (("initial_state", pools.initial), ("out_state", pools.out)):
        if given is not None:
            fields = checks.state_fields(name, given)
            checks.check_rank(f"{name}.ssm", fields[1], 4)
            n = sequences if pools.indices is None else fields[1].shape[0]
            names = [f"{name}.{field}" for field in State._fields]
            checks.check_each(fields, [(n, *shape[1:]) for shape in rows], names, device)
            sizes.append(n)
    if pools.out is not None:
        check_writable("out_state", pools.out)
    if pools.indices is not None:
        if not sizes:
            raise ValueError("state_indices needs initial_state or out_state, got neither")
        check_indices(pools.indices, "n", sequences, device)
    return min(sizes) if sizes else sequences
