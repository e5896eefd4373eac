"""Print the relative L2 error of y and of each gradient, against float64 on the same inputs. Needs a GPU."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from harness.cases import Case
from harness.inputs import Arguments, make_arguments
from harness.package import DEVICE, load_package

BASE = Case(B=2, H=8)
NAMED = ("y", "dt", "angles", "adt", "trap")
TOKEN_AXES = {"q": 1, "k": 1, "v": 1, "z": 1, "angles": 1, "adt": 2, "dt": 2, "trap": 2}


def unchanged(arguments: Arguments) -> Arguments:
    return arguments


def dominant_biases(arguments: Arguments) -> Arguments:
    """Biases near 1, values of mean 2, and a state that takes hundreds of tokens to decay."""
    biases = {name: 1 + 0.1 * arguments[name] for name in ("q_bias", "k_bias")}
    return arguments | biases | {"v": arguments["v"] + 2, "adt": 0.05 * arguments["adt"]}


def repeated_token(arguments: Arguments) -> Arguments:
    """The first token at every position, and a state that takes 700 tokens to decay."""
    first = {name: arguments[name].narrow(axis, 0, 1) for name, axis in TOKEN_AXES.items()}
    first["adt"] = torch.full_like(first["adt"], -1 / 700)
    return arguments | {name: x.expand_as(arguments[name]).contiguous() for name, x in first.items()}


CASES: dict[str, tuple[Case, Callable[[Arguments], Arguments]]] = {
    "MIMO, S = 2048": (BASE, unchanged),
    "MIMO, S = 8192": (replace(BASE, S=8192), unchanged),
    "SISO, S = 2048": (replace(BASE, R=1), unchanged),
    "SISO, S = 8192": (replace(BASE, R=1, S=8192), unchanged),
    "MIMO, S = 2048, float16": (replace(BASE, dtype="float16"), unchanged),
    "MIMO, S = 2048, float32": (replace(BASE, dtype="float32"), unchanged),
    "MIMO, S = 2048, the norm and dominant biases": (replace(BASE, norm=True), dominant_biases),
    "SISO, one token 8,192 times": (replace(BASE, R=1, S=8192), repeated_token),
}


def results(arguments: Arguments, dy: torch.Tensor, backend: str, wide: bool) -> dict[str, torch.Tensor]:
    """y and the gradients, the latter under their inputs' names."""
    leaves = {
        name: (x.double() if wide else x).detach().requires_grad_()
        for name, x in arguments.items()
        if isinstance(x, torch.Tensor)
    }
    y = load_package().forward(**arguments | leaves, backend=backend)
    gradients = torch.autograd.grad(y, list(leaves.values()), dy.to(y.dtype))
    return {"y": y.detach()} | dict(zip(leaves, gradients, strict=True))


def percent(error: float) -> str:
    return f"{100 * error:#.2g}%"


def main() -> None:
    print(f"| {torch.cuda.get_device_name()} | {' | '.join(NAMED)} | worst other gradient |")
    torch.manual_seed(0)
    for title, (case, change) in CASES.items():
        arguments = change(make_arguments(case, DEVICE))
        run = functools.partial(results, arguments, torch.randn_like(arguments["v"]))
        got, want = run("cuda", wide=False), run("portable", wide=True)
        errors = {name: ((got[name].double() - x).norm() / x.norm()).item() for name, x in want.items()}
        named = [percent(errors.pop(name)) for name in NAMED]
        worst = max(errors, key=errors.__getitem__)
        print(f"| {title} | {' | '.join(named)} | {percent(errors[worst])} (`{worst}`) |")


if __name__ == "__main__":
    main()
