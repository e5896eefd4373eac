"""What the property tests share: random layouts and packings, seeded runs, and the comparison with float64.

Hypothesis chooses a call's structure: its sizes, strides, packing and options, the results that the loss reads, and
the inputs that need gradients. A seed chooses the numbers.

The measure is the documented one, a relative L2 error within `harness.tolerance`. That describes many numbers. With one
head the gradient of `D` is a single sum of terms of both signs, and one token's `y` hangs on a single q · k. Either
may be small by chance while its rounding is not, so among thousands of cases some exceed any relative bound. A result
that does is therefore pooled: the same structure is run with new numbers, and the error is taken over all draws so far,
the bad one included, as if they were one tensor. Chance fades within a few draws. A fault of the structure is in every
draw, and fails after `DRAWS` of them. So does a single draw that is off by over √DRAWS tolerances of the usual size.

Some results are zero whatever the numbers, such as the gradient of the angles of a lone token. As in
`harness.assert_close`, their error is taken relative to the same result of an ordinary problem.
"""

import math
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from harness import GPU, tolerance

DRAWS = 64
HALVES = [torch.bfloat16, torch.float16]
SHARDS = 8  # on a GPU, for `pytest -n 8`

shards = pytest.mark.parametrize(
    "backend, shard", [("portable", 0), *(("cuda", i) for i in range(SHARDS if GPU else 1))], indirect=["backend"]
)


def for_all(examples, check, backend, shard, *, gpu, emulator, portable):
    """Calls check(backend, example) as often as the keywords say for this backend. `gpu` is for all shards together."""
    count = portable if backend == "portable" else gpu // SHARDS if GPU else emulator

    @seed(shard)
    @settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking would run each of its failing candidates DRAWS times
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(examples)
    def test(example):
        check(backend, example)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMULATED_PROCESSORS", "132")  # so that the emulator divides the work as an H100 does
        test()


class Layout(NamedTuple):
    """Where a tensor's elements lie. The memory between them holds NaN, or −1 between integers."""

    inner: int = 0  # the axis along which rows run, counted from the last
    step: int = 1  # between the elements of a row
    gap: int = 0  # after each row
    offset: int = 0  # before the first element

    def apply(self, x):
        inner = -1 - self.inner % x.dim()
        x = x.transpose(inner, -1)
        *outer, width = x.shape
        row = width * self.step + self.gap
        memory = x.new_full((self.offset + math.prod(outer) * row,), math.nan if x.is_floating_point() else -1)
        view = memory[self.offset :].view(*outer, row)[..., : width * self.step : self.step].copy_(x)
        return view.transpose(inner, -1)


class Layouts(NamedTuple):
    usual: Layout = Layout()
    special: tuple = ()  # pairs of a name and its layout

    def apply(self, name, x):
        return dict(self.special).get(name, self.usual).apply(x) if isinstance(x, torch.Tensor) else x

    def each(self, tensors):
        return {name: self.apply(name, x) for name, x in tensors.items()}


def layouts(names):
    """Mostly rows that the kernels read in place, on either side of each alignment that they ask for."""
    elements = st.sampled_from([0, 8, 4, 2, 1, 3, 24])
    layout = st.one_of(
        st.just(Layout()),
        st.builds(Layout, st.just(0), st.just(1), elements, elements),
        st.builds(Layout, st.integers(0, 4), st.integers(1, 2), elements, elements),
    )
    special = st.dictionaries(st.sampled_from(names), layout, max_size=4)
    return st.builds(Layouts, layout, special.map(lambda chosen: tuple(chosen.items())))


def lengths(most, least=0):
    """Numbers of tokens: any, very few, or next to the end of a chunk."""
    edges = [n for end in (16, 32, 64, 128, 256) for n in (end - 1, end, end + 1) if least <= n <= most]
    return st.one_of(st.integers(least, most), st.integers(least, least + 3), st.sampled_from(edges))


def packings(most):
    """The lengths of packed sequences, empty ones among them."""
    return st.lists(lengths(most), min_size=1, max_size=6 if GPU else 3).map(tuple)


@st.composite
def divisions(draw, S):
    """The lengths of sequences that are not empty, and have S tokens in all."""
    cuts = sorted({0, S, *draw(st.lists(st.integers(0, S), max_size=5))})
    return tuple(stop - first for first, stop in zip(cuts, cuts[1:], strict=False))


def some(names):
    """All of them, or at least one."""
    names = tuple(names)
    return st.one_of(st.just(names), st.lists(st.sampled_from(names), min_size=1, unique=True).map(tuple))


def widths(multiple, most=128):
    """Half of them are the widths that need no padding."""
    return st.one_of(st.sampled_from([64, 128]), st.integers(1, most // multiple).map(lambda n: n * multiple))


def scan_widths(multiple):
    """Those past 128 are slow to check, and so are rarer."""
    wide = st.just(256) | st.integers(128 // multiple + 1, 256 // multiple).map(lambda n: n * multiple)
    return st.sampled_from([widths(multiple)] * 5 + [wide]).flatmap(lambda chosen: chosen)


SCAN_DTYPES = st.sampled_from([*HALVES, torch.float32])


def with_tail(x, axis, tail, value):
    """x with `tail` more tokens."""
    return x if axis is None else torch.cat((x, x.new_full((*x.shape[:axis], tail, *x.shape[axis + 1 :]), value)), axis)


def without_tail(results, token_axis, tail):
    """The results less their last `tail` tokens, which must be zero."""
    results = dict(results)
    for name, x in results.items():
        if tail and (axis := token_axis(name)) is not None:
            results[name], padding = x.split([x.shape[axis] - tail, tail], axis)
            assert not padding.any(), f"{name} is not zero in the padding"
    return results


def squares(name, got, want):
    """The squared norms of the error and of the truth."""
    assert got.shape == want.shape, name
    got = got.double()
    if name == "state.angle":  # compared on the circle
        got, want = (torch.stack((x.cos(), x.sin())) for x in (got, want))
    return torch.stack((got - want, want)).square().reshape(2, want.numel()).sum(1)


def assert_accurate(trial, dtype, ordinary=None, limits=None):
    """trial(seed) returns the results and their truth, and ordinary(seed) the truth of an ordinary problem.

    A result has the tolerance of `dtype`, or of its own if that has 16 bits. `limits` maps a name to the one whose
    tolerance it has.
    """
    pools, usual, open_names = {}, None, None
    for draw in range(DRAWS):
        got, want = trial(draw)
        names = open_names or list(got)
        measured = torch.stack([squares(name, got[name], want[name]) for name in names]).tolist()
        lines, open_names = [], []
        for name, (error, size) in zip(names, measured, strict=True):
            assert math.isfinite(error), f"{name} is not finite"
            before = pools.get(name, (0, 0))
            error, size = pools[name] = before[0] + error, before[1] + size
            allowed = tolerance((limits or {}).get(name, name), got[name].dtype if got[name].dtype in HALVES else dtype)
            if error <= allowed**2 * size:
                continue
            if ordinary is not None:
                usual = usual or ordinary(0)
                counterpart = (draw + 1) * usual[name].square().sum().item()
                size = counterpart if size < 1e-12 * counterpart else size
            if error > allowed**2 * size:
                open_names.append(name)
                lines.append(f"{name:20} {math.sqrt(error / size) if size else math.inf:9.2e} of {allowed:7.1e}")
        if not open_names:
            return
    raise AssertionError(f"relative L2 errors over {DRAWS} draws:\n" + "\n".join(lines))
