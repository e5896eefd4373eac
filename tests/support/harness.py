"""Random problems, their float64 truth, and the one comparison that every test uses.

Results are flat dictionaries: `y`, `state.<field>`, and `grad.<input>`, where the initial state's fields are the
inputs `initial.<field>`.
"""

import math
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import kernels
import pytest
import torch

mamba3 = kernels.get_kernel("org/mamba3", version=1)

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")

FIELDS = mamba3.State._fields
SCALARS = ("adt", "dt", "trap")  # (B, H, S)
PER_TOKEN = ("q", "k", "v", "z", "angles", *SCALARS)
# The token-by-token reference is the truth up to this length. Past it the portable backend in float64 is, which
# test_portable.py holds to the reference.
REFERENCE_TOKENS = 20


class Target(NamedTuple):
    backend: str
    dtype: torch.dtype

    def __str__(self):
        return f"{self.backend}-{str(self.dtype).removeprefix('torch.')}"

    @property
    def forward(self):
        return partial(mamba3.forward, backend=self.backend)


# With a GPU these ask for "cuda" by name, so a build without its kernels fails.
BFLOAT16 = Target("cuda" if GPU else "portable", torch.bfloat16)
FLOAT16 = Target("cuda" if GPU else "portable", torch.float16)
FLOAT32 = Target("cuda" if GPU else "portable", torch.float32)
FLOAT64 = Target("portable", torch.float64)
ALL_TARGETS = [BFLOAT16, FLOAT16, FLOAT32]
# The portable backend treats both 16-bit dtypes alike, so on a CPU one of them stands for the two.
TARGETS = ALL_TARGETS if GPU else [BFLOAT16, FLOAT32]


@dataclass(frozen=True)
class Case:
    B: int = 2
    S: int = 50
    H: int = 4
    G: int = 1
    P: int = 64
    N: int = 64
    R: int = 4
    Na: int = 16
    rotary: str = "half"
    mimo: bool = True  # mimo_v, mimo_o and mimo_z are given
    gate: bool = True
    skip: bool = True
    norm: bool = False
    initial: bool = False
    final: bool = False
    lengths: tuple | None = None  # packed, in place of B and S
    decay: float = 1.0  # A is uniform in (−decay, 0)
    seed: int = 0

    def __str__(self):
        changed = {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}
        if self.lengths:
            changed["lengths"] = "+".join(map(str, self.lengths)) if len(self.lengths) < 9 else len(self.lengths)
        return ",".join(name if value is True else f"{name}={value}" for name, value in changed.items()) or "plain"


STATEFUL = Case(initial=True, final=True)
PACKED = replace(STATEFUL, lengths=(5, 70, 0, 33))


@dataclass(frozen=True)
class Problem:
    inputs: dict  # the floating tensors
    cotangents: dict  # the gradients fed back, by the name of the result
    options: dict = field(default_factory=dict)

    def with_inputs(self, changed):
        return replace(self, inputs=self.inputs | changed)

    def with_options(self, **changed):
        return replace(self, options=self.options | changed)

    def map(self, function):
        """Apply function(name, tensor) to the inputs and the cotangents."""
        inputs, cotangents = (
            {name: function(name, x) for name, x in d.items()} for d in (self.inputs, self.cotangents)
        )
        return replace(self, inputs=inputs, cotangents=cotangents)


def offsets(lengths, dtype=torch.int32):
    return torch.tensor([0, *accumulate(lengths)], dtype=dtype, device=DEVICE)


