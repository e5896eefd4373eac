"""Figures that this run does not measure: what `mamba_ssm` reached, and what we require, on one card."""

from typing import NamedTuple

from .cases import SUITES, Case

CARD = "NVIDIA H100 80GB HBM3"
PEER_SOURCE = f"state-spaces/mamba at e9594ce on an {CARD}"


class Figures(NamedTuple):
    forward_ms: float
    both_ms: float
    peak_mib: float


_ROWS = {  # name: (peer, required)
    "headline": (Figures(1.06, 8.45, 2015), Figures(0.70, 3.4, 800)),
    "mimo-wide": (Figures(2.02, 16.6, 3997), Figures(1.35, 6.6, 1600)),
    "mimo-single": (Figures(0.86, 4.59, 252), Figures(0.21, 0.9, 126)),
    "mimo-long": (Figures(7.50, 36.8, 2014), Figures(1.10, 4.6, 800)),
    "mimo-packed": (Figures(1.74, 12.4, 2035), Figures(0.87, 4.1, 800)),
    "siso": (Figures(0.76, 2.24, 1120), Figures(0.34, 1.3, 560)),
    "siso-long": (Figures(3.38, 7.18, 1120), Figures(0.56, 1.8, 560)),
    "mamba2": (Figures(0.60, 2.67, 570), Figures(0.46, 2.2, 570)),
    "mamba2-long": (Figures(0.36, 1.54, 295), Figures(0.32, 1.3, 295)),
}

PEER: dict[Case, Figures] = {SUITES["baselines"][name]: peer for name, (peer, _) in _ROWS.items()}
REQUIRED: dict[Case, Figures] = {SUITES["baselines"][name]: required for name, (_, required) in _ROWS.items()}
