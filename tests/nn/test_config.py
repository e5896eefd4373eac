import json

import pytest

from harness import mamba3
from models import FIXTURES

ENTRIES = json.loads((FIXTURES / "lm_mimo/config.json").read_text())
TEXT = json.dumps(ENTRIES, indent=4)
NEEDED = {name: ENTRIES[name] for name in ("d_model", "d_intermediate", "n_layer", "vocab_size", "ssm_cfg")}


@pytest.fixture
def read(tmp_path):
    def read(contents):
        path = tmp_path / "config.json"
        path.write_bytes(contents if isinstance(contents, bytes) else json.dumps(contents).encode())
        return mamba3.nn.config.read_config(path)

    return read


def test_round_trip_keeps_the_entries_of_mamba_ssm(read):
    config = read(ENTRIES)
    assert (config.d_model, config.vocab_size, config.padded_vocab_size) == (128, 250, 256)
    assert config.to_dict() == ENTRIES


@pytest.mark.parametrize(
    "contents",
    [
        pytest.param(TEXT.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(TEXT.encode("utf-16"), id="utf-16"),
        pytest.param(TEXT.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(ENTRIES | {"model_type": "mamba3", "extra": 1}, id="unknown keys"),
        pytest.param(NEEDED, id="defaults left out"),
        pytest.param(ENTRIES | {"attn_layer_idx": None, "attn_cfg": None}, id="nulls"),
        pytest.param(ENTRIES | {"d_model": 128.0}, id="whole float"),
    ],
)
def test_spellings_read_the_same(read, contents):
    config = read(contents)
    assert config == read(ENTRIES)
    assert type(config.d_model) is int


def test_unknown_keys_are_kept_and_never_reach_the_layer(read):
    stray = {"d_conv": 4, "device": "nowhere", "layer_idx": 7, "backend": "cuda"}
    entries = ENTRIES | {"note": "mine", "ssm_cfg": ENTRIES["ssm_cfg"] | stray}
    config = read(entries)
    assert config.to_dict() == entries
    mixer = mamba3.Mamba3LM(config).backbone.layers[1].mixer
    assert (mixer.layer_idx, mixer.backend) == (1, "auto")


def test_a_config_made_in_python_names_its_layer():
    assert mamba3.Mamba3Config(64, 1, 10).to_dict()["ssm_cfg"] == {"layer": "Mamba3"}


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "not valid JSON"),
        (TEXT.encode()[:100], "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        ([1], "must be a dictionary"),
        ({"n_layer": 2}, "lacks d_model, vocab_size"),
        (ENTRIES | {"d_model": "128"}, "d_model must be an integer"),
        (ENTRIES | {"d_model": 10**30}, "d_model must be an integer from 1"),
        (ENTRIES | {"d_model": float("nan")}, "d_model must be an integer from 1"),
        (ENTRIES | {"n_layer": True}, "n_layer must be an integer"),
        (ENTRIES | {"n_layer": 2.5}, "n_layer must be an integer"),
        (ENTRIES | {"pad_vocab_size_multiple": 0}, "pad_vocab_size_multiple"),
        (ENTRIES | {"rms_norm": "false"}, "rms_norm must be true or false"),
        (ENTRIES | {"attn_layer_idx": [2]}, "attn_layer_idx"),
        (ENTRIES | {"ssm_cfg": {}}, "Mamba1"),
        (ENTRIES | {"ssm_cfg": {"layer": "Mamba1"}}, "Mamba1"),
        (ENTRIES | {"ssm_cfg": {"layer": "Mamba2", "dt_limit": 0.1}}, "ssm_cfg.dt_limit must be a pair"),
        (ENTRIES | {"ssm_cfg": {"layer": "Mamba3", "headdim": 0}}, "ssm_cfg.headdim"),
        (ENTRIES | {"ssm_cfg": {"layer": "Mamba3", "A_floor": "1e-4"}}, "ssm_cfg.A_floor"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(read, contents, cause):
    with pytest.raises(ValueError, match=rf"config\.json.*{cause}"):
        read(contents)
