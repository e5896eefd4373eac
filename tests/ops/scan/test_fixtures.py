"""Scans recorded from mamba_ssm; see fixtures/README.md."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from forms import as_mimo, as_siso
from harness import BFLOAT16, DEVICE, Problem, assert_close, evaluate, mamba3

FORWARDS = {
    "reference": mamba3.reference.forward,
    "portable": BFLOAT16._replace(backend="portable").forward,
    BFLOAT16.backend: BFLOAT16.forward,
    "upstream": lambda **given: (as_mimo if given["rotary"] == "half" else as_siso)(**given),
}


@pytest.mark.parametrize("form", FORWARDS)
@pytest.mark.parametrize("name", ["mimo_a", "mimo_b", "siso_a"])
def test_recorded_scan(name, form):
    with safe_open(Path(__file__).parents[2] / "fixtures" / f"{name}.safetensors", "pt") as file:
        tensors = {key: file.get_tensor(key).to(DEVICE) for key in file.keys()}  # noqa: SIM118
        rotary = json.loads(file.metadata()["rotary"])
    recorded = {key: tensors.pop(key) for key in list(tensors) if key == "y" or "." in key}
    dy = tensors.pop("dy")
    got = evaluate(FORWARDS[form], Problem(tensors, {"y": dy}, {"rotary": rotary, "return_state": True}))
    assert_close(got, recorded, torch.bfloat16, limit=0.025)
