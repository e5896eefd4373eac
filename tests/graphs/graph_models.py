"""The operators and the small model that the tests capture."""

import torch
from torch import Tensor, nn

from harness import DEVICE


@torch.library.custom_op("graph_tests::shift", mutates_args=())
def shift(x: Tensor) -> Tensor:
    shift.runs += 1
    return x + 1


shift.runs = 0
shift.register_fake(torch.empty_like)
shift.register_autograd(lambda ctx, dy: dy)


@torch.library.custom_op("graph_tests::accumulate", mutates_args=["total"])
def accumulate(total: Tensor, x: Tensor) -> None:
    total += x


# Unlike custom_op, this way of defining an operator does not bump the version of what it writes.
torch.library.define("graph_tests::add_quietly", "(Tensor(a!) total, Tensor x) -> ()")
torch.library.register_fake("graph_tests::add_quietly", lambda total, x: None)
add_quietly = torch.ops.graph_tests.add_quietly


@torch.library.impl("graph_tests::add_quietly", "default")
def _(total, x):
    total.data.add_(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8, device=DEVICE), nn.Linear(8, 8, device=DEVICE)
        self.gain = 1.5

    def forward(self, x):
        return self.last(shift(self.first(x).relu())) * (self.gain if self.training else 3)


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def zeros(*shape):
    return torch.zeros(shape, device=DEVICE)


def counts(manager):
    return manager.tensor_entry_count, manager.graph_count


def assert_like_eager(model, x):
    """Twice, with other values the second time, so that one of the calls is a replay."""
    for values in (x, x.flip(0) * 2):
        torch.testing.assert_close(model(values), Model.forward(model, values))
