"""What PEFT must learn of a tied head, and what keeps its merge from changing the embedding."""

import sys
from collections import OrderedDict
from functools import partial
from typing import Any

from torch import nn


class _Entries(dict[str, Any]):
    """It answers under transformers' name for the tie, but does not list it: `mamba_ssm` would refuse such a file."""

    def get(self, name: str, default: Any = None) -> Any:
        return super().get("tie_embeddings" if name == "tie_word_embeddings" else name, default)

    def __reduce__(self) -> Any:
        return OrderedDict(self).__reduce__()  # a pickled class would carry the module name of one build


def for_peft(entries: dict[str, Any]) -> dict[str, Any]:
    """PEFT learns of a tied head from `config.to_dict()`. Others get a plain dictionary, which YAML writers need."""
    return _Entries(entries) if "peft" in sys.modules else entries


def is_adapter(module: object) -> bool:
    return hasattr(module, "get_base_layer") and hasattr(module, "merge")


def untie_at_merge(adapter: Any, embedding: nn.Module) -> None:
    """PEFT merges in place. The head gets a weight of its own only then, so training holds no second copy."""
    adapter.merge = partial(_merge_untied, adapter, embedding)


def _merge_untied(adapter: Any, embedding: Any, *args: Any, **kwargs: Any) -> Any:
    head = adapter.get_base_layer()
    if head.weight is embedding.weight:
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    return type(adapter).merge(adapter, *args, **kwargs)
