"""A language model's architecture, and its form in `config.json`."""

import json
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ..ops.mhc.api import MAX_COPIES
from .checks import warn_unknown
from .peft import for_peft

LAYER = "Mamba3"
MAX_SIZE = 2**31 - 1

# The arguments that a checkpoint may set, by its ssm_cfg.layer; `tuple` is a pair of numbers. Any other key of ssm_cfg
# is kept, and has no effect.
_SHARED: dict[str, type] = {
    **dict.fromkeys(("d_state", "headdim", "ngroups", "chunk_size"), int),
    **dict.fromkeys(("expand", "dt_min", "dt_max", "dt_init_floor"), float),
}
_LAYER_ARGUMENTS: dict[str, dict[str, type]] = {
    "Mamba3": {
        **_SHARED,
        "mimo_rank": int,
        **dict.fromkeys(("rope_fraction", "A_floor"), float),
        **dict.fromkeys(("is_outproj_norm", "is_mimo"), bool),
    },
    "Mamba2": {
        **_SHARED,
        "conv_init": float,
        **dict.fromkeys(("d_conv", "d_ssm"), int),
        **dict.fromkeys(("A_init_range", "dt_limit"), tuple),
        **dict.fromkeys(("D_has_hdim", "rmsnorm", "norm_before_gate", "bias", "conv_bias", "use_mem_eff_path"), bool),
    },
}
# Keys without effect that get no warning.
_IGNORED = {"Mamba3": ("fuse_pregate_headwise_norm", "dropout", "n_layer"), "Mamba2": ("sequence_parallel",)}
_ONLY = f"this package has only {' and '.join(map(repr, _LAYER_ARGUMENTS))}"
_REQUIRED = ("d_model", "n_layer", "vocab_size")


@dataclass
class Mamba3Config:
    """The entries of a checkpoint's `config.json`, under their names there.

    The model has `n_layer` blocks of width `d_model`, with the `d_intermediate`, `rms_norm` and `residual_in_fp32` of
    `Block`. `ssm_cfg` holds arguments of `Mamba3`, or of `Mamba2` if its "layer" is "Mamba2". The layers in
    `attn_layer_idx` have `MHA` or the user's mixers, which get the keywords `attn_cfg`. `vocab_size` is rounded up to a
    multiple of `pad_vocab_size_multiple`, and with `tie_embeddings` the head shares the embedding's weight. `mhc_mult`
    > 1 makes that many copies of the residual stream, joined by hyper-connections. `fused_add_norm` changes no result.
    `extra` holds a file's other entries, which are saved back as they are.
    """

    d_model: int
    n_layer: int
    vocab_size: int
    _: KW_ONLY
    d_intermediate: int = 0
    ssm_cfg: dict[str, Any] = field(default_factory=dict)
    attn_layer_idx: list[int] = field(default_factory=list)
    attn_cfg: dict[str, Any] = field(default_factory=dict)
    rms_norm: bool = True
    residual_in_fp32: bool = True
    fused_add_norm: bool = True
    pad_vocab_size_multiple: int = 8
    tie_embeddings: bool = True
    mhc_mult: int = 1
    extra: dict[str, Any] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        for name in (*_REQUIRED, "pad_vocab_size_multiple"):
            setattr(self, name, _integer(name, getattr(self, name), 1))
        self.d_intermediate = _integer("d_intermediate", self.d_intermediate, 0)
        self.mhc_mult = _integer("mhc_mult", self.mhc_mult, 1, MAX_COPIES)
        for name in ("rms_norm", "residual_in_fp32", "fused_add_norm", "tie_embeddings"):
            _expect(name, getattr(self, name), bool, "true or false")
        for name in ("ssm_cfg", "attn_cfg", "extra"):
            _expect(name, getattr(self, name), Mapping, "a dictionary")
            setattr(self, name, dict(getattr(self, name)))
        _expect("attn_layer_idx", self.attn_layer_idx, (list, tuple, range), "a list of layers")
        self.attn_layer_idx = sorted({_integer("attn_layer_idx", i, 0, self.n_layer - 1) for i in self.attn_layer_idx})

        layer = self.ssm_cfg.get("layer", LAYER)
        if not isinstance(layer, str) or layer not in _LAYER_ARGUMENTS:
            raise ValueError(f"ssm_cfg.layer is {layer!r}, but {_ONLY}")
        kinds = _LAYER_ARGUMENTS[layer]
        self.ssm_cfg = {"layer": layer} | {
            key: _layer_argument(key, x, kinds.get(key)) for key, x in self.ssm_cfg.items()
        }
        warn_unknown("ssm_cfg", self.ssm_cfg, {"layer", *kinds, *_IGNORED[layer]})

    @property
    def padded_vocab_size(self) -> int:
        """The width of the logits."""
        return self.vocab_size + -self.vocab_size % self.pad_vocab_size_multiple

    @property
    def tie_word_embeddings(self) -> bool:
        """`tie_embeddings`, under the name that transformers and PEFT use."""
        return self.tie_embeddings

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> "Mamba3Config":
        """The configuration in `entries`, the contents of a `config.json`. A null counts as left out."""
        _expect("the configuration", entries, Mapping, "a dictionary")
        names = {f.name for f in fields(cls)} - {"extra"}
        known = {name: x for name, x in entries.items() if name in names and x is not None}
        if missing := [name for name in _REQUIRED if name not in known]:
            raise ValueError(f"the configuration lacks {', '.join(missing)}")
        config = cls(**known, extra={name: x for name, x in entries.items() if name not in names})
        if "layer" not in known.get("ssm_cfg", {}):
            raise ValueError(f"ssm_cfg.layer is left out, which means 'Mamba1', but {_ONLY}")
        return config

    def to_dict(self) -> dict[str, Any]:
        """The contents of its `config.json`.

        `mhc_mult` is left out if it is 1.
        """
        entries = asdict(self)
        if self.mhc_mult == 1:  # `mamba_ssm` refuses an entry that it does not know
            del entries["mhc_mult"]
        return for_peft(entries.pop("extra") | entries)


