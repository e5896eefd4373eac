"""The Mamba-2 layer, with the options and the parameter names of `mamba_ssm`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from .._runtime.backends import check_backend
from .._runtime.checks import Shapes, check_count, check_tensor
from .._runtime.op import needs_gradient
from .._runtime.precision import autocast_dtype, wide_dtype
from .._runtime.warnings import warn_slower
from .._runtime.weight_decay import PartlyUndecayed, mark_undecayed
from ..ops.delayed.api import DelayedPool, check_pool, selective_state_draft
from ..ops.mamba2_mixer.api import mamba_split_conv1d_scan_combined
from ..ops.mamba2_scan import mamba_chunk_scan_combined
from ..ops.mamba2_steps import NO_LIMIT, check_limit, step_sizes
from ..ops.packing import as_seq_idx, count_sequences
from ..ops.pools.api import read_rows, write_rows
from ..ops.scan.api import check_seq_idx, zero_tail
from ..ops.state_update import selective_state_update
from ..ssd.norm import RMSNorm
from .block import Device
from .conv import CausalConv1d, zero_conv_state
from .hooks import is_hooked
from .states import Delays, check_input, check_state, delays_writes, find_state

NORM_EPS = 1e-5


class Mamba2State(NamedTuple):
    conv: Tensor  # (slots, H·P + 2·G·N, d_conv), the convolution's last inputs
    ssm: Tensor | DelayedPool  # (slots, H, P, N)


_STATE = Shapes({"conv_state": "slots, channels, d_conv", "ssm_state": "slots, H, P, N"})
_CONV_STATE = Shapes({"conv_state": "slots, channels, d_conv"})


class Mamba2(PartlyUndecayed):
    """A Mamba-2 mixer of width `d_model`: a projection, a convolution, the scan, a gated norm and a projection back.

    Of the `expand` · d_model inner columns, the scan takes `d_ssm`, by default all, and a gated MLP the rest. The scan
    has heads of P = `headdim`, N = `d_state`, G = `ngroups`, the hint `chunk_size`, the clamp `dt_limit`, and with
    `D_has_hdim` a skip weight for each column. `rmsnorm` adds the norm, with `norm_before_gate`. The convolution is
    `d_conv` wide, has a bias if `conv_bias`, and starts within ±`conv_init` if that is given. The projections have
    biases if `bias`. −A starts uniform in `A_init_range`, and dt log-uniform from `dt_min` to `dt_max`, and at least
    `dt_init_floor`. With `use_mem_eff_path`, backward computes the convolution and the norm again. `layer_idx` is
    the layer's key in a cache. The parameters are on `device`; dt_bias, A_log and D are float32, and the rest have
    `dtype`. `backend` is as in `mamba3.forward`. `process_group` must be None, so `sequence_parallel` has no effect.

    >>> mamba3.Mamba2(64, d_state=16)(torch.randn(2, 10, 64)).shape
    torch.Size([2, 10, 64])
    """

    _undecayed = ("dt_bias", "A_log", "D")
    capturable = True

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: Sequence[float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: Sequence[float] = NO_LIMIT,
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        process_group: Any = None,
        sequence_parallel: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        check_backend(backend)
        if process_group is not None:
            raise ValueError("Mamba2 has no tensor parallelism, so process_group must be None")
        self.d_model, self.d_state = check_count("d_model", d_model), check_count("d_state", d_state)
        self.d_conv, self.headdim = check_count("d_conv", d_conv), check_count("headdim", headdim)
        self.ngroups, self.chunk_size = check_count("ngroups", ngroups), check_count("chunk_size", chunk_size)
        self.expand, self.d_inner = expand, int(expand * d_model)
        self.d_ssm = self.d_inner if d_ssm is None else check_count("d_ssm", d_ssm)
        self.nheads = H = self.d_ssm // headdim
        if self.d_ssm > self.d_inner:
            raise ValueError(f"d_ssm must be at most expand · d_model = {self.d_inner}, got {d_ssm}")
        if H < 1 or self.d_ssm % headdim != 0:
            raise ValueError(f"headdim must divide the scan's {self.d_ssm} columns, got {headdim}")
        if H % ngroups != 0:
            raise ValueError(f"ngroups must divide the {H} heads, got {ngroups}")
        if not 0 < dt_min <= dt_max:
            raise ValueError(f"dt_min must be above 0 and at most dt_max, got {dt_min} and {dt_max}")
        if len(A_init_range) != 2 or not 0 < A_init_range[0] <= A_init_range[1]:
            raise ValueError(f"A_init_range must be (lowest, highest) and above 0, got {A_init_range}")

        self.dt_min, self.dt_max, self.dt_init_floor = dt_min, dt_max, dt_init_floor
        self.A_init_range, self.dt_limit = tuple(A_init_range), check_limit(dt_limit)
        self.D_has_hdim, self.rmsnorm, self.norm_before_gate = D_has_hdim, rmsnorm, norm_before_gate
        self.use_mem_eff_path, self.layer_idx, self.backend = use_mem_eff_path, layer_idx, backend
        self.conv_dim = self.d_ssm + 2 * ngroups * d_state

        def wide(size: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(size, device=device, dtype=torch.float32))

        self.in_proj = nn.Linear(d_model, 2 * self.d_inner + 2 * ngroups * d_state + H, bias, device, dtype)
        self.conv1d = CausalConv1d(self.conv_dim, d_conv, conv_bias, "silu", conv_init, device, dtype)
        self.dt_bias, self.A_log, self.D = wide(H), wide(H), wide(self.d_ssm if D_has_hdim else H)
        if rmsnorm:
            self.norm = RMSNorm(self.d_ssm, NORM_EPS, self.d_ssm // ngroups, norm_before_gate, device, dtype)
        self.reset_parameters()  # between the projections, so that a seed draws in upstream's order
        self.out_proj = nn.Linear(self.d_inner, d_model, bias, device, dtype)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise the layer's own parameters. As in torch, each submodule initialises its own."""
        low, high = math.log(self.dt_min), math.log(self.dt_max)
        dt = (torch.rand_like(self.dt_bias, dtype=torch.float32) * (high - low) + low).exp()
        dt = dt.clamp(min=self.dt_init_floor)
        self.dt_bias.copy_(dt + (-(-dt).expm1()).log())  # the inverse of softplus
        self.A_log.copy_(torch.empty_like(dt).uniform_(*self.A_init_range).log())
        self.D.fill_(1)
        mark_undecayed(self)

    def forward(
        self,
        u: Tensor,
        seqlen: int | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: Any = None,
    ) -> Tensor:
        """Mixes `u` (B, S, d_model), or with `seqlen` = S (B · S, d_model), along S, into the same shape.

        `seq_idx`, `cu_seqlens` and `inference_params` are as in `Mamba3.forward`, but a negative seq_idx is padding.

        `out_proj` is always called as a module, so an adapter on it takes part. So are `conv1d` and `norm` if either
        has hooks or was replaced. That gives up the saving of `use_mem_eff_path`, and warns once on a GPU.
        """
        if seqlen is not None:
            if check_tensor("u", u).dim() != 2 or u.shape[0] % check_count("seqlen", seqlen) != 0:
                raise ValueError(f"u must have shape (B · {seqlen}, {self.d_model}), got {tuple(u.shape)}")
            return self.forward(u.unflatten(0, (-1, seqlen)), None, seq_idx, cu_seqlens, inference_params).flatten(0, 1)
        check_input("u", u, self.d_model)
        n = count_sequences(u, cu_seqlens, "u")
        if seq_idx is not None:
            check_seq_idx(seq_idx, u.shape[0], u.shape[1], u.device, "u")
        state = indices = None
        if inference_params is not None:

            def allocate() -> Mamba2State:
                return self.allocate_inference_cache(n, dtype=autocast_dtype(u) or u.dtype, device=u.device)

            state, indices = find_state(inference_params, self.layer_idx, allocate)
            indices = self._check_state(state, indices, n, u)
        # Given both, they say the same, and only cu_seqlens gives each sequence a state.
        return self._mix(u, seq_idx if cu_seqlens is None else None, cu_seqlens, state, indices)

    @torch.no_grad()
    def step(
        self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor, *, state_indices: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Mixes one token, `hidden_states` (B, 1, d_model), without gradients.

        `conv_state` and `ssm_state` have B rows, or are pools with the `state_indices` of `mamba3.step`. Returns the
        output and these two, updated in place.
        """
        check_input("hidden_states", hidden_states, self.d_model)
        B, S, _ = hidden_states.shape
        if S != 1:
            raise ValueError(f"step takes one token for each sequence, got {S}; forward takes any number")
        state = conv_state, ssm_state
        indices = self._check_state(state, state_indices, B, hidden_states)
        return self._mix(hidden_states, None, None, state, indices), *state

    def allocate_inference_cache(
        self,
        batch_size: int,
        max_seqlen: int | None = None,
        dtype: torch.dtype | None = None,
        *,
        device: Device = None,
        ssm_dtype: torch.dtype | None = None,
        delayed_writes: Delays = False,
    ) -> Mamba2State:
        """Empty (conv_state, ssm_state) for `batch_size` sequences, by default with the layer's `dtype` and `device`.

        ssm_state is float32, or has `ssm_dtype`. `delayed_writes` is as in `Mamba3`'s. `max_seqlen` has no effect.

        Their shapes are (batch, H·P + 2·G·N, d_conv) and (batch, H, P, N).
        """
        weight = self.conv1d.weight
        device, dtype = weight.device if device is None else device, dtype or weight.dtype
        ssm_dtype = ssm_dtype or torch.promote_types(dtype, torch.float32)
        conv, H, P, N = (
            zero_conv_state(batch_size, self.conv_dim, self.d_conv, device, dtype),
            self.nheads,
            self.headdim,
            self.d_state,
        )
        sizes: dict[str, Any] = {"H": H, "P": P, "N": N, "dtype": dtype, "ssm_dtype": ssm_dtype}
        if delays_writes(delayed_writes, self.backend != "portable", sizes, device):
            return Mamba2State(conv, DelayedPool.zeros(batch_size, **sizes, device=device))
        return Mamba2State(conv, torch.zeros(batch_size, H, P, N, device=device, dtype=ssm_dtype))

    def _check_state(self, state: Sequence[Any], indices: Tensor | None, n: int, u: Tensor) -> Tensor | None:
        sizes = dict(channels=self.conv_dim, d_conv=self.d_conv, H=self.nheads, P=self.headdim, N=self.d_state)
        if isinstance(state, (tuple, list)) and len(state) == 2 and isinstance(state[1], DelayedPool):
            check_pool(state[1], indices, sizes | {"n": n, "R": 1, "Na": 0}, u)  # before the convolution's changes
            return check_state(_CONV_STATE, sizes, state[:1], indices, n, u)
        return check_state(_STATE, sizes, state, indices, n, u)

    def _mix(
        self,
        u: Tensor,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
        state: Sequence[Any] | None,
        indices: Tensor | None,
    ) -> Tensor:
        projected = self.in_proj(zero_tail(u, cu_seqlens))  # a NaN in the padding would reach in_proj's gradient
        A = -self.A_log.to(wide_dtype(projected)).exp()
        D = self.D.view(self.nheads, self.headdim) if self.D_has_hdim else self.D
        if state is None and self._may_fuse():
            y = self._fused(projected, A, D, seq_idx if cu_seqlens is None else as_seq_idx(cu_seqlens, u.shape[1]))
        else:
            y = self._in_stages(projected, A, D, seq_idx, cu_seqlens, state, indices)
        # The projection is called, and never fused, so that an adapter or a quantised weight takes part.
        return zero_tail(self.out_proj(y), cu_seqlens)

    def _may_fuse(self) -> bool:
        """Fusing saves memory for backward only, and reads the submodules' weights, past any wrapper or hook."""
        if not (self.use_mem_eff_path and torch.is_grad_enabled()):
            return False
        plain = type(self.conv1d) is CausalConv1d and (not self.rmsnorm or type(self.norm) is RMSNorm)
        plain = plain and not (is_hooked(self.conv1d) or (self.rmsnorm and is_hooked(self.norm)))
        if not plain and self.D.is_cuda and not torch.compiler.is_compiling():
            warn_slower("a Mamba2 layer trains unfused, as its conv1d or norm has hooks or was replaced")
        return plain and not self.conv1d.weight.is_meta

    def _fused(self, projected: Tensor, A: Tensor, D: Tensor, seq_idx: Tensor | None) -> Tensor:
        norm: dict[str, Any] = {}
        if self.rmsnorm:
            norm = {"rmsnorm_weight": self.norm.weight, "rmsnorm_eps": self.norm.eps}
            norm["norm_before_gate"] = self.norm.norm_before_gate
        return mamba_split_conv1d_scan_combined(
            *(projected, self.conv1d.weight[:, 0], self.conv1d.bias, self.dt_bias, A, D, self.chunk_size),
            seq_idx=seq_idx,
            dt_limit=self.dt_limit,
            headdim=self.headdim,
            ngroups=self.ngroups,
            backend=self.backend,
            **norm,
        )

    def _in_stages(
        self,
        projected: Tensor,
        A: Tensor,
        D: Tensor,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
        state: Sequence[Any] | None,
        indices: Tensor | None,
    ) -> Tensor:
        H, P, G, N, M = self.nheads, self.headdim, self.ngroups, self.d_state, self.d_inner - self.d_ssm
        conv_state, ssm = (None, None) if state is None else state
        mlp_gate, mlp_value, z, xBC, dt = projected.split([M, M, H * P, self.conv_dim, H], dim=-1)
        packing: dict[str, Any] = {"seq_idx": seq_idx, "cu_seqlens": cu_seqlens}
        xBC = self.conv1d(xBC, **packing, state=conv_state, indices=indices, backend=self.backend)
        x, B, C = xBC.split([H * P, G * N, G * N], dim=-1)
        x, B, C = x.unflatten(2, (H, P)), B.unflatten(2, (G, N)), C.unflatten(2, (G, N))
        gate = None if self.rmsnorm else z.unflatten(2, (H, P))

        operands = x, dt, A, B, C, self.chunk_size, D, gate, self.dt_bias
        options: dict[str, Any] = {"dt_softplus": True, "dt_limit": self.dt_limit, "backend": self.backend, **packing}
        steps = x.shape[1] == 1 and cu_seqlens is None and not needs_gradient(operands)
        if ssm is None:
            y = mamba_chunk_scan_combined(*operands, **options)
        elif steps and isinstance(ssm, DelayedPool):
            steps_of = self.dt_bias, True, self.dt_limit
            y = selective_state_draft(
                ssm, x, dt, A, B, C, D, gate, *steps_of, state_indices=indices, backend=self.backend
            )
        elif steps:
            y = self._update(ssm, indices, x[:, 0], dt[:, 0], A, B[:, 0], C[:, 0], D, gate)[:, None]
        else:
            options["return_final_states" if cu_seqlens is None else "return_varlen_states"] = True
            y, final = mamba_chunk_scan_combined(*operands, read_rows(ssm, indices), state_dtype=A.dtype, **options)
            write_rows(ssm, indices, final)

        y = self.norm(y.flatten(2), z, backend=self.backend) if self.rmsnorm else y.flatten(2)
        return torch.cat((silu(mlp_gate) * mlp_value, y), dim=-1) if M else y

    def _update(
        self,
        ssm: Tensor,
        indices: Tensor | None,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor,
        gate: Tensor | None,
    ) -> Tensor:
        """One token on the step's kernel, which adds dt's bias and takes the softplus, but has no clamp."""
        H, P, N = ssm.shape[1:]
        bias: Tensor | None = self.dt_bias[:, None].expand(H, P)
        if tuple(self.dt_limit) != NO_LIMIT:
            dt, bias = step_sizes(dt, self.dt_bias, True, self.dt_limit, x.dtype), None
        dt, A, D = dt[..., None].expand(x.shape), A[:, None, None].expand(H, P, N), D.view(H, -1).expand(H, P)
        z = None if gate is None else gate[:, 0]
        return selective_state_update(ssm, x, dt, A, B, C, D, z, bias, bias is not None, indices, backend=self.backend)
