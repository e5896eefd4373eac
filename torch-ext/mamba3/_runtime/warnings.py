"""Warnings that point at the user's line, however deep in the package they arise."""

import sys
import warnings
from types import FrameType

_PACKAGE = __name__.rpartition("._runtime.")[0]  # each build has its own name
# The modules whose frames lie between a user's call and a warning. Code that torch generates may have no name.
_BETWEEN = (f"{_PACKAGE}.", "torch.", "contextlib.", "dataclasses.", ".")

_warned: set[str] = set()


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    level, frame = 2, sys._getframe(1)
    while frame.f_back is not None and _is_between(frame):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def warn_once(message: str) -> None:
    """Once in a process. Python's own filter would repeat it for each line that calls the package."""
    if message not in _warned:
        _warned.add(message)
        warn(message)


def warn_slower(reason: str) -> None:
    warn_once(f"mamba3 takes a slower path: {reason}")


def _is_between(frame: FrameType) -> bool:
    return f"{frame.f_globals.get('__name__', '')}.".startswith(_BETWEEN)
