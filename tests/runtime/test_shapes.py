"""The checker of shapes and dtypes: the sizes that it finds, and its messages."""

import re

import pytest
import torch
from torch import ones

from harness import mamba3

checks = mamba3._runtime.checks
SHAPES = checks.Shapes(
    {
        "weight": "C, W",
        "x": "..., C",
        "z": checks.optional("..., C"),
        "D": checks.optional("C | C, W"),
        "tail": checks.optional("W - 1, 1"),
        "slots": checks.optional("C", checks.INTEGERS),
    },
    beside="x",
    where={"W - 1": lambda sizes: sizes["W"] - 1},
    positive=["W"],
)
GOOD = {
    "weight": ones(5, 4),
    "x": ones(2, 3, 5),
    "z": ones(2, 3, 5),
    "D": ones(5, 4),
    "tail": ones(3, 1),
    "slots": None,
}
TRACED = {"fullgraph": True, "dynamic": True, "backend": "eager"}


def test_the_sizes():
    sizes = SHAPES.check(*GOOD.values())
    assert (sizes["..."], sizes["C"], sizes["W"]) == ((2, 3), 5, 4)


def test_a_call_that_passed_excuses_no_other():
    SHAPES.check(*GOOD.values())["W"] = 9
    assert SHAPES.check(*GOOD.values())["W"] == 4
    with pytest.raises(ValueError, match=re.escape("weight of pair must have shape (C, W) = (5, 9)")):
        SHAPES.check(*GOOD.values(), sizes={"W": 9}, owner="pair")
    for error, z in ((TypeError, GOOD["z"].int()), (ValueError, GOOD["z"].to("meta")), (ValueError, GOOD["z"][:1])):
        with pytest.raises(error, match="^z must"):
            SHAPES.check(*(GOOD | {"z": z}).values())


def test_one_trace_serves_every_size(fresh_compiler):
    call = torch.compile(lambda w, x: x * SHAPES.check(w, x, x, w, w[0, 1:, None], None)["W"], **TRACED)
    assert call(ones(5, 4), ones(2, 3, 5))[0, 0, 0] == 4
    with torch.compiler.set_stance("fail_on_recompile"):
        assert call(ones(6, 7), ones(9, 8, 6))[0, 0, 0] == 7


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"weight": None}, TypeError, "weight must be a tensor, got NoneType"),
        ({"x": 1.0}, TypeError, "x must be a tensor, got float"),
        ({"z": ones(5).int()}, TypeError, "z must be bfloat16, float16, float32 or float64, got torch.int32"),
        ({"slots": ones(5)}, TypeError, "slots must be int32 or int64, got torch.float32"),
        ({"weight": ones(5, 4, device="meta")}, ValueError, "weight must be on x's device, cpu, got meta"),
        ({"weight": ones(5)}, ValueError, "weight must have the axes (C, W), got shape (5,)"),
        ({"weight": ones(5, 0)}, ValueError, "weight must have W ≥ 1, got (C, W) = (5, 0)"),
        ({"x": ones(())}, ValueError, "x must have the axes (..., C), got shape ()"),
        ({"x": ones(2, 6)}, ValueError, "x must have shape (..., C) = (2, 5), got (2, 6)"),
        ({"z": ones(3, 5)}, ValueError, "z must have shape (..., C) = (2, 3, 5), got (3, 5)"),
        ({"D": ones(4)}, ValueError, "D must have shape (C,) = (5,) or (C, W) = (5, 4), got (4,)"),
        ({"tail": ones(3)}, ValueError, "tail must have shape (W - 1, 1) = (3, 1), got (3,)"),
        ({"tail": ones(4, 1)}, ValueError, "tail must have shape (W - 1, 1) = (3, 1), got (4, 1)"),
        ({"slots": ones(4).int()}, ValueError, "slots must have shape (C,) = (5,), got (4,)"),
    ],
)
def test_the_messages(change, error, message):
    with pytest.raises(error, match=f"^{re.escape(message)}$"):
        SHAPES.check(*(GOOD | change).values())
