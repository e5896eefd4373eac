"""The checks of arguments. The wrong kind of thing is a TypeError, and the wrong shape, device or value a ValueError.

torch.compile traces them: they read metadata only, and build no message unless they fail.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .precision import FLOATS

INTEGERS = (torch.int32, torch.int64)

_REMEMBERED = 256  # calls that passed, in each `Shapes`

Sizes = dict[str, Any]  # by the name of an axis; "..." has a tuple
Place = tuple[str, torch.device]  # a device, and whose it is


class Spec(NamedTuple):
    """What one tensor must be. In `Shapes`, a string alone stands for a required floating tensor."""

    axes: str  # "B, S, H", with " | " between alternatives of different ranks
    dtypes: Sequence[torch.dtype] = FLOATS
    optional: bool = False


def optional(axes: str, dtypes: Sequence[torch.dtype] = FLOATS) -> Spec:
    return Spec(axes, dtypes, optional=True)


class Shapes:
    """The tensors of a call, by name: their axes and dtypes. All must be on the device of `beside`, or of the first.

    The first tensor that has an axis sets its size, and later ones must agree. An axis may also be a number, a leading
    "..." for any number of axes, or a key of `where`, whose function computes it from the sizes set so far.
    The axes in `positive` must not be empty.

        _SHAPES = Shapes(
            {"x": "B, C, S", "weight": "C, W", "initial": optional("B, C, W - 1")},
            where={"W - 1": lambda sizes: sizes["W"] - 1},
        )
        W = _SHAPES.check(x, weight, initial)["W"]
    """

    def __init__(
        self,
        tensors: Mapping[str, str | Spec],
        *,
        beside: str | None = None,
        where: Mapping[str, Callable[[Sizes], Any]] | None = None,
        positive: Sequence[str] = (),
    ) -> None:
        self.beside, self.where, self.positive = beside or next(iter(tensors)), dict(where or {}), tuple(positive)
        self.position = list(tensors).index(self.beside)
        self.entries = []
        for name, given in tensors.items():
            spec = Spec(given) if isinstance(given, str) else given
            forms = [tuple(form.split(", ")) if form else () for form in spec.axes.split(" | ")]
            self.entries.append((name, forms, tuple(spec.dtypes), spec.optional))
        self._passed: dict[Any, Sizes] = {}

    def check(self, *tensors: Any, sizes: Sizes | None = None, owner: str = "", beside: Place | None = None) -> Sizes:
        """Takes the tensors in the order declared, and any `sizes` that are set already. Returns all sizes.

        With an `owner`, an error speaks of "x of owner". `beside` names the device, if none of the tensors sets it.
        An eager call like one that passed costs only a lookup.
        """
        if torch.compiler.is_compiling():
            return self._check(tensors, sizes, owner, beside)
        try:
            key = *[x is None or (x.shape, x.dtype, x.device) for x in tensors], sizes and tuple(sizes.items()), beside
            found = self._passed.get(key)
        except (AttributeError, TypeError):  # not a tensor, or a symbolic size
            return self._check(tensors, sizes, owner, beside)
        if found is None:
            if len(self._passed) >= _REMEMBERED:
                self._passed.clear()
            found = self._passed[key] = self._check(tensors, sizes, owner, beside)
        return found.copy()

    def _check(self, tensors: Sequence[Any], sizes: Sizes | None, owner: str, beside: Place | None) -> Sizes:
        found, of, anchor = {} if sizes is None else dict(sizes), owner and f" of {owner}", tensors[self.position]
        if beside is None:
            anchor = anchor if isinstance(anchor, Tensor) else check_tensor(self.beside + of, anchor)
            beside = self.beside, anchor.device
        for x, (name, forms, dtypes, may_be_none) in zip(tensors, self.entries, strict=True):
            if x is not None or not may_be_none:
                check_device(name + of, check_tensor(name + of, x, dtypes), *beside)
                self._match(name + of, x.shape, forms, found)
        return found

    def _match(self, name: str, shape: torch.Size, forms: list[tuple[str, ...]], sizes: Sizes) -> None:
        """Set the sizes that this shape is the first to give, and compare the others."""
        for axes in forms:
            given: Sequence[Any] = shape
            if axes and axes[0] == "..." and (lead := len(shape) - len(axes) + 1) >= 0:
                given = (tuple(shape[:lead]), *shape[lead:])
            if len(given) != len(axes):
                continue
            agrees = True
            for axis, size in zip(axes, given):  # noqa: B905
                if axis not in sizes:
                    sizes[axis] = self._fixed(axis, sizes) if axis in self.where or axis.isdigit() else size
                if (axis == "..." and len(sizes[axis]) != len(size)) or sizes[axis] != size:
                    agrees = False
                elif axis in self.positive and size == 0:
                    needs = " and ".join(f"{x} ≥ 1" for x in axes if x in self.positive)
                    raise ValueError(f"{name} must have {needs}, got ({', '.join(axes)}) = {tuple(shape)}")
            if agrees:
                return
        wanted = [self._describe(axes, sizes) for axes in forms]
        if len(forms) == 1 and "=" not in wanted[0]:
            raise ValueError(f"{name} must have the axes {wanted[0]}, got shape {tuple(shape)}")
        raise ValueError(f"{name} must have shape {' or '.join(wanted)}, got {tuple(shape)}")

    def _fixed(self, axis: str, sizes: Sizes) -> Any:
        return int(axis) if axis.isdigit() else self.where[axis](sizes)

    def _describe(self, axes: tuple[str, ...], sizes: Sizes) -> str:
        """Such as "(B, S) = (2, 9)", or without the sizes if one of them is still free."""
        text, shape = f"({', '.join(axes)}{',' * (len(axes) == 1)})", list[Any]()
        for axis in axes:
            if not (axis in sizes or axis in self.where or axis.isdigit()):
                return text
            size: Any = sizes[axis] if axis in sizes else self._fixed(axis, sizes)
            shape += size if axis == "..." else [size]
        return f"{text} = {tuple(shape)}"


def check_tensor(name: str, x: object, dtypes: Sequence[torch.dtype] = FLOATS) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in dtypes:
        *others, last = [str(dtype).removeprefix("torch.") for dtype in dtypes]
        raise TypeError(f"{name} must be {', '.join(others)}{' or ' if others else ''}{last}, got {x.dtype}")
    return x


def check_device(name: str, x: Tensor, beside: str, device: torch.device) -> None:
    if x.device != device:
        raise ValueError(f"{name} must be on {beside}'s device, {device}, got {x.device}")


def check_unexpanded(name: str, x: Tensor) -> None:
    strides = x.stride()
    if 0 in strides and any(size > 1 and step == 0 for size, step in zip(x.shape, strides, strict=True)):
        raise ValueError(f"{name} is updated in place, so it must not be expanded; got strides {strides}")


def check_count(name: str, x: int) -> int:
    if not isinstance(x, (int, torch.SymInt)) or isinstance(x, bool):
        raise TypeError(f"{name} must be an int, got {type(x).__name__}")
    if x < 1:
        raise ValueError(f"{name} must be at least 1, got {x}")
    return x


def check_number(name: str, x: float, least: float | None = None) -> float:
    """x as a float. With `least`, NaN is refused too."""
    if not isinstance(x, (float, int)):
        raise TypeError(f"{name} must be a number, got {type(x).__name__}")
    if least is not None and not x >= least:
        raise ValueError(f"{name} must be at least {least}, got {x}")
    return float(x)
