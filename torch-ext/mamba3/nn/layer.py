"""The Mamba-3 layer's parameters, under the names and in the shapes of `mamba_ssm`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.backends import check_backend
from .._runtime.weight_decay import PartlyUndecayed, mark_undecayed
from ..ops.delayed.api import DelayedPool
from ..ops.rowwise import rms_norm, widened
from ..ops.scan.api import State
from . import functional
from .block import Device
from .checks import warn_unknown
from .projection import NORM_EPS
from .states import Delays


class _HeadNorm(nn.Module):
    """The RMS norm of each head of y, times silu(z). The scan applies it, unless it has hooks."""

    def __init__(self, width: int, headdim: int, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.headdim, self.eps = headdim, NORM_EPS
        self.weight = nn.Parameter(torch.ones(width, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, y: Tensor, z: Tensor) -> Tensor:
        heads = widened(y).unflatten(-1, (-1, self.headdim))
        return rms_norm(heads, self.weight.view(-1, self.headdim), self.eps).flatten(-2) * nn.functional.silu(
            widened(z)
        )


class Mamba3(PartlyUndecayed):
    """A Mamba-3 mixer of width `d_model`: a projection, the scan and a projection back.

    The scan has H = `expand` · d_model / P heads, P = `headdim`, N = `d_state`, G = `ngroups`, R = `mimo_rank` if
    `is_mimo` and else 1, Na = ⌊N · `rope_fraction`⌋ // 2, the hint `chunk_size`, and an output norm if
    `is_outproj_norm`. dt starts log-uniform from `dt_min` to `dt_max`, and at least `dt_init_floor`. A is at most
    −`A_floor`. `layer_idx` is the layer's key in a cache. The parameters are on `device`; the projections and norms
    have `dtype`, and the rest float32. `kwargs` takes the `backend` and `batch_invariant` of `mamba3.forward`, which
    may be changed as attributes. `fuse_pregate_headwise_norm`, `dropout` and `n_layer` change no result; nor does an
    unknown keyword, which warns.

    >>> mamba3.Mamba3(64, d_state=16, is_mimo=True)(torch.randn(2, 10, 64)).shape
    torch.Size([2, 10, 64])
    """

    _undecayed = ("dt_bias", "D")
    _norm_classes = (nn.RMSNorm, _HeadNorm)  # a norm of another class was put there by the user, and is called

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        expand: float = 2,
        headdim: int = 64,
        ngroups: int = 1,
        rope_fraction: float = 0.5,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        A_floor: float = 1e-4,
        is_outproj_norm: bool = False,
        is_mimo: bool = False,
        mimo_rank: int = 4,
        fuse_pregate_headwise_norm: bool = True,
        chunk_size: int = 64,
        dropout: float = 0.0,
        layer_idx: int | None = None,
        n_layer: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        warn_unknown("Mamba3", kwargs, ("backend", "batch_invariant"))
        R = mimo_rank if is_mimo else 1
        _check_sizes(d_model=d_model, d_state=d_state, headdim=headdim, ngroups=ngroups, mimo_rank=R)
        _check_sizes(chunk_size=chunk_size)
        d_inner = int(expand * d_model)
        H = d_inner // headdim
        if H < 1 or d_inner % headdim != 0:
            raise ValueError(f"headdim must divide expand · d_model = {d_inner}, got {headdim}")
        if H % ngroups != 0:
            raise ValueError(f"ngroups must divide the {H} heads, got {ngroups}")
        if d_state % 2 != 0:
            raise ValueError(f"d_state must be even, got {d_state}")
        if not 0 <= rope_fraction <= 1:
            raise ValueError(f"rope_fraction must be from 0 to 1, got {rope_fraction}")
        if not 0 < dt_min <= dt_max:
            raise ValueError(f"dt_min must be above 0 and at most dt_max, got {dt_min} and {dt_max}")
        if not A_floor >= 0:
            raise ValueError(f"A_floor must be at least 0, got {A_floor}")

        self.d_model, self.d_state, self.expand, self.headdim = d_model, d_state, expand, headdim
        self.d_inner, self.nheads, self.num_bc_heads, self.mimo_rank = d_inner, H, ngroups, R
        self.num_rope_angles = int(d_state * rope_fraction) // 2
        self.dt_min, self.dt_max, self.dt_init_floor, self.A_floor = dt_min, dt_max, dt_init_floor, float(A_floor)
        self.is_outproj_norm, self.is_mimo = is_outproj_norm, is_mimo
        self.chunk_size, self.layer_idx = chunk_size, layer_idx
        self.backend: str = kwargs.get("backend", "auto")
        self.batch_invariant: bool = kwargs.get("batch_invariant", False)
        check_backend(self.backend)

        def wide(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=torch.float32))

        width = 2 * d_inner + 2 * R * ngroups * d_state + 3 * H + self.num_rope_angles
        self.in_proj = nn.Linear(d_model, width, bias=False, device=device, dtype=dtype)
        self.dt_bias, self.B_bias, self.C_bias = wide(H), wide(H, R, d_state), wide(H, R, d_state)
        self.B_norm = nn.RMSNorm(d_state, eps=NORM_EPS, device=device, dtype=dtype)
        self.C_norm = nn.RMSNorm(d_state, eps=NORM_EPS, device=device, dtype=dtype)
        if is_mimo:
            self.mimo_x, self.mimo_z, self.mimo_o = wide(H, R, headdim), wide(H, R, headdim), wide(H, R, headdim)
        self.D = wide(H)
        if is_outproj_norm:
            self.norm = _HeadNorm(d_inner, headdim, device, dtype)
        self.reset_parameters()  # between the projections, so that a seed gives upstream's weights
        self.out_proj = nn.Linear(d_inner, d_model, bias=False, device=device, dtype=dtype)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise the layer's own parameters. As in torch, each submodule initialises its own."""
        low, high = math.log(self.dt_min), math.log(self.dt_max)
        dt = (torch.rand_like(self.dt_bias, dtype=torch.float32) * (high - low) + low).exp()
        dt = dt.clamp(min=self.dt_init_floor)
        self.dt_bias.copy_(dt + (-(-dt).expm1()).log())  # the inverse of softplus
        for parameter in (self.B_bias, self.C_bias, self.D):
            parameter.fill_(1)
        if self.is_mimo:
            self.mimo_x.fill_(1 / self.mimo_rank)
            self.mimo_z.fill_(1)
            self.mimo_o.fill_(1 / self.mimo_rank)
        mark_undecayed(self)

    def forward(
        self,
        u: Tensor,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: Any = None,
        *,
        group: Any = None,
    ) -> Tensor:
        """Mixes `u` (B, S, d_model) along S, into the same shape.

        A new sequence starts wherever `seq_idx` (B, S) changes along a row. In its place, the offsets `cu_seqlens`
        (n + 1,) pack n sequences into B = 1; the tokens past the last are padding, with zero output and gradient. The
        call continues from this layer's state in `inference_params`, a `Cache` or `mamba_ssm`'s InferenceParams, and
        updates that in place; no gradient flows back to an earlier call. With `group`, a process group or a mesh's
        dimension, each rank passes its piece of u and seq_idx, and the whole sequence's cu_seqlens, as in
        `mamba3.distributed.forward`.

        If the cache has no state for this layer, one is allocated. The padding of u may hold NaN, except with group,
        where it would reach the gradient of in_proj.
        """
        if group is not None:
            return functional.mix_piece(self, u, seq_idx, cu_seqlens, inference_params, group)
        return functional.mix(self, u, seq_idx, cu_seqlens, inference_params)

    def step(
        self, u: Tensor, angle_state: Tensor, ssm_state: Tensor, k_state: Tensor, v_state: Tensor, **kwargs: Any
    ) -> tuple[Tensor, ...]:
        """Mixes one token, `u` (B, d_model) or (B, 1, d_model), without gradients.

        `angle_state`, `ssm_state`, `k_state` and `v_state` are the fields of a `State`, or of a pool if `kwargs` has
        the `state_indices` of `mamba3.step`. Returns the output, in u's shape, and these four, updated in place.
        """
        warn_unknown("Mamba3.step", kwargs, ("state_indices",))
        state = angle_state, ssm_state, k_state, v_state
        return functional.mix_token(self, u, state, kwargs.get("state_indices")), *state

    def allocate_inference_cache(
        self,
        batch_size: int,
        max_seqlen: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        inplace_state: Any = None,
        *,
        ssm_dtype: torch.dtype | None = None,
        delayed_writes: Delays = False,
        **kwargs: Any,
    ) -> State | DelayedPool:
        """A `State` of zeros for `batch_size` sequences, by default with the projection's `device` and `dtype`.

        `ssm_dtype` may be bfloat16. With `delayed_writes` it is a `DelayedPool`, or with "auto" if the CUDA kernels
        would step that. `max_seqlen` and `inplace_state` have no effect; nor have `kwargs`, which warn.
        """
        warn_unknown("Mamba3.allocate_inference_cache", kwargs)
        return functional.zero_state(self, batch_size, device, dtype, ssm_dtype, delayed_writes)


def _check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or isinstance(size, bool):
            raise TypeError(f"{name} must be an int, got {type(size).__name__}")
        if size < 1:
            raise ValueError(f"{name} must be positive, got {size}")
