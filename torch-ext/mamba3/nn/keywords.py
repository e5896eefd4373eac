"""The warning about keywords that are accepted for the sake of `mamba_ssm`'s callers, and have no effect."""

from collections.abc import Collection, Iterable

import torch

from .._runtime.notices import warn


def warn_unknown(owner: str, given: Iterable[str], known: Collection[str] = ()) -> None:
    unknown = [name for name in given if name not in known]
    if unknown and not torch.compiler.is_compiling():  # a warning would break the graph
        warn(f"{owner} ignores the unknown keyword{'s' * (len(unknown) > 1)} {', '.join(map(repr, unknown))}")
