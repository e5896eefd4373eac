"""An embedding's gradient, added to a table in a fixed order and with one rounding."""

import torch
from torch import Tensor

from .._runtime import compiled
from .._runtime.op import is_direct, needs_gradient, operator, suits_operator


def add_rows(table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """`table` (V, d) with each of `rows` (T, d) added at its id (T,). `table` may be overwritten."""
    if is_direct((rows, table)):
        return _add_in_place(table, ids, rows)
    if suits_operator((rows, table)) and (torch.compiler.is_compiling() or not needs_gradient((rows, table))):
        return _add_to_copy(table, ids, rows)
    return table.index_put((ids,), rows, accumulate=True)  # for a second derivative or a transform


def _add_in_place(table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    compiled.launch("cuda_add_rows", rows, table, rows, *ids.sort(stable=True))
    return table


def _empty_sum(table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    return table.new_empty(table.shape)


@operator("add_rows", fake=_empty_sum, any_strides=True)
def _add_to_copy(table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """For a traced backward pass, which then has the bits of an eager one."""
    return _add_in_place(table.clone(memory_format=torch.contiguous_format), ids, rows)
