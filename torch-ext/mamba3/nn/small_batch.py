"""A few tokens through the blocks, as in decoding: a norm, its addition and the gate run inside the matrix products.

A module is passed over only if calling it would do just what its class was written to do. Any other is called.
"""

from typing import Any

from torch import Tensor, nn

from .._runtime.warnings import warn_slower
from ..ops import matvec
from .block import AddNorm, Block, GatedMLP
from .functional import mix_projection
from .hooks import is_bare_linear, is_hooked
from .layer import Mamba3

_FORWARDS = {kind: kind.forward for kind in (Block, AddNorm, Mamba3, GatedMLP, nn.Linear)}


class SmallBatch:
    """Runs the blocks of one call with a cache, in order. `options` are the mixers' keywords."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        # Whether only our own kernels have been launched since our last product. Other code may write a weight.
        self.overlaps = False

    def run(self, block: Any, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """`Block.forward`."""
        if type(block) is not Block or block._compiled_call_impl is not None or not _is_bare(block, Block, x):
            return self._call(block, x, residual, **self.options)
        mixer, mlp = block.mixer, block.mlp
        if getattr(mixer, "backend", None) == "portable":
            return self._call(block, x, residual, **self.options)

        if type(mixer) is Mamba3 and (weights := _weights(mixer, Mamba3, ("in_proj", "out_proj"), x)):
            x, stream = self._norm_linear(block.norm, x, residual, weights[0], False)
            y = mix_projection(mixer, x, None, self.options.get("cu_seqlens"), self.options["inference_params"])
            x = matvec.linear(y, weights[1], overlaps=True)
        else:
            x, stream = block.norm(x, residual)
            x = self._call(mixer, x, **self.options)
        if mlp is None:
            return x, stream

        if weights := _weights(mlp, GatedMLP, ("fc1", "fc2"), x):
            x, stream = self._norm_linear(block.norm2, x, stream, weights[0], True)
            return matvec.linear(x, weights[1], overlaps=True), stream
        x, stream = block.norm2(x, stream)
        return self._call(mlp, x), stream

    def _call(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        self.overlaps = False
        return module(*args, **kwargs)

    def _norm_linear(
        self, norm: Any, x: Tensor, residual: Tensor | None, weight: Tensor, gated: bool
    ) -> tuple[Tensor, Tensor]:
        scale = _plain_weight(norm, x) if _is_bare(norm, AddNorm, x) else None
        if scale is not None and norm.rms and norm.wide and norm.bias is None:
            y, total = matvec.norm_linear(x, residual, scale, norm.eps, weight, gated=gated, overlaps=self.overlaps)
        else:
            x, total = norm(x, residual)
            y = matvec.linear(x, weight, gated=gated)
        self.overlaps = True
        return y, total


def project(head: nn.Module, hidden: Tensor) -> Tensor:
    """head(hidden), for a call with a cache."""
    if matvec.serves(hidden) and is_bare_linear(head) and (weight := _plain_weight(head, hidden)) is not None:
        return matvec.linear(hidden, weight)
    return head(hidden)


def _weights(module: Any, kind: type[nn.Module], names: tuple[str, str], x: Tensor) -> list[Tensor] | None:
    """Those of a branch's two projections, if the kernel can stand for both."""
    if not _is_bare(module, kind, x):
        return None
    weights = []
    for name in names:
        linear = module._modules.get(name)
        if not _is_bare(linear, nn.Linear, x):
            return None
        if linear.bias is not None or (weight := _plain_weight(linear, x)) is None:
            _slower(x)
            return None
        weights.append(weight)
    return weights


def _plain_weight(module: Any, x: Tensor) -> Tensor | None:
    """Libraries that quantise or shard a weight give it another class or dtype."""
    weight = module._parameters.get("weight")
    return weight if type(weight) in (nn.Parameter, Tensor) and weight.dtype is x.dtype else None


def _is_bare(module: Any, kind: type[nn.Module], x: Tensor) -> bool:
    if type(module) is kind and kind.forward is _FORWARDS[kind] and not is_hooked(module):
        return True
    _slower(x)
    return False


def _slower(x: Tensor) -> None:
    if x.is_cuda:
        warn_slower("decoding calls the modules that have hooks, adapters, or other classes or weights, one by one")
