"""What PEFT asks of a model's configuration."""

import sys
from collections import OrderedDict
from typing import Any


class _Entries(dict[str, Any]):
    """It answers under transformers' name for the tie, but does not list it: `mamba_ssm` would refuse such a file."""

    def get(self, name: str, default: Any = None) -> Any:
        return super().get("tie_embeddings" if name == "tie_word_embeddings" else name, default)

    def __reduce__(self) -> Any:
        return OrderedDict(self).__reduce__()  # a pickled class would carry the module name of one build


def for_peft(entries: dict[str, Any]) -> dict[str, Any]:
    """PEFT learns of a tied head from `config.to_dict()`. Others get a plain dictionary, which YAML writers need."""
    return _Entries(entries) if "peft" in sys.modules else entries
