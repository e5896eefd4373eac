"""The public names and signatures of version 1. A line of version_1.txt may gain optional arguments, and no more."""

import inspect
from pathlib import Path

from harness import mamba3
from printed import signature


def describe(name, value):
    if inspect.ismodule(value):
        for member in sorted(value.__all__):
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value):
        yield name + signature(value) if "__init__" in vars(value) or "__new__" in vars(value) else name
        for member in sorted(vars(value)):
            if not member.startswith("_") or member == "__call__":
                yield from describe(f"{name}.{member}", getattr(value, member))
    else:
        yield name + signature(value) if inspect.isroutine(value) else name


def test_the_public_api_is_version_1s():
    assert list(describe("mamba3", mamba3)) == Path(__file__).with_name("version_1.txt").read_text().splitlines()
