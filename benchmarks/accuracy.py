"""Print the relative L2 error of y and of each gradient, against float64 on the same 16-bit inputs. Needs a GPU."""

import functools
from dataclasses import replace
from typing import Any

import torch

from harness.cases import Case
from harness.inputs import make_arguments
from harness.package import DEVICE, load_package

BASE = Case(B=2, H=8)
CASES = {
    "MIMO, S = 2048": BASE,
    "MIMO, S = 8192": replace(BASE, S=8192),
    "SISO, S = 2048": replace(BASE, R=1),
    "SISO, S = 8192": replace(BASE, R=1, S=8192),
    "MIMO, S = 2048, float16": replace(BASE, dtype="float16"),
}
NAMED = ("y", "dt", "angles", "D")


def results(arguments: dict[str, Any], dy: torch.Tensor, backend: str, wide: bool) -> dict[str, torch.Tensor]:
    """y and the gradients, the latter under their inputs' names."""
    leaves = {
        name: (x.double() if wide else x).detach().requires_grad_()
        for name, x in arguments.items()
        if isinstance(x, torch.Tensor)
    }
    y = load_package().forward(**arguments | leaves, backend=backend)
    gradients = torch.autograd.grad(y, list(leaves.values()), dy.to(y.dtype))
    return {"y": y.detach()} | dict(zip(leaves, gradients, strict=True))


def main() -> None:
    print(f"| {torch.cuda.get_device_name()} | {' | '.join(NAMED)} | worst other gradient |")
    torch.manual_seed(0)
    for title, case in CASES.items():
        arguments = make_arguments(case, DEVICE)
        run = functools.partial(results, arguments, torch.randn_like(arguments["v"]))
        got, want = run("cuda", wide=False), run("portable", wide=True)
        errors = {name: ((got[name].double() - x).norm() / x.norm()).item() for name, x in want.items()}
        named = [f"{errors.pop(name):.2%}" for name in NAMED]
        worst = max(errors, key=errors.__getitem__)
        print(f"| {title} | {' | '.join(named)} | {errors[worst]:.2%} (`{worst}`) |")


if __name__ == "__main__":
    main()
