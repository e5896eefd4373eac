import inspect

import pytest

from harness import mamba3

pytestmark = pytest.mark.kernels_ci


def test_public_names():
    assert sorted(mamba3.__all__) == [
        "Block",
        "Cache",
        "FAKE_OPS",
        "Mamba3",
        "Mamba3Config",
        "Mamba3LM",
        "State",
        "forward",
        "graphs",
        "mamba3_mimo",
        "mamba3_siso_combined",
        "reference",
        "step",
    ]
    assert sorted(mamba3.graphs.__all__) == ["GraphManager", "capture", "default_manager"]
    assert mamba3.State._fields == ("angle", "ssm", "k", "v")


def test_reference_takes_the_arguments_of_forward():
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(mamba3.reference.forward) == [p for p in parameters(mamba3.forward) if p[0] != "backend"]