def draw(case, dtype, source="cpu"):
    """dt = softplus(randn − 2), A and the initial angle uniform, the rest standard normal.

    The numbers are drawn on `source`: the CPU gives the same ones on every machine, and a GPU gives many quickly.
    """
    generator = torch.Generator(source).manual_seed(case.seed)
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    H, G, P, N, R, Na = case.H, case.G, case.P, case.N, case.R, case.Na
    B, S, n = (case.B, case.S, case.B) if case.lengths is None else (1, sum(case.lengths), len(case.lengths))

    def normal(*shape, dtype=wide):
        return torch.randn(shape, generator=generator, device=source).to(dtype).to(DEVICE)

    def uniform(*shape):
        return torch.rand(shape, generator=generator, device=source).to(wide).to(DEVICE)

    def state(prefix, angle):
        return {
            f"{prefix}.angle": angle,
            f"{prefix}.ssm": normal(n, H, P, N),
            f"{prefix}.k": normal(n, R, H, N, dtype=dtype),
            f"{prefix}.v": normal(n, H, P, dtype=dtype),
        }

    dt = torch.nn.functional.softplus(normal(B, H, S) - 2)
    inputs = {
        "q": normal(B, S, R, G, N, dtype=dtype),
        "k": normal(B, S, R, G, N, dtype=dtype),
        "v": normal(B, S, H, P, dtype=dtype),
        "q_bias": normal(H, R, N),
        "k_bias": normal(H, R, N),
        "angles": normal(B, S, H, Na),
        "adt": -case.decay * uniform(B, H, S) * dt,
        "dt": dt,
        "trap": normal(B, H, S),
    }
    cotangents = {"y": normal(B, S, H, P, dtype=dtype)}
    if case.mimo:
        inputs |= {"mimo_v": normal(H, R, P), "mimo_o": normal(H, R, P)}
    if case.gate:
        inputs["z"] = normal(B, S, H, P, dtype=dtype)
    if case.gate and case.mimo:
        inputs["mimo_z"] = normal(H, R, P)
    if case.skip:
        inputs["D"] = normal(H)
    if case.norm:
        inputs["norm_weight"] = normal(H, P)
    if case.initial:
        inputs |= state("initial", math.tau * uniform(n, H, Na))
    if case.final:
        cotangents |= state("state", normal(n, H, Na))
    options = {"rotary": case.rotary, "return_state": case.final}
    if case.norm and not (R >= 4 and case.mimo and case.initial):
        # While the state has low rank an output can be tiny by chance, and the norm then magnifies the rounding of any
        # precision without bound. The mean of Y² is about N · R, so this eps limits that to a factor of four.
        options["norm_eps"] = N * R / 16
    if case.lengths is not None:
        options["cu_seqlens"] = offsets(case.lengths)
    return Problem(inputs, cotangents, options)


def token_axis(name):
    """Which axis of an input or a result counts tokens; None if it has no such axis."""
    name = name.removeprefix("grad.")
    return 2 if name in SCALARS else 1 if name in (*PER_TOKEN, "y") else None


def tokens(arguments, index):
    """The arguments of `forward`, cut down to the tokens in `index`."""
    axes = {name: token_axis(name) for name in arguments}
    return {
        name: x if axes[name] is None else x[(slice(None),) * axes[name] + (index,)] for name, x in arguments.items()
    }


def reversed_axes(x):
    """The same values, with the axes reversed in memory."""
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def padded_axes(x):
    """The same values, with NaN past the end of each axis."""
    return x.new_full([size + 8 for size in x.shape], math.nan)[tuple(map(slice, x.shape))].copy_(x)


