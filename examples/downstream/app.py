"""Train a Mamba-3 layer for a few steps, on the commit of the kernels that kernels.lock names.

kernels lock .        # once, and again to upgrade; commit kernels.lock
kernels download .    # optional: fills the cache, for a machine that will be offline
python app.py
"""

import sys
from pathlib import Path

import torch
from kernels import get_locked_kernel


def main() -> None:
    lockfile = Path(__file__).with_name("kernels.lock")
    if not lockfile.is_file():
        sys.exit(f"There is no {lockfile.name} yet: run `kernels lock {lockfile.parent}`.")
    mamba3 = get_locked_kernel("org/mamba3", lockfile=lockfile)
    mamba3.report(B=2, S=64, H=2, N=32, R=1)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = mamba3.Mamba3(d_model=64, d_state=32, device=device)
    optimizer = torch.optim.Adam(layer.parameters(), lr=3e-3)
    x = torch.randn(2, 64, 64, device=device)
    losses = []
    for _ in range(10):
        with torch.autocast(device, torch.bfloat16):
            loss = torch.nn.functional.mse_loss(layer(x)[:, 1:], x[:, :-1])  # recall the token before
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
