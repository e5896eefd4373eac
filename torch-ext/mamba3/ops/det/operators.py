"""The operators: their choice of form, their fakes and their gradients."""

import functools
import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._runtime.backends import TritonForms
from ..._runtime.op import Gradients, operator
from . import portable
from .format import State, new_state

_USER = "mamba3.det"


@functools.cache
def _kernels() -> ModuleType:
    from . import kernels

    return kernels


_backend = TritonForms(_USER, portable, _kernels).pick


@operator("det_gemm", user=_USER, fake=lambda x, w, bias, dtype: x.new_empty(x.shape[0], w.shape[0], dtype=dtype))
def gemm(x: Tensor, w: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The cast is in here, where a compiler cannot fuse it away or round it differently."""
    y = _backend(x, w).gemm(x, w)
    return (y if bias is None else y.add_(bias)).to(dtype)


@operator("det_gemm_partial", fake=lambda x, w: new_state(x, x.shape[0], w.shape[0]))
def partial(x: Tensor, w: Tensor) -> State:
    return _backend(x, w).partial(x, w)


@operator("det_merge", fake=lambda bins, tags, *other: new_state(tags, *tags.shape))
def merge(bins: Tensor, tags: Tensor, other_bins: Tensor, other_tags: Tensor) -> State:
    return _backend(tags).merge(*map(Tensor.contiguous, (bins, tags, other_bins, other_tags)))


@operator("det_finalize", fake=lambda bins, tags: tags.new_empty(tags.shape, dtype=torch.float64))
def finalize(bins: Tensor, tags: Tensor) -> Tensor:
    return _backend(tags).finalize(bins.contiguous(), tags.contiguous())


@operator("det_sum", user=_USER, fake=lambda x, dim: x.sum(dim, dtype=torch.float64).contiguous())
def total(x: Tensor, dim: int) -> Tensor:
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    return _backend(x).total(x.reshape(math.prod(before), x.shape[dim], math.prod(after))).view(before + after)


def _keep_factors(x: Tensor, w: Tensor, bias: Tensor | None, dtype: torch.dtype, out: Tensor) -> dict[str, Any]:
    """The dtype of each input that is trained, and a factor only if the other is."""
    dtypes = {name: y.dtype for name, y in {"x": x, "w": w, "bias": bias}.items() if y is not None and y.requires_grad}
    return {"x": x if "w" in dtypes else None, "w": w if "x" in dtypes else None, "dtypes": dtypes}


def _gemm_gradients(x: Tensor, w: Tensor, dtypes: dict[str, torch.dtype], dout: Tensor) -> Gradients:
    return {
        "x": gemm(dout, w.T, None, dtypes["x"]) if "x" in dtypes else None,
        "w": gemm(dout.T, x.T, None, dtypes["w"]) if "w" in dtypes else None,
        "bias": total(dout, 0).to(dtypes["bias"]) if "bias" in dtypes else None,
    }


def _total_gradient(dim: int, shape: torch.Size, dtype: torch.dtype, dout: Tensor) -> Gradients:
    return {"x": dout.to(dtype).unsqueeze(dim).expand(shape)}


gemm.differentiate(_gemm_gradients, _keep_factors)
total.differentiate(_total_gradient, lambda x, dim, out: {"dim": dim, "shape": x.shape, "dtype": x.dtype})
FAKE_OPS = tuple(x.name for x in (gemm, partial, merge, finalize, total))
