"""Tensor parallelism: two processes that each hold half of the heads."""

import pytest

from engines import BUDGET, random_checkpoint, running
from mamba3.vllm.parallel import Segment, by_rank

# The ranks divide the groups of Mamba-3's keys, and share attention's one. The rest is what no other engine here has.
HYBRID = {
    "n_layer": 3,
    "vocab_size": 100,
    "d_intermediate": 40,
    "rms_norm": False,
    "mhc_mult": 2,
    "ssm_cfg": {"d_state": 6, "headdim": 8, "ngroups": 2, "is_mimo": True, "mimo_rank": 3, "is_outproj_norm": True},
    "attn_layer_idx": [1],
    "attn_cfg": {"num_heads": 4, "num_heads_kv": 1, "head_dim": 32, "causal": True, "mlp_dim": 256, "d_conv": 4}
    | {"softmax_scale": 0.1, "rotary_emb_dim": 32, "rotary_emb_base": 100.0, "rotary_emb_interleaved": True},
}
MAMBA2 = {
    "vocab_size": 100,
    "ssm_cfg": {"layer": "Mamba2", "d_state": 6, "headdim": 8, "ngroups": 2, "d_ssm": 32, "bias": True}
    | {"norm_before_gate": True, "dt_limit": [0.02, 0.04]},
}


@pytest.mark.parametrize("entries", [HYBRID, MAMBA2], ids=["hybrid", "mamba2"])
def test_two_ranks(entries, tmp_path):
    with running(random_checkpoint(tmp_path, **entries), tensor_parallel_size=2) as engine:
        engine.check(engine.prompts(1, BUDGET + 20, 7, seed=0), 5)


@pytest.mark.parametrize(
    ("ranks", "order"),
    [
        (1, [0, 1, 2, 3, 4, 5, 6, 7, 8]),
        (2, [0, 1, 4, 5, 8, 2, 3, 6, 7, 8]),
        (4, [0, 4, 5, 8, 1, 4, 5, 8, 2, 6, 7, 8, 3, 6, 7, 8]),
    ],
)
def test_ranks_divide_what_they_can_and_copy_the_rest(ranks, order):
    assert by_rank([Segment(4), Segment(2, 2), Segment(1)], ranks).tolist() == order