def unaligned(x):
    """The same (B, S, ...) numbers among NaN, in rows that start at every multiple of an element in turn."""
    width = x[0, 0].numel()
    rows = x.new_full((*x.shape[:2], width // 2 * 2 + 5), math.nan)
    return rows[..., 1 : 1 + width].unflatten(-1, x.shape[2:]).copy_(x)


def start(problem):
    """A copy of the initial state."""
    return mamba3.State(*(problem.inputs[f"initial.{name}"].clone() for name in FIELDS))


def keywords(problem):
    """The problem as arguments of `forward`."""
    inputs = dict(problem.inputs)
    if "initial.ssm" in inputs:
        inputs["initial_state"] = mamba3.State(*(inputs.pop(f"initial.{name}") for name in FIELDS))
    return {"mimo_v": None, "mimo_o": None} | inputs | problem.options


def named(result):
    if isinstance(result, torch.Tensor):
        return {"y": result}
    y, state = result
    return {"y": y} | {f"state.{name}": x for name, x in state._asdict().items()}


def outputs(forward, problem):
    return named(forward(**keywords(problem)))


def backpropagate(results, leaves, cotangents, **options):
    """The results, and the gradients that the cotangents of some of them give to the leaves. All are by name."""
    used = [results[name] for name in cotangents]
    grads = torch.autograd.grad(used, list(leaves.values()), list(cotangents.values()), **options)
    results = results | {f"grad.{name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return {name: x.detach() for name, x in results.items()}


def evaluate(forward, problem, wrt=None):
    """The outputs, and the gradients of the inputs named in `wrt` (by default all)."""
    leaves = {name: problem.inputs[name].detach().requires_grad_() for name in wrt or problem.inputs}
    results = outputs(forward, problem.with_inputs(leaves))
    cotangents = {name: x for name, x in problem.cotangents.items() if results[name].requires_grad}
    return backpropagate(results, leaves, cotangents, materialize_grads=True)


@contextmanager
def poisoned():
    """In deterministic mode torch fills what it allocates: floats with NaN, bytes with 0xFF, which reads as NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def run(target, problem, gradients=True):
    # On a GPU that mode also swaps the torch kernels that the portable backend calls, which would hide the real ones.
    with nullcontext() if GPU and target.backend == "portable" else poisoned():
        return (evaluate if gradients else outputs)(target.forward, problem)


def truth(problem, gradients=True):
    short = 0 < problem.inputs["v"].shape[1] <= REFERENCE_TOKENS
    forward = mamba3.reference.forward if short else FLOAT64.forward
    return (evaluate if gradients else outputs)(forward, problem.map(lambda _, x: x.double()))


def floating(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def widened(arguments):
    return {name: x.double() if floating(x) else x for name, x in arguments.items()}


def error(got, want):
    """Relative L2."""
    assert got.shape == want.shape
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def tolerance(name, dtype):
    """The accuracy that the package promises, as a relative L2 error."""
    gradient = name.startswith("grad.")
    if dtype == torch.float64:
        return 1e-11
    if dtype == torch.float32:
        return 1e-4 if gradient else 1e-5
    if name in ("grad.D", "grad.angles", "grad.initial.angle"):  # the last is the first token's angle gradient
        return 0.02
    if dtype == torch.float16 and name == "y":
        return 0.001
    return 0.015 if name == "grad.dt" else 0.01 if gradient else 0.008


def assert_close(got, want, dtype, ordinary=None, limit=None):
    """Every tensor of `want` is matched to `tolerance`, or to `limit`. A failure lists all the errors.

    `ordinary` is the truth of a like problem with ordinary values. Where a tensor vanishes beside its counterpart
    there, the error is taken relative to the counterpart.
    """
    norms = []
    for name, expected in want.items():
        assert got[name].shape == expected.shape, name
        actual, expected = got[name].double(), expected.double()
        if name == "state.angle":  # compared on the circle
            actual, expected = (torch.stack((x.cos(), x.sin())) for x in (actual, expected))
        norms += [x.norm() for x in (actual - expected, expected, expected if ordinary is None else ordinary[name])]

    lines, failed = [], False
    for name, (distance, size, usual) in zip(want, torch.stack(norms).view(-1, 3).tolist(), strict=True):
        vanishes = size < 1e-6 * usual
        size = usual if vanishes else size
        relative = distance / size if size else 0 if distance == 0 else math.inf
        allowed = limit or tolerance(name, dtype)
        bad = not relative <= allowed
        failed |= bad
        lines.append(f"{name:20} {relative:9.2e} of {allowed:7.1e}{' (vanishes)' * vanishes}{'  FAILS' * bad}")
    if failed:
        pytest.fail("relative L2 errors:\n" + "\n".join(lines), pytrace=False)


def assert_same_bits(got, want):
    assert want
    different = {}
    for name, expected in want.items():
        assert (got[name].shape, got[name].dtype) == (expected.shape, expected.dtype), name
        if not torch.equal(got[name], expected):  # NaN equals nothing
            different[name] = error(got[name], expected)
    assert not different, f"relative L2 differences: {different}"


def check(target, problem, ordinary=None):
    """Run a Case or a Problem, forward and backward, and compare everything with float64."""
    if isinstance(problem, Case):
        problem = draw(problem, target.dtype)
    got, want = run(target, problem), truth(problem)
    assert got.keys() == want.keys()
    wide = torch.float64 if target.dtype == torch.float64 else torch.float32
    for name, x in got.items():
        if name.startswith("grad."):
            assert x.dtype == problem.inputs[name.removeprefix("grad.")].dtype, name
        else:
            assert x.dtype == (wide if name in ("state.angle", "state.ssm") else target.dtype), name
            assert x.is_contiguous(), name
    assert_close(got, want, target.dtype, None if ordinary is None else truth(ordinary))
    return got
