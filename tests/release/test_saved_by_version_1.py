"""What commit b61f0ab saved still opens, and gives that commit's results."""

import pytest
import torch
from safetensors.torch import load_file

from harness import DEVICE, assert_close, mamba3
from strangers import ROOT

PROMPT = 17  # tokens that the saved states have seen


@pytest.mark.parametrize("name", ["mimo", "siso_mhc"])
@torch.no_grad()
def test_a_checkpoint_and_its_states(name):
    folder = ROOT / "tests/fixtures/version_1" / name
    model, expected = (
        mamba3.Mamba3LM.from_pretrained(folder, DEVICE),
        load_file(folder / "expected.safetensors", DEVICE),
    )
    ids, logits = expected["input_ids"], expected["logits"]

    def cache():
        saved = torch.load(folder / "states.pt", DEVICE, weights_only=True)
        return mamba3.Cache({layer: mamba3.State(**fields) for layer, fields in saved.items()})

    stepped = cache()
    got = {
        "whole": model(ids).logits,
        "continued": model(ids[:, PROMPT:], cache=cache()).logits,
        "stepped": torch.cat([model(token, cache=stepped).logits for token in ids[:, PROMPT:].split(1, 1)], 1),
    }
    want = {"whole": logits, "continued": logits[:, PROMPT:], "stepped": logits[:, PROMPT:]}
    assert_close(got, want, torch.float32, limit=1e-4)
    assert not torch.allclose(model(ids[:, PROMPT:]).logits, want["continued"], atol=1e-2), "the states play no part"
