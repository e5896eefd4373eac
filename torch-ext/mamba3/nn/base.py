"""What generation, checkpoints and context parallelism know of a language model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from .backbone import Backbone
from .cache import Cache
from .config import Mamba3Config
from .peft import is_adapter, untie_at_merge
from .wrappers import unwrapped


class LanguageModel(nn.Module):
    """A backbone and a head. If the two share a weight, they go on sharing it when they are moved or loaded."""

    config: Mamba3Config
    backbone: Backbone
    lm_head: nn.Linear
    device: Any
    allocate_inference_cache: Callable[..., Cache]

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_post_hook(_tie_again)

    def __setattr__(self, name: str, value: Any) -> None:
        """PEFT replaces the head to put an adapter on it, and again to take that off."""
        was_adapted = name == "lm_head" and is_adapter(self._modules.get(name))
        super().__setattr__(name, value)
        if name != "lm_head" or not self.config.tie_embeddings:
            return
        if is_adapter(value) and not is_adapter(self.backbone.embedding):
            untie_at_merge(value, self.backbone.embedding)
        elif was_adapted and not self._tied():
            self.config = replace(self.config, tie_embeddings=False)

    def _tied(self) -> bool:
        return getattr(self.lm_head, "weight", None) is self.backbone.embedding.weight

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """A move to or from the meta device makes a new parameter for each module, which would undo the tie."""
        tied = self._tied()
        super()._apply(*args, **kwargs)
        if tied and not self._tied():
            unwrapped(self.lm_head).weight = self.backbone.embedding.weight
        return self


def _tie_again(model: LanguageModel, _: object) -> None:
    """Loading by assignment wraps one tensor in two parameters, which would each get a part of its gradient."""
    head, embedding = getattr(model.lm_head, "weight", None), model.backbone.embedding.weight
    if not (model.config.tie_embeddings and type(head) is nn.Parameter and head is not embedding):
        return
    if head.device == embedding.device and not head.is_meta and head.is_set_to(embedding):
        unwrapped(model.lm_head).weight = embedding
