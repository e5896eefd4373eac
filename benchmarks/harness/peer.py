"""`mamba_ssm`'s scans behind the keywords of ours, and its functions that have the names of ours."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from .cases import Case

CHUNK_ROWS = 64  # it recommends chunks of 64 / R tokens


@functools.cache
def namesake(name: str, *modules: str) -> Callable[..., Any] | None:
    """The function of this name in one of the peer's modules. If they cannot be imported it says so, and gives None."""
    try:
        imported = [importlib.import_module(module) for module in modules]
    except ImportError as error:
        print(f"No peer for {name}: {error}", file=sys.stderr)
        return None
    return next(getattr(module, name) for module in imported if hasattr(module, name))


def load_forward(case: Case) -> Callable[..., torch.Tensor]:
    """Raises ImportError if `mamba_ssm`, or the compiler that this case's kernels need, is missing."""
    if case.mamba2:
        from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

        return mamba_chunk_scan_combined

    if case.R == 1:
        from mamba_ssm.ops.triton.mamba3.mamba3_siso_combined import mamba3_siso_combined

        def siso(**a: Any) -> torch.Tensor:
            ranked = {"Q": a["q"].squeeze(2), "K": a["k"].squeeze(2)}
            ranked |= {"Q_bias": a["q_bias"].squeeze(1), "K_bias": a["k_bias"].squeeze(1)}
            return mamba3_siso_combined(**ranked, **_common(case, a))

        return siso

    from mamba_ssm.ops.tilelang.mamba3.mamba3_mimo import mamba3_mimo

    def mimo(**a: Any) -> torch.Tensor:
        ranked = {"Q": a["q"], "K": a["k"], "Q_bias": a["q_bias"], "K_bias": a["k_bias"]}
        ranked |= {"MIMO_V": a["mimo_v"], "MIMO_Z": a["mimo_z"], "MIMO_Out": a["mimo_o"]}
        return mamba3_mimo(**ranked, **_common(case, a), rotary_dim_divisor=case.N // case.Na, dtype=a["v"].dtype)

    return mimo


def _common(case: Case, a: dict[str, Any]) -> dict[str, Any]:
    names = ("V", "ADT", "DT", "Trap", "Angles", "Z")
    tensors = {name: a[name.lower()] for name in names}
    return tensors | {"D": a["D"], "cu_seqlens": a.get("cu_seqlens"), "chunk_size": CHUNK_ROWS // case.R}
