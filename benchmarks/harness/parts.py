"""Which part of a model a GPU kernel belongs to, by its name."""

import re

PARTS = ("products", "scan", "rest")  # "scan" is the mixing along the sequence, and so a Transformer's attention

_SMALL = re.compile("add_norm|swiglu|scan_inputs|cross_entropy|scale_kernel")
_MIXING = re.compile("mamba3|_ssd_|chunk_|flash|fmha|sdpa", re.IGNORECASE)
_PRODUCTS = re.compile("gemm|nvjet|cutlass|cublas", re.IGNORECASE)


def part_of(kernel: str) -> str:
    if _SMALL.search(kernel) or kernel.startswith("triton_"):  # Inductor names a kernel after its neighbours
        return "rest"
    return "scan" if _MIXING.search(kernel) else "products" if _PRODUCTS.search(kernel) else "rest"


def by_part(kernel_ms: dict[str, float]) -> list[float]:
    return [sum(ms for name, ms in kernel_ms.items() if part_of(name) == part) for part in PARTS]
