import pytest

from harness import GPU, mamba3


@pytest.fixture
def launched(request, monkeypatch):
    """The names of the compiled operators that were called."""
    if not GPU:
        request.getfixturevalue("emulator")
    ops, names = mamba3._runtime.compiled.ops, []
    spy = type("Spy", (), {"__getattr__": lambda _, name: names.append(name) or getattr(ops, name)})
    monkeypatch.setattr(mamba3._runtime.compiled, "ops", spy())
    return names
