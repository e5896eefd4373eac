import importlib
from types import SimpleNamespace

import pytest

from strangers import ROOT


@pytest.fixture
def recipe(monkeypatch):
    """The modules under scripts/. They are imported late, because kernel-builder collects the tests without them."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    names = ("archs", "errors", "plan", "project", "steps", "toolchain", "wheel")
    modules = {name: importlib.import_module(f"recipe.{name}") for name in names}
    return SimpleNamespace(**modules, **{name: importlib.import_module(name) for name in ("check_binary", "matrix")})
