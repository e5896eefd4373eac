"""One rank's heads of a Mamba-3 layer."""

from fractions import Fraction
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig

from ..nn.config import Mamba3Config, layer_arguments
from ..nn.layer import Mamba3
from ..nn.projection import project
from ..ops.mamba3_mixer import MixerArgs
from . import states
from .config import mixers_on_meta
from .parallel import InProjection, OutProjection, Segment, divide_rows, share
from .stateful import Function, Stateful, contents


class Mixer(Mamba3, Stateful):
    """A `Mamba3` with fewer heads, between vLLM's parallel projections."""

    def __init__(self, vllm_config: VllmConfig, config: Mamba3Config, prefix: str) -> None:
        whole, ranks = mixers_on_meta(config)[0], vllm_config.parallel_config.tensor_parallel_size
        H, P, G, N, R = whole.nheads, whole.headdim, whole.num_bc_heads, whole.d_state, whole.mimo_rank
        local: dict[str, Any] = {"expand": Fraction(H // ranks * P, config.d_model), "ngroups": share(G, ranks)}
        super().__init__(config.d_model, **layer_arguments(config) | local)
        divide_rows(self)
        if self.is_outproj_norm:
            divide_rows(self.norm)
        z_v, k_q, dt_a_trap = [Segment(H, P)] * 2, [Segment(G, N)] * (2 * R), [Segment(H)] * 3
        columns = [*z_v, *k_q, *dt_a_trap, Segment(1, self.num_rope_angles)]
        self.in_proj = InProjection(config.d_model, columns, False, f"{prefix}.in_proj")
        self.out_proj = OutProjection([Segment(H, P)], config.d_model, False, f"{prefix}.out_proj")
        self._attach(vllm_config, config, prefix, contents(vllm_config, config)[0], self.d_inner)

    def _functions(self) -> tuple[Function, Function, Function]:
        return states.prefill, states.step, states.draft

    def forward(self, u: Tensor, positions: Tensor) -> Tensor:  # type: ignore[override]
        """(1, tokens, d_model) -> the same."""
        args = project(self, u, None, None)
        parameters = args._replace(projection=self.D)  # any parameter, so that a graph does not keep the projection

        def arguments(projection: Tensor, cu_seqlens: Tensor | None) -> MixerArgs:
            return parameters._replace(projection=projection, cu_seqlens=cu_seqlens)

        return self.out_proj(self._advance(args.projection[0], arguments))[None]
