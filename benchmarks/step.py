"""Time `step` beside a bare in-place pass over its state, and measure a bfloat16 state's drift. Needs a GPU."""

import functools
from typing import Any

import torch

from harness import meters
from harness.cases import Case
from harness.inputs import make_arguments
from harness.package import DEVICE, load_package

SSM_DTYPES = (torch.float32, torch.bfloat16)


def token(arguments: dict[str, Any], t: int) -> dict[str, Any]:
    """One token's share of `forward`'s arguments."""
    axes = dict.fromkeys(("q", "k", "v", "z", "angles"), 1) | dict.fromkeys(("adt", "dt", "trap"), 2)
    return arguments | {name: arguments[name].select(axis, t) for name, axis in axes.items()}


def zeros(case: Case, ssm_dtype: torch.dtype) -> Any:
    return load_package().State.zeros(
        case.B, **case.state_sizes, dtype=torch.bfloat16, ssm_dtype=ssm_dtype, device=DEVICE
    )


def print_time(case: Case, ssm_dtype: torch.dtype) -> None:
    state = zeros(case, ssm_dtype)
    state.ssm.normal_()
    step = functools.partial(load_package().step, **token(make_arguments(case, DEVICE), 0), state=state, backend="cuda")
    step()
    ours, bare = meters.graph_ms(step, DEVICE), meters.graph_ms(state.ssm.neg_, DEVICE)
    print(f"| {case.R} | {ssm_dtype} | {ours:.3f} | {bare:.3f} |")


def print_update_time(dtype: torch.dtype) -> None:
    """Mamba-2's step, with one dt, A and D a head."""
    B, H, P, N = 128, 64, 64, 128
    state, keys = torch.randn(B, H, P, N, dtype=dtype, device=DEVICE), torch.randn(2, B, 1, N, device=DEVICE).bfloat16()
    x, dt = torch.randn(B, H, P, device=DEVICE).bfloat16(), torch.randn(B, H, 1, device=DEVICE).expand(B, H, P)
    A, D = torch.rand(H, 1, 1, device=DEVICE).neg().expand(H, P, N), torch.randn(H, 1, device=DEVICE).expand(H, P)
    update = functools.partial(
        load_package().ssd.selective_state_update, state, x, dt, A, *keys, D, None, D, True, backend="cuda"
    )
    update()
    ours, bare = meters.graph_ms(update, DEVICE), meters.graph_ms(state.neg_, DEVICE)
    print(f"| Mamba-2 | {dtype} | {ours:.3f} | {bare:.3f} | |")


def print_drift() -> None:
    case = Case(B=2, S=4096, H=4)
    arguments = make_arguments(case, DEVICE)
    arguments["adt"] = -1e-3 * (0.5 + torch.rand_like(arguments["adt"]))
    wide = {name: x.double() if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}
    want, final = load_package().forward(**wide, return_state=True, backend="portable")
    for ssm_dtype in SSM_DTYPES:
        state = zeros(case, ssm_dtype)
        ys = [load_package().step(**token(arguments, t), state=state, backend="cuda") for t in range(case.S)]
        pairs = {"the last 64 y": (torch.stack(ys[-64:], dim=1), want[:, -64:]), "ssm": (state.ssm, final.ssm)}
        errors = (f"{name} {((got - x).norm() / x.norm()).item():.2%}" for name, (got, x) in pairs.items())
        print(f"After {case.S} steps with decays near 0.999, ssm in {ssm_dtype}: {', '.join(errors)}")


def main() -> None:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}; B = 128, H = 64, P = 64, N = 128\n| R | ssm | ms | bare pass |")
    for R in (1, 4):
        for ssm_dtype in SSM_DTYPES:
            print_time(Case(B=128, S=1, H=64, R=R), ssm_dtype)
    for ssm_dtype in SSM_DTYPES:
        print_update_time(ssm_dtype)
    print_drift()


if __name__ == "__main__":
    main()
