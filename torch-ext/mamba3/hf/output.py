"""The output of a training step, whose logits are computed only if they are read."""

from typing import Any

from transformers.modeling_outputs import CausalLMOutputWithPast

from ..nn.output import Output


class TrainingOutput(CausalLMOutputWithPast):
    """Under "logits" it stores an `Output`, which an attribute or an index resolves.

    `items` and `values` show what is stored. accelerate copies those at every step, and would cast real logits.
    """

    @property
    def logits(self) -> Any:
        return _resolved(self.__dict__["logits"])

    @logits.setter
    def logits(self, value: Any) -> None:
        self.__dict__["logits"] = value

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return _resolved(super().__getitem__(key))
        names = list(self.keys())[key]
        return tuple(self[name] for name in names) if isinstance(key, slice) else self[names]

    def get(self, key: str, default: Any = None) -> Any:
        return _resolved(super().get(key, default))


def _resolved(x: Any) -> Any:
    return x.logits if isinstance(x, Output) else x
