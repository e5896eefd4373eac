"""Strides, neighbours in memory, and sizes past the limits of 32-bit offsets and of a grid."""

import math

import pytest
import torch

from harness import DEVICE, assert_close, assert_same_bits, needs_gpu, reversed_axes
from ssd_recurrence import draw_scan, with_gradients
from stage_chains import (
    DIFFERENTIABLE,
    check_scan,
    check_stage,
    draw_packed,
    draw_stages,
    interpreter_only,
    scan,
    serve,
    ssd,
)


def among_nans(x):
    """The same values, one element into rows of odd width."""
    rows = x.new_full((*x.shape[:-1], x.shape[-1] + 3), math.nan)
    return rows[..., 1:-2].copy_(x)


LAYOUTS = pytest.mark.parametrize("layout", [among_nans, pytest.param(reversed_axes, marks=interpreter_only)])


@LAYOUTS
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_differentiable_stages(form, name, layout):
    check_stage(name, {key: layout(x) for key, x in draw_stages(torch.bfloat16, batch=2, S=20, L=16).items()})


@LAYOUTS
def test_serving_stages(form, layout):
    inputs = draw_packed(torch.bfloat16, [5, 70, 9], H=2, G=1)
    moved = {name: layout(x) if x.is_floating_point() else x for name, x in inputs.items()}
    assert_close({"finals": serve(**moved)}, {"finals": serve(**inputs)}, torch.bfloat16)


def test_stride_0_inputs_and_gradients(form):
    inputs = draw_scan(torch.bfloat16, batch=1, S=20, H=2, G=1)
    inputs["D"] = inputs["D"][:, :1].expand(2, 32)

    def gradients(dense):
        leaves = {name: (x.contiguous() if dense else x).detach().requires_grad_() for name, x in inputs.items()}
        results = list(scan(**leaves).values())
        ones = [torch.ones_like(x) if dense else x.new_ones(()).expand_as(x) for x in results]
        grads = torch.autograd.grad(results, list(leaves.values()), ones)
        return {f"grad.{name}": grad for name, grad in zip(leaves, grads, strict=True)}

    assert_close(gradients(dense=False), gradients(dense=True), torch.bfloat16)


@needs_gpu
def test_over_65535_batch_rows():
    check_scan(draw_scan(torch.bfloat16, batch=65600, S=1, H=1, G=1, P=16, N=16), L=16)


@needs_gpu
def test_offsets_past_2_to_the_31():
    """The last batch row is as if alone."""
    batch, S, width = 4, 40960, 35072
    if torch.cuda.mem_get_info()[0] < 2 * batch * S * width + 2**31:
        pytest.skip("needs 14 GB of GPU memory")
    small = draw_scan(torch.bfloat16, batch=batch, S=S, H=2, G=1)
    small["dt"] = small["dt"].bfloat16()
    rows, wide, column = torch.empty(batch, S, width, dtype=torch.bfloat16, device=DEVICE), dict(small), 0
    for name in ("x", "z", "B", "C", "dt"):
        count = small[name][0, 0].numel()
        wide[name] = rows[..., column : column + count].view_as(small[name]).copy_(small[name])
        column += count

    def last_row(inputs):
        stepped = inputs | {"dt": inputs["dt"].float()}
        results = with_gradients(lambda **kw: {name: x[-1] for name, x in scan(**kw).items()}, stepped)
        results = {name: x[-1] if name.startswith("grad.") else x for name, x in results.items()}
        results["sums"] = ssd._chunk_cumsum_fwd(inputs["dt"], inputs["A"], 64)[0][-1]
        return results

    alone = {name: x if name in ("A", "D") else x[-1:] for name, x in small.items()}
    got, want = last_row(wide), last_row(alone)
    assert_close(got, want, torch.bfloat16, limit=1e-3)

    # As one packed row, the tokens themselves lie past 2³¹ elements.
    def packed(inputs):
        cu_seqlens = torch.arange(batch + 1, dtype=torch.int32, device=DEVICE) * S
        seq_idx = torch.arange(batch * S, dtype=torch.int32, device=DEVICE)[None] // S
        x, dt, B = (inputs[name].flatten(0, 1)[None] for name in ("x", "dt", "B"))
        return {"finals": serve(x, dt, inputs["A"], B, cu_seqlens, seq_idx)}

    assert_same_bits(packed(wide), packed(small))
