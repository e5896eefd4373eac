"""The operators between a pool with delayed writes and complete states."""

import torch
from torch import Tensor

from ..._runtime.backends import use_cuda
from ..._runtime.op import operator
from ..scan.state import State
from . import cuda, portable
from .args import Place
from .checks import check_values
from .pages import Layout


def _empty_state(place: Place, layout: Layout, backend: str) -> tuple[State]:
    pages, (P, N, R, Na, _, dtype, *_) = place.pages, layout
    n, H = (pages if place.indices is None else place.indices).shape[0], pages.shape[1]
    angle, ssm = (pages.new_empty(n, H, *shape, dtype=torch.float32) for shape in ((Na,), (P, N)))
    return (State(angle, ssm, pages.new_empty(n, R, H, N, dtype=dtype), pages.new_empty(n, H, P, dtype=dtype)),)


@operator("take_delayed", fake=_empty_state, results=("state",))
def take(place: Place, layout: Layout, backend: str) -> tuple[State]:
    """Each sequence's complete state, and zeros for padding."""
    check_values(place, layout, distinct=False)
    (state,) = _empty_state(place, layout, backend)
    if not state.ssm.numel():
        return (state,)
    if not use_cuda(backend, state.ssm, cuda.refusal, place, layout):
        return (portable.take(place, layout, len(state.ssm)),)
    cuda.move(place, layout, state, into_pool=False)
    return (state,)


@operator("put_delayed", fake=lambda *arguments: None, mutates=("pages", "marks"))
def put(
    place: Place, layout: Layout, angle: Tensor | None, ssm: Tensor, k: Tensor | None, v: Tensor | None, backend: str
) -> None:
    """Mamba-2's state is `ssm` alone."""
    check_values(place, layout)
    if use_cuda(backend, ssm, cuda.refusal, place, layout):
        cuda.move(place, layout, (angle, ssm, k, v), into_pool=True)
    elif ssm.numel():
        portable.put(place, layout, ssm, angle, k, v)


@operator("accept_draft", fake=lambda *arguments: None, mutates=("marks",))
def accept(place: Place, layout: Layout) -> None:
    check_values(place, layout)
    portable.accept(place, layout)
