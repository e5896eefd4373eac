"""Between the records that our functions take and the flat lists that torch's operators take.

pytree cannot serve: it would go by values and not by annotations, so a record that is None would change the length.
"""

from collections.abc import Iterable, Sequence
from types import NoneType, UnionType
from typing import Any, get_args, get_type_hints

from torch import Tensor


class Signature:
    """Named, annotated values, of which a NamedTuple stands for its fields.

    A field is called `<record>_<field>`, except that with `bare_first` those of the first value keep their own names.
    """

    def __init__(self, annotations: Iterable[tuple[str, Any]], bare_first: bool = False) -> None:
        self.types: dict[str, Any] = {}  # of the flat values, by name
        self.members: dict[str, list[str]] = {}  # the flat names of each value
        self.parts: list[tuple[Any, int, int, bool]] = []  # a record's class or None, its span, and if it may be None
        for name, annotation in annotations:
            kinds = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
            record, may_be_none = kinds[0] if hasattr(kinds[0], "_fields") else None, NoneType in kinds
            flat = {name: annotation}
            if record is not None:
                prefix = "" if bare_first and not self.parts else f"{name}_"
                flat = {prefix + x: kind | None if may_be_none else kind for x, kind in get_type_hints(record).items()}
            self.parts.append((record, len(self.types), len(self.types) + len(flat), may_be_none))
            self.members[name] = list(flat)
            self.types |= flat
        self.names = list(self.types)
        self.has_records = any(record for record, *_ in self.parts)
        self.tensors = [name for name, kind in self.types.items() if kind in (Tensor, Tensor | None)]

    def flatten(self, values: Sequence[Any]) -> Sequence[Any]:
        if not self.has_records:
            return values
        flat: list[Any] = []
        for value, (record, start, stop, _) in zip(values, self.parts, strict=True):
            flat.extend((value,) if record is None else [None] * (stop - start) if value is None else value)
        return flat

    def group(self, flat: Sequence[Any]) -> list[Any]:
        """The inverse of `flatten`."""
        values = []
        for record, start, stop, may_be_none in self.parts:
            if record is None:
                values.append(flat[start])
            elif may_be_none and all(x is None for x in flat[start:stop]):
                values.append(None)
            else:
                values.append(record(*flat[start:stop]))
        return values
