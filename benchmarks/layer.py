"""Split a training step of the layer into the scan, the two projections and all the rest. Needs a GPU."""

import argparse

import torch

from harness import meters, parts
from harness.package import DEVICE, load_package

D_MODEL, B, S = 2048, 4, 2048


def measure(is_mimo: bool, compiled: bool, show_kernels: bool) -> None:
    layer = load_package().Mamba3(D_MODEL, is_mimo=is_mimo, backend="cuda", device=DEVICE, dtype=torch.bfloat16)
    run = torch.compile(layer, fullgraph=True) if compiled else layer
    u, dy = torch.randn(2, B, S, D_MODEL, device=DEVICE, dtype=torch.bfloat16)
    leaves = [u.requires_grad_(), *layer.parameters()]

    def step() -> object:
        return torch.autograd.grad(run(u), leaves, dy)

    step()
    kernels = meters.kernel_ms(step, DEVICE)
    times = " | ".join(f"{ms:.2f}" for ms in parts.by_part(kernels))
    label = f"{'MIMO' if is_mimo else 'SISO'}, {'compiled' if compiled else 'eager'}"
    print(f"| {label} | {meters.eager_ms(step, DEVICE):.2f} | {times} |")
    for name, ms in kernels.items() if show_kernels and compiled else ():
        print(f"    {ms:.3f} {parts.part_of(name):8} {name[:100]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", action="store_true", help="list each GPU kernel of the compiled steps")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}; d_model {D_MODEL}, B = {B}, S = {S}, bfloat16; times in ms")
    print("| layer | step | projections | scan | rest |")
    for is_mimo in (True, False):
        for compiled in (True, False):
            measure(is_mimo, compiled, options.kernels)


if __name__ == "__main__":
    main()
