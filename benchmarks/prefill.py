"""What `forward`'s options for serving cost: a returned state, a pool, and batch invariance. Needs a GPU."""

import functools
from typing import Any

import torch

from harness import meters
from harness.cases import SUITES, Case
from harness.inputs import make_arguments
from harness.package import DEVICE, load_package

ROWS = ("headline", "mimo-single", "mimo-long", "mimo-packed", "siso", "siso-long")


def variants(case: Case) -> dict[str, dict[str, Any]]:
    sequences = case.sequences or case.B
    pool = load_package().State.zeros(2 * sequences, **case.state_sizes, dtype=torch.bfloat16, device=DEVICE)
    slots = torch.randperm(2 * sequences, device=DEVICE)[:sequences]
    return {
        "plain": {},
        "return_state": {"return_state": True},
        "in place in a pool": {"initial_state": pool, "out_state": pool, "state_indices": slots},
        "batch_invariant": {"batch_invariant": True},
    }


def main() -> None:
    torch.set_grad_enabled(False)
    print(f"{torch.cuda.get_device_name()}; forward, in ms")
    for row in ROWS:
        case = SUITES["baselines"][row]
        arguments, times = make_arguments(case, DEVICE), {}
        for name, options in variants(case).items():
            call = functools.partial(load_package().forward, **arguments, **options, backend="cuda")
            call()
            times[name] = meters.graph_ms(call, DEVICE)
        if row == ROWS[0]:
            print(f"| case | {' | '.join(times)} |")
        print(f"| {row} | {' | '.join(f'{ms:.3f}' for ms in times.values())} |")


if __name__ == "__main__":
    main()
