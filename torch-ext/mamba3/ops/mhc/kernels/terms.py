"""float32 products on bfloat16 tensor cores: a value is a sum of bfloat16 terms, each holding the next 8 bits."""

import torch
import triton
import triton.language as tl

TERMS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}  # that hold each dtype exactly


@triton.jit
def split(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    terms = (x.to(tl.bfloat16),)  # type: tl.tuple
    for k in tl.static_range(1, COUNT):
        x = x.to(tl.float32) - terms[k - 1].to(tl.float32)
        terms += (x.to(tl.bfloat16),)
    return terms


@triton.jit
def product(a: tl.tuple, b: tl.tuple, ORDERS: tl.constexpr) -> tl.tensor:
    """a b to 8 · ORDERS bits, from the smallest products up.

    Tensor cores truncate as they add, so a long sum is the caller's to make, in float32.
    """
    total = tl.zeros((a[0].shape[0], b[0].shape[1]), tl.float32)
    for order in tl.static_range(ORDERS - 1, -1, -1):
        for i in tl.static_range(len(a)):
            if i <= order and order - i < len(b):
                total = tl.dot(a[i], b[order - i], total)
    return total


@triton.jit
def load_terms(pointers: tl.tensor, stride: tl.tensor, mask: tl.tensor) -> tl.tuple:
    terms = ()  # type: tl.tuple
    for _ in tl.static_range(3):
        terms += (tl.load(pointers, mask=mask, other=0.0),)
        pointers += stride
    return terms


@triton.jit
def store_terms(pointers: tl.tensor, stride: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    terms = split(x, 3)
    for k in tl.static_range(3):
        tl.store(pointers, terms[k], mask=mask)
        pointers += stride
