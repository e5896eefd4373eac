"""Strides and offsets change no bit of the result. Whatever surrounds an input is NaN."""

import math
from dataclasses import replace

import pytest
import torch

from harness import (
    BFLOAT16,
    DEVICE,
    PACKED,
    SCALARS,
    STATEFUL,
    Case,
    assert_close,
    assert_same_bits,
    draw,
    keywords,
    needs_gpu,
    outputs,
    padded_axes,
    reversed_axes,
    run,
    token_axis,
    truth,
)

CASES = [replace(STATEFUL, G=2, norm=True), replace(PACKED, R=1, rotary="interleaved")]


def slice_from_rows(rows, tensors, start):
    """Copy (B, S, ...) tensors side by side into `rows`, from column `start`, and return their views."""
    views = {}
    for name, x in tensors.items():
        width = math.prod(x.shape[2:])
        views[name] = rows[..., start : start + width].unflatten(-1, x.shape[2:]).copy_(x)
        start += width
    return views


@pytest.mark.parametrize("case", CASES, ids=["dense", "packed"])
@pytest.mark.parametrize(
    "start, spare",
    [
        pytest.param(8, 8, marks=pytest.mark.kernels_ci),
        (0, 4),
        pytest.param(0, 1, marks=pytest.mark.kernels_ci),
        (3, 5),
    ],
    ids=["aligned", "width-4-mod-8", "odd-width", "odd-start"],
)
def test_slices_of_one_projection(start, spare, case, target):
    problem = draw(case, target.dtype)
    problem = problem.with_inputs({name: problem.inputs[name].to(target.dtype) for name in ("angles", "trap")})
    tensors = {name: problem.inputs[name] for name in ("z", "v", "k", "q", "angles")}
    tensors["trap"] = problem.inputs["trap"].mT
    B, S = tensors["v"].shape[:2]
    width = -(-sum(x[0, 0].numel() for x in tensors.values()) // 8) * 8
    rows = torch.full((B, S + 2, start + width + spare), math.nan, dtype=target.dtype, device=DEVICE)
    views = slice_from_rows(rows[:, 1:-1], tensors, start)
    views["trap"] = views["trap"].mT
    assert_same_bits(run(target, problem.with_inputs(views)), run(target, problem))


def offset_by_one(x):
    return x.new_full((x.numel() + 2,), math.nan)[1:-1].view(x.shape).copy_(x)


def every_other(x):
    return x.new_full((*x.shape, 2), math.nan)[..., 0].copy_(x)


@pytest.mark.parametrize("case", CASES, ids=["dense", "packed"])
@pytest.mark.parametrize("relayout", [offset_by_one, reversed_axes, every_other, padded_axes])
def test_every_tensor_in_another_layout(relayout, case, target):
    problem = draw(case, target.dtype)
    assert_same_bits(run(target, problem.map(lambda _, x: relayout(x))), run(target, problem))


def test_transposed_scalars(target):
    problem = draw(STATEFUL, target.dtype)
    transposed = {name: problem.inputs[name].mT.contiguous().mT for name in SCALARS}
    assert_same_bits(run(target, problem.with_inputs(transposed)), run(target, problem))


@pytest.mark.kernels_ci
def test_angles_shared_by_the_heads(target):
    problem = draw(STATEFUL, target.dtype)
    shared = problem.inputs["angles"][:, :, :1].contiguous().expand_as(problem.inputs["angles"])
    got = run(target, problem.with_inputs({"angles": shared}))
    assert_same_bits(got, run(target, problem.with_inputs({"angles": shared.contiguous()})))


def test_every_tensor_broadcast_along_its_first_axis(target):
    problem = draw(replace(STATEFUL, norm=True), target.dtype).map(lambda _, x: x[:1].expand_as(x))
    assert_same_bits(run(target, problem), run(target, problem.map(lambda _, x: x.contiguous())))


def test_gradient_of_a_sum(target):
    problem = draw(STATEFUL, target.dtype)
    leaves = {name: x.clone().requires_grad_() for name, x in problem.inputs.items()}
    y, state = target.forward(**keywords(problem.with_inputs(leaves)))
    sum(x.sum() for x in (y, *state)).backward()
    ones = {name: torch.ones_like(x) for name, x in problem.cotangents.items()}
    want = run(target, replace(problem, cotangents=ones))
    assert_same_bits(want, {f"grad.{name}": x.grad for name, x in leaves.items()})


def test_strided_int64_offsets(target):
    problem = draw(PACKED, target.dtype)
    strided = problem.options["cu_seqlens"].long().repeat_interleave(2)[::2]
    assert_same_bits(run(target, problem.with_options(cu_seqlens=strided)), run(target, problem))


@needs_gpu
def test_offsets_past_2_to_the_31():
    """The last of four rows, sliced from 11 GB. One test serves both backends, so that one worker holds that."""
    B, S, H, width = 4, 40960, 4, 35072
    alone = draw(Case(B=1, S=S, H=H, P=64, N=128, R=2, Na=32), torch.bfloat16)
    want = truth(alone)
    rows = torch.zeros(B, S, width, dtype=torch.bfloat16, device=DEVICE)

    def last_row_only(x):
        return torch.cat((torch.zeros_like(x).expand(B - 1, *x.shape[1:]), x))

    batch = alone.map(lambda name, x: x if token_axis(name) is None else last_row_only(x))
    batch = batch.with_inputs(slice_from_rows(rows, {name: batch.inputs[name] for name in "zvkq"}, 0))
    for backend in (BFLOAT16.backend, "portable"):
        got = run(BFLOAT16._replace(backend=backend), batch)
        assert_close({name: x if token_axis(name) is None else x[-1:] for name, x in got.items()}, want, torch.bfloat16)

    # With the heads repeated until they fill the rows, y itself has more than 2³¹ elements.
    copies, wide = 64, {}
    for name, x in batch.inputs.items():
        axis = {"v": 2, "z": 2, "angles": 2, "adt": 1, "dt": 1, "trap": 1}.get(name, 0)
        wide[name] = x.clone() if name in ("q", "k") else torch.cat([x] * copies, dim=axis)
    wide |= slice_from_rows(rows, {name: wide.pop(name) for name in "zvkq"}, 0)
    y = outputs(BFLOAT16.forward, batch.with_inputs(wide))["y"]
    assert_close({"y": y[-1:, :, -H:]}, {"y": want["y"]}, torch.bfloat16)


@pytest.mark.parametrize("axis", [0, 1, 2, 3], ids=["batch", "token", "rank", "group"])
def test_keys_and_values_broadcast_along_an_axis(axis, target):
    problem = draw(replace(STATEFUL, G=2), target.dtype)
    views = {name: problem.inputs[name] for name in ("q", "k", "v", "z") if axis < problem.inputs[name].dim() - 1}
    views = {name: x.narrow(axis, 0, 1).expand_as(x) for name, x in views.items()}
    copies = {name: x.contiguous() for name, x in views.items()}
    assert_same_bits(run(target, problem.with_inputs(views)), run(target, problem.with_inputs(copies)))