def layer_arguments(config: Mamba3Config) -> dict[str, Any]:
    """The keywords that `config` gives each Mamba3, or each Mamba2."""
    known = _LAYER_ARGUMENTS[config.ssm_cfg["layer"]]
    return {name: x for name, x in config.ssm_cfg.items() if name in known and x is not None}


def read_config(path: Path) -> Mamba3Config:
    """The configuration in the file `path`. Any fault of its contents is a ValueError that names the file."""
    try:
        entries = json.loads(path.read_bytes())  # given bytes, json finds the encoding and skips a byte-order mark
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    try:
        return Mamba3Config.from_dict(entries)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _layer_argument(name: str, x: Any, kind: type | None) -> Any:
    label = f"ssm_cfg.{name}"
    if kind is None or x is None:
        return x
    if kind is int:
        return _integer(label, x, 1)
    if kind is tuple:
        if not (isinstance(x, (list, tuple)) and len(x) == 2 and all(isinstance(end, (int, float)) for end in x)):
            raise TypeError(f"{label} must be a pair of numbers, got {x!r:.80}")
        return list(x)  # as it comes back from JSON
    if kind is bool:
        _expect(label, x, bool, "true or false")
    else:
        _expect(label, x, (int, float), "a number")
        if not 0 <= x <= MAX_SIZE:
            raise ValueError(f"{label} must be from 0 to {MAX_SIZE}, got {x!r}")
    return x


def _integer(name: str, x: Any, least: int, most: int = MAX_SIZE) -> int:
    _expect(name, x, (int, float), "an integer")
    if not least <= x <= most or x != math.floor(x):
        raise ValueError(f"{name} must be an integer from {least} to {most}, got {x!r}")
    return int(x)


def _expect(name: str, x: Any, kind: type | tuple[type, ...], wanted: str) -> None:
    if not isinstance(x, kind) or (isinstance(x, bool) and kind is not bool):
        raise TypeError(f"{name} must be {wanted}, got {x!r:.80}")
