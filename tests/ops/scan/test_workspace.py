"""The compiled operators' workspace, which Python allocates unless it is a small scan's."""

import pytest
import torch

from harness import STATEFUL, Case, Target, assert_same_bits, draw, keywords, mamba3, needs_gpu, reversed_axes, run

CUDA = Target("cuda", torch.bfloat16)
on_the_kernels = pytest.mark.parametrize("backend", ["cuda"], indirect=True)


@pytest.mark.slow
@on_the_kernels
def test_results_do_not_depend_on_the_call_before(backend):
    """An operator is first offered what its last call needed, which may be too little, even for its copies."""
    small, large = draw(Case(S=3, H=1), torch.bfloat16), draw(STATEFUL, torch.bfloat16)
    copied = large.map(lambda _, x: reversed_axes(x))
    want = run(CUDA, large)
    for before in (small, large, copied):
        for problem in (large, copied):
            run(CUDA, before)
            assert_same_bits(run(CUDA, problem), want)


@on_the_kernels
def test_the_allocators_error_reaches_the_caller(backend, monkeypatch):
    allocate = torch.Tensor.new_empty

    def without_bytes(self, *size, dtype=None):
        if dtype is torch.uint8:
            raise torch.OutOfMemoryError("no workspace")
        return allocate(self, *size, dtype=dtype)

    arguments = keywords(draw(Case(), torch.bfloat16))
    arguments["v"] = reversed_axes(arguments["v"])  # without a copy, so small a call allocates for itself
    monkeypatch.setattr(torch.Tensor, "new_empty", without_bytes)
    with pytest.raises(torch.OutOfMemoryError, match="no workspace"):
        mamba3.forward(**arguments, backend="cuda")


@needs_gpu
@pytest.mark.parametrize("wanted", ["workspace", "copy"])
def test_a_full_card_raises_torchs_own_error(wanted, capfd):
    arguments = keywords(draw(Case(B=1, S=65536, H=16, norm=wanted == "workspace"), torch.bfloat16, "cuda"))
    if wanted == "copy":
        arguments |= {name: reversed_axes(arguments[name]) for name in "vz"}
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    room = 2 * arguments["v"].nbytes  # y fits, and the tables
    total = torch.cuda.get_device_properties("cuda").total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)
    try:
        # A new stream cannot use the gaps in the segments that hold the arguments.
        with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(torch.OutOfMemoryError):
            mamba3.forward(**arguments, backend="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert capfd.readouterr().err == ""
    assert mamba3.forward(**arguments, backend="cuda").isfinite().all()


@on_the_kernels
def test_a_small_scan_needs_no_workspace_from_python(backend, monkeypatch):
    arguments = keywords(draw(Case(S=3, H=1), torch.bfloat16))
    monkeypatch.setitem(mamba3._runtime.compiled._offers, "cuda_scan_forward", 2**20)  # as after a larger call
    want = mamba3.forward(**arguments, backend="cuda")
    monkeypatch.setattr(torch.Tensor, "new_empty", None)
    assert torch.equal(mamba3.forward(**arguments, backend="cuda"), want)


@needs_gpu
def test_a_small_scan_on_a_full_card_raises_torchs_own_error():
    """y fits in a cached large block, and the workspace would need a new segment of small ones."""
    arguments = keywords(draw(Case(B=1024, S=4, H=1, R=1, P=256, N=16, Na=4), torch.bfloat16, "cuda"))
    want = mamba3.forward(**arguments, backend="cuda")
    assert mamba3._runtime.compiled._offers.get("cuda_scan_forward", 0) == 0, "the workspace is not small"
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream()):
        pinned = torch.empty_like(want)  # its segment has room for y too
        total = torch.cuda.get_device_properties("cuda").total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**20) / total)
        try:
            torch.empty_like(pinned)
            with pytest.raises(torch.OutOfMemoryError):
                mamba3.forward(**arguments, backend="cuda")
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.equal(mamba3.forward(**arguments, backend="cuda"), want)
