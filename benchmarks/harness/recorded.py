"""Figures that this run does not measure: what `mamba_ssm` reached on one card."""

from typing import NamedTuple

from .cases import SUITES, Case

CARD = "NVIDIA H100 80GB HBM3"
PEER_SOURCE = f"state-spaces/mamba at e9594ce on an {CARD}"


class Figures(NamedTuple):
    forward_ms: float
    both_ms: float
    peak_mib: float


_ROWS = {
    "headline": Figures(1.06, 8.45, 2015),
    "mimo-wide": Figures(2.02, 16.6, 3997),
    "mimo-single": Figures(0.86, 4.59, 252),
    "mimo-long": Figures(7.50, 36.8, 2014),
    "mimo-packed": Figures(1.74, 12.4, 2035),
    "siso": Figures(0.76, 2.24, 1120),
    "siso-long": Figures(3.38, 7.18, 1120),
    "mamba2": Figures(0.60, 2.67, 570),
    "mamba2-long": Figures(0.36, 1.54, 295),
}

PEER: dict[Case, Figures] = {SUITES["baselines"][name]: peer for name, peer in _ROWS.items()}

# train.py's step by row, size, B and S: its time in ms, and its peak memory in GiB.
PEER_STEPS = {("peer-siso", "1.5B", 4, 2048): (210.0, 36.6), ("peer-mimo", "1.5B", 4, 2048): (356.0, 27.6)}
