"""`report` says what the calls themselves do."""

import io
from pathlib import Path

import pytest
import torch

from harness import DEVICE, GPU, PER_TOKEN, SCALARS, Case, draw, mamba3
from printed import reported


def report(**arguments):
    file = io.StringIO()
    assert mamba3.report(**arguments, file=file) is None
    return reported(file.getvalue())


@pytest.mark.kernels_ci
def test_it_prints_the_variant_the_versions_and_the_device(capsys):
    mamba3.report()
    assert capsys.readouterr().out.startswith(
        f"mamba3:        version 1, build {mamba3.FAKE_OPS[0].partition('::')[0]}\n"
    )
    lines = report()
    assert lines["variant"] == Path(mamba3.__file__).parent.name
    assert lines["torch"].startswith(torch.__version__) and "kernels 0." in lines["packages"]
    assert (torch.cuda.get_device_name() if GPU else "cpu") in lines["device"]
    assert lines["forward"].startswith("cuda: " if GPU else "portable: ")
    assert report(device="cpu")["step"].startswith("portable: ")


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("sizes", "dtype", "forward", "step"),
    [
        ({}, torch.bfloat16, None, None),
        ({}, torch.float32, None, None),
        ({}, torch.float64, "got torch.float64", "float64"),
        ({"R": 9}, torch.float16, "got R = 9", "got R = 9"),
        ({"N": 272}, torch.float16, "got N = 272", None),
        ({"P": 20}, torch.bfloat16, None, "got P = 20"),
    ],
)
def test_the_backend_and_the_reason_are_the_calls_own(backend, sizes, dtype, forward, step):
    sizes = {"B": 1, "S": 3, "H": 1, "P": 64, "N": 64, "R": 1} | sizes
    lines = report(**sizes, dtype=dtype, device=DEVICE)
    for name, reason in (("forward", forward), ("step", step)):
        assert lines[name].startswith("portable: ") and reason in lines[name] if reason else "cuda: " in lines[name]
    inputs = draw(Case(**sizes), dtype).inputs
    token = {name: x.select(2 if name in SCALARS else 1, 0) for name, x in inputs.items() if name in PER_TOKEN}
    state = mamba3.State.zeros(1, **{name: sizes[name] for name in "HPNR"}, Na=Case.Na, dtype=dtype, device=DEVICE)
    for name, arguments in (("forward", inputs), ("step", inputs | token | {"state": state})):
        try:
            getattr(mamba3, name)(**arguments, backend=backend)
            assert lines[name].startswith("cuda: ")
        except RuntimeError as error:
            assert str(error).endswith(lines[name].removeprefix("portable"))


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_a_shape_too_large_for_memory_is_not_allocated(backend):
    assert "B · S < 2²⁹" in report(B=2**10, S=2**20)["forward"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"P": 0}, ValueError, "P must be at least 1, got 0"),
        ({"S": 2048.0}, TypeError, "S must be an int, got float"),
        ({"dtype": "bfloat16"}, TypeError, "dtype must be one of .* got 'bfloat16'"),
        ({"device": "cuda:99"}, ValueError, "device is cuda:99, but torch finds no such GPU"),
    ],
)
def test_bad_arguments_print_nothing(capsys, arguments, error, message):
    with pytest.raises(error, match=message):
        mamba3.report(**arguments)
    assert capsys.readouterr().out == ""
