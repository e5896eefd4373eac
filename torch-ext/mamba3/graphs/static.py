"""A graph's static tensors: the copies into them before a replay, and out of them after it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._runtime import torch_compat
from .layout import Place, arrange, is_expanded, place, start, unexpanded
from .trees import Tree, unflatten

Reserve = Callable[[Sequence[int]], Sequence[UntypedStorage]]  # gives buffers of at least these sizes in bytes


class Inputs:
    """The tensors that the function sees in place of the caller's."""

    def __init__(self, tensors: Sequence[Tensor], copied: Sequence[int], reserve: Reserve) -> None:
        layout = arrange([tensors[i] for i in copied])
        with torch.inference_mode(False):  # an inference tensor has no version, and could be filled only in that mode
            self.views = dict(zip(copied, layout.views(reserve(layout.sizes)), strict=True))
            self._copies = [(i, unexpanded(view).data, is_expanded(view)) for i, view in self.views.items()]
        for i, view in self.views.items():
            view.requires_grad_(tensors[i].requires_grad)
        self._versions = {i: view._version for i, view in self.views.items()}

    def substitute(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [self.views.get(i, x) for i, x in enumerate(tensors)]

    def load(self, tensors: Sequence[Tensor]) -> None:
        for i, static, expanded in self._copies:
            static.copy_(unexpanded(tensors[i]) if expanded else tensors[i])

    def write_back(self, tensors: Sequence[Tensor]) -> None:
        """Every one is copied, since a Triton kernel or an extension can write to a tensor and leave no trace.

        Only the writes that torch saw count as a new version, so a tensor saved for a backward pass stays usable.
        """
        with torch.inference_mode():
            for i, static, expanded in self._copies:
                (unexpanded(tensors[i]) if expanded else tensors[i]).data.copy_(static)
        if written := [tensors[i] for i, view in self.views.items() if view._version != self._versions[i]]:
            torch.autograd.graph.increment_version(written)


class Outputs:
    """How results reach the caller. In a whole call's, each tensor is an independent copy."""

    def __init__(self, tree: Tree, results: Sequence[Tensor], inputs: Sequence[Tensor], reserve: Reserve) -> None:
        self.tree, self.kinds = tree, [(x.shape, x.dtype) for x in results]
        self.layout = arrange(self._templates(results))
        self.buffers = reserve(self.layout.sizes)
        with torch.inference_mode(False):
            self.views = self.layout.views(self.buffers)

    def _templates(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Tensors with the strides and the overlaps that the static ones are to have."""
        return [torch.empty_like(x) for x in results]

    def store(self, results: Sequence[Tensor]) -> None:
        for view, x in zip(self.views, results, strict=True):
            if is_expanded(view):
                view, x = unexpanded(view), unexpanded(x)
            view.copy_(x)

    def read(self, inputs: Sequence[Tensor]) -> Any:
        return unflatten(self.tree, map(Tensor.clone, self.views))


class PieceOutputs(Outputs):
    """A piece's results keep their strides and alias what they aliased, as later code may write through them."""

    def __init__(self, tree: Tree, results: Sequence[Tensor], inputs: Sequence[Tensor], reserve: Reserve) -> None:
        # By result. `buffer` numbers an input, and `offset` counts from that input's first element.
        self.aliases: dict[int, Place] = {}
        for j, x in enumerate(results):
            sharing = [
                (start(y), i)
                for i, y in enumerate(inputs)
                if torch_compat.storage_address(y) == torch_compat.storage_address(x)
            ]
            if sharing:
                first, i = max(((first, i) for first, i in sharing if first <= start(x)), default=min(sharing))
                self.aliases[j] = place(x, i, start(x) - first)
        super().__init__(tree, results, inputs, reserve)
        sizes = enumerate(self.layout.sizes)
        self.spans = [Place(i, 0, torch.uint8, (size,), (1,)).view(self.buffers[i]) for i, size in sizes]

    def _templates(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [x for j, x in enumerate(results) if j not in self.aliases]

    def store(self, results: Sequence[Tensor]) -> None:
        super().store(self._templates(results))

    def read(self, inputs: Sequence[Tensor]) -> Any:
        results = self.layout.views([span.clone().untyped_storage() for span in self.spans])
        for j, alias in self.aliases.items():  # in rising order
            source = inputs[alias.buffer]
            results.insert(j, alias.view(source.untyped_storage(), start(source)))
        return unflatten(self.tree, iter(results))
