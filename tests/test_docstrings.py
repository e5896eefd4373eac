"""Every public function and class describes its arguments, and its examples run."""

import doctest
import inspect
import re

import pytest
import torch

from harness import mamba3


def members(module, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from members(value, f"{prefix}{name}.")
        elif callable(value):
            yield prefix + name, value


PUBLIC = dict(members(mamba3))
WITH_EXAMPLES = [name for name, value in PUBLIC.items() if ">>>" in (value.__doc__ or "")]


def description(value):
    """A docstring may leave arguments to another public name's: "The arguments are those of `forward`"."""
    text = " ".join(value.__doc__.split())
    for other in re.findall(r"arguments are those of `(?:mamba3\.)?([\w.]+)`", text):
        text += description(PUBLIC[min((name for name in PUBLIC if f".{name}".endswith(f".{other}")), key=len)])
    return text


def undescribed(value):
    parameters = inspect.signature(value).parameters.values()
    named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [name for name in named if not re.search(rf"\b{name}\b", description(value))]


def test_every_argument_is_described():
    assert [name for name, value in PUBLIC.items() if not value.__doc__] == []
    assert {name: missing for name, value in PUBLIC.items() if (missing := undescribed(value))} == {}


def test_the_main_entries_have_examples():
    assert {"forward", "step", "Mamba3", "Mamba3LM", "ssd.mamba_chunk_scan_combined"} <= set(WITH_EXAMPLES)


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_runs(name):
    scope = {"torch": torch, "mamba3": mamba3}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), scope, name, None, None)
    assert doctest.DocTestRunner().run(example).failed == 0
