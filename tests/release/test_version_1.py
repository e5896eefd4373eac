"""The public names and signatures of version 1. A line of version_1.txt may gain optional arguments, and no more."""

import inspect
from pathlib import Path

import pytest

from harness import mamba3
from printed import signature


def promised(hf):
    lines = Path(__file__).with_name("version_1.txt").read_text().splitlines()
    return [line for line in lines if line.startswith("mamba3.hf.") == hf]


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


def describe_hf():
    """transformers adds members to these classes, and owns the configuration's constructor."""
    for name in sorted(mamba3.hf.__all__):
        value = getattr(mamba3.hf, name)
        yield f"mamba3.hf.{name}" + ("" if name == "Mamba3Config" else signature(value))
        if hasattr(value, "forward"):
            yield f"mamba3.hf.{name}.forward{signature(value.forward)}"


def test_the_public_api_is_version_1s():
    assert list(describe("mamba3", mamba3)) == promised(hf=False)


def test_the_names_for_transformers_are_version_1s():
    """`hf` is not in the package's `__all__`, since it needs transformers."""
    pytest.importorskip("transformers")
    assert list(describe_hf()) == promised(hf=True)
