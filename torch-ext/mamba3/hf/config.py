"""`mamba_ssm`'s `config.json` as a configuration of transformers."""

import os
from dataclasses import field, fields
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from ..nn import config as plain
from ..nn.checkpoints import remote

_ARCHITECTURE = [f.name for f in fields(plain.Mamba3Config) if f.name != "extra"]


class Mamba3Config(PreTrainedConfig):
    """The entries of the package's own `Mamba3Config`, under the same names, and those of transformers.

    `vocab_size` is rounded up to `pad_vocab_size_multiple`, since transformers takes it for the width of the logits; a
    file keeps the size that was given. `hidden_size`, `num_hidden_layers` and `tie_word_embeddings` are other names for
    `d_model`, `n_layer` and `tie_embeddings`. With `use_cache`, a call in eval mode returns a cache.
    """

    model_type = "mamba3_lm"  # transformers' own "mamba3" has other parameter names
    attribute_map = {"hidden_size": "d_model", "num_hidden_layers": "n_layer", "tie_word_embeddings": "tie_embeddings"}
    keys_to_ignore_at_inference = ["cache"]

    d_model: int = 768
    n_layer: int = 12
    vocab_size: int = 128256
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
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    auto_map: dict[str, str] = field(default_factory=dict)  # TRL reads it even if the file has none

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        checked = plain.Mamba3Config(**{name: getattr(self, name) for name in _ARCHITECTURE})
        for name in _ARCHITECTURE:
            setattr(self, name, getattr(checked, name))
        self._unpadded, self.vocab_size = checked.vocab_size, checked.padded_vocab_size

    def architecture(self) -> plain.Mamba3Config:
        """The same model's configuration for `Mamba3LM`."""
        return plain.Mamba3Config(**{name: getattr(self, name) for name in _ARCHITECTURE} | self._vocabulary())

    def _vocabulary(self) -> dict[str, Any]:
        """Entries that give `mamba_ssm` an embedding of `vocab_size` rows, which a resize may have made any number."""
        rows, multiple = self.vocab_size, self.pad_vocab_size_multiple
        if rows == self._unpadded + -self._unpadded % multiple:
            return {"vocab_size": self._unpadded}
        return {"pad_vocab_size_multiple": 1} if rows % multiple else {}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """A file must name its sizes and its layer, or the defaults would make it another model."""
        plain.Mamba3Config.from_dict(config_dict)
        entries = {name: x for name, x in config_dict.items() if x is not None or name not in _ARCHITECTURE}
        return super().from_dict(entries, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        entries = super().to_dict() | self._vocabulary() | {"tie_word_embeddings": self.tie_embeddings}  # for PEFT
        del entries["_unpadded"]
        return entries

    def to_diff_dict(self) -> dict[str, Any]:
        """The file's contents. They name the tie once, so that the two names cannot come to disagree."""
        return {name: x for name, x in super().to_diff_dict().items() if name != "tie_word_embeddings"}

    @classmethod
    def _encode_special_floats(cls, obj: Any) -> Any:
        return obj  # Mamba2's dt_limit may be infinite, which `Mamba3LM` reads as json writes it

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> None:
        """Writes `config.json`, and the file that its `auto_map` names."""
        self.auto_map = self.auto_map | remote.AUTO_MAP
        remote.write(Path(save_directory))
        super().save_pretrained(save_directory, push_to_hub, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoConfig") -> None:
        """Does nothing. transformers would copy this source file into every saved folder, where it cannot run."""
