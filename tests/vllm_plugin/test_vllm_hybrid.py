"""Hybrids that `mamba_ssm` wrote, of Mamba-3 and of Mamba-2. The first one's attention has no convolution."""

import pytest

from engines import BUDGET, running, written_by_mamba_ssm


@pytest.mark.parametrize("name", ["lm_hybrid", "lm_mamba2"])
def test_batches_and_chunks(name, tmp_path):
    with running(written_by_mamba_ssm(name, tmp_path)) as engine:
        engine.check(engine.prompts(2, BUDGET + 9, 5, seed=0), 4)
        assert ["step", "prefill"] in [[call.kind for call in step] for step in engine.steps]
        assert any(map(any, engine.calls("prefill")))
