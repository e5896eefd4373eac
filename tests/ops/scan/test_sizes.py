from dataclasses import replace
from itertools import product

import pytest
import torch

from harness import (
    BFLOAT16,
    FIELDS,
    FLOAT32,
    GPU,
    STATEFUL,
    TARGETS,
    Case,
    assert_close,
    assert_same_bits,
    check,
    draw,
    run,
    truth,
)


def compiled_cases():
    """Each compiled size twice. The second case has every option that the first lacks."""
    for (r, R), (p, P), (n, N) in product(enumerate((1, 2, 4)), enumerate((32, 64, 128)), enumerate((32, 64, 128))):
        for flip in (0, 1):
            i = 9 * r + 3 * p + n
            interleaved, gate, skip, norm, initial, final, packed = (
                (bits + flip) % 2 == 1 for bits in (i, i // 2, i // 3, i // 4, i // 5, i // 7, r + p // 2 + n // 2)
            )
            case = Case(
                S=83,
                G=(1, 2, 4)[(r + p + n + flip) % 3],
                P=P,
                N=N,
                R=R,
                Na=(N // 2, 1, N // 4, 7, N // 2 - 1, 12)[(2 * r + p + 3 * flip) % 6],
                rotary="interleaved" if interleaved else "half",
                mimo=(i + flip) % 5 != 0,
                gate=gate,
                skip=skip,
                norm=norm,
                initial=initial,
                final=final,
                lengths=(70, 9, 47) if packed else None,
                seed=i,
            )
            # A GPU has every case in each dtype; a CPU, where sizes select no code, takes them in turn.
            for target in TARGETS if GPU else [TARGETS[(i + flip) % 2]]:
                ci = target == (BFLOAT16, TARGETS[1])[flip] and (i + flip) % 2 == 0
                yield pytest.param(case, target, id=f"{case}-{target}", marks=[pytest.mark.kernels_ci] * ci)


@pytest.mark.parametrize(("case", "target"), list(compiled_cases()))
def test_compiled_sizes(case, target):
    check(target, case)


@pytest.mark.filterwarnings("ignore:mamba3 falls back")
@pytest.mark.parametrize(
    "size",
    [
        *({"P": P} for P in (16, 48, 80, 256)),
        *({"N": N, "Na": Na} for N, Na in ((16, 8), (96, 24), (96, 48), (256, 1), (256, 128))),
        *({"R": R} for R in (3, 6, 8, 9)),
        {"P": 48, "N": 96, "R": 3, "Na": 47, "rotary": "interleaved"},
        {"P": 5, "N": 6, "R": 1, "Na": 2},
        {"Na": 0},
    ],
    ids=lambda size: str(Case(**size)),
)
def test_other_sizes_run_on_some_backend(size, target):
    check(target._replace(backend="auto") if target.backend == "cuda" else target, replace(STATEFUL, norm=True, **size))


@pytest.mark.parametrize("R", [1, 4])
@pytest.mark.parametrize("S", [1, 2, 15, 17, 50, 255, 257])
def test_lengths(S, R, target):
    case = Case(B=8 if S < 15 else 2, S=S, R=R)
    stateful = draw(replace(case, initial=True, final=True), target.dtype)
    check(target, stateful)
    # A lone token has no past to decay or to turn against, so the gradients of adt and angles vanish.
    check(target, case, ordinary=stateful if S == 1 else None)


@pytest.mark.parametrize("H, G", [(1, 1), (3, 1), (3, 3), (6, 1), (6, 2), (6, 6), (33, 1), (34, 2)])
def test_heads_and_groups(H, G, target):
    check(target, replace(STATEFUL, H=H, G=G, P=32))


def test_more_heads_than_the_card_has_multiprocessors(target):
    check(target, replace(STATEFUL, B=7, H=19, S=300 if GPU else 20, P=32, N=32))


@pytest.mark.kernels_ci
@pytest.mark.parametrize("size", [{"B": 0}, {"S": 0}, {"lengths": (0, 0, 0)}], ids=["B", "S", "packed"])
def test_no_tokens(size, target):
    problem = draw(replace(STATEFUL, **size), target.dtype)
    want = {"y": problem.inputs["v"]} | {f"grad.{name}": torch.zeros_like(x) for name, x in problem.inputs.items()}
    for name in FIELDS:
        want[f"state.{name}"] = problem.inputs[f"initial.{name}"]
        want[f"grad.initial.{name}"] = problem.cotangents[f"state.{name}"]
    assert_same_bits(run(target, problem), want)

    fresh = run(target, draw(Case(final=True, **size), target.dtype))
    assert_same_bits(fresh, {f"state.{name}": torch.zeros_like(want[f"state.{name}"]) for name in FIELDS})


@pytest.mark.parametrize("target", [BFLOAT16, FLOAT32], ids=str)
def test_more_than_65535_pairs_of_sequence_and_head(target):
    lengths = tuple(1 + i % 5 for i in range(2050))
    sizes = {"P": 32, "N": 32, "R": 2, "Na": 8} if GPU else {"P": 4, "N": 4, "R": 2, "Na": 2}
    check(target, replace(STATEFUL, lengths=lengths, H=32, **sizes))


@pytest.mark.parametrize("P", [64, 128])
def test_chunk_size_is_a_hint(P, target):
    problem = draw(replace(STATEFUL, B=1, S=150, P=P, N=128, Na=64), target.dtype)
    want = truth(problem)
    for chunk_size in (1, 7, 16, 32, 64, 1000, 2**70):
        assert_close(run(target, problem.with_options(chunk_size=chunk_size)), want, target.dtype)
