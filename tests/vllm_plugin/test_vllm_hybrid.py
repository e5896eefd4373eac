"""A hybrid that `mamba_ssm` wrote. Its attention has no convolution, unlike that of the other tests' hybrids."""

from engines import BUDGET, running, written_by_mamba_ssm


def test_batches_and_chunks(tmp_path):
    with running(written_by_mamba_ssm("lm_hybrid", tmp_path)) as engine:
        engine.check(engine.prompts(2, BUDGET + 9, 5, seed=0), 4)
        assert ["step", "prefill"] in [[call.kind for call in step] for step in engine.steps]
        assert any(map(any, engine.calls("prefill")))
