"""The mark by which training scripts exempt a parameter from weight decay."""

from typing import Any

from torch import nn


class PartlyUndecayed(nn.Module):
    """Keeps `_no_weight_decay = True` on the parameters named in `_undecayed`, once `mark_undecayed` has put it there.

    Leaving the meta device, loading by assignment and copying all make new parameters, without the mark.
    """

    _undecayed: tuple[str, ...] = ()

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_post_hook(mark_undecayed)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        mark_undecayed(self)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        mark_undecayed(self)


def mark_undecayed(module: PartlyUndecayed, *_: object) -> None:
    for name in module._undecayed:
        getattr(module, name)._no_weight_decay = True
