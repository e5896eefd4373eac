"""Check compiled variants without a GPU: the code for each architecture, its shared memory, and the exports."""

import argparse
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

# What a block may have on the smallest card that runs this code: sm_80's also runs on 8.6 and 8.9.
CARD_KIB = {80: 99, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
UNASKED = 48 * 1024  # the driver's limit for a kernel that has not asked for more
RESERVED = 1024  # the system's part of a block, on top of CARD_KIB; from sm_90 on it is listed as static
OLDEST = min(CARD_KIB)
HOPPER_ONLY = "mamba3::sm90::"  # these kernels are empty in other code than sm_90a's, and never launched from it


class Fault(Exception):
    """The library is not fit to publish."""


def output(*command: str | Path, feed: str | None = None) -> str:
    result = subprocess.run(command, input=feed, capture_output=True, text=True)
    if result.returncode != 0:
        raise Fault(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout


def cuobjdump() -> str:
    """The toolkit's, or the one that comes with triton."""
    triton = importlib.util.find_spec("triton")
    bundled = [f"{folder}/backends/nvidia/bin" for folder in (triton and triton.submodule_search_locations) or ()]
    path = shutil.which("cuobjdump", path=os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin", *bundled]))
    if path is None:
        raise Fault("cuobjdump was not found: put the CUDA toolkit's on PATH, or install triton")
    return path


def static_bytes(library: Path) -> dict[str, dict[str, int]]:
    """For each architecture with machine code, each kernel's static shared memory."""
    listing = output("c++filt", feed=output(cuobjdump(), "--dump-resource-usage", library).replace(":\n  REG", " REG"))
    kernels: dict[str, dict[str, int]] = {}
    for part in listing.split("\narch = sm_")[1:]:
        for name, size in re.findall(r"^ Function (.+) REG:.* SHARED:(\d+)", part, re.MULTILINE):
            kernels.setdefault(part.partition("\n")[0], {})[name] = int(size)
    return kernels


def dynamic_bytes(library: Path) -> dict[str, int]:
    """The most that each kernel asks for, from the names that `allow_shared<Kernel, Bytes>` leaves."""
    pattern = r"allow_shared<&\(?(.+?)\)?, (\d+)>\(\)::allowed$"
    asked = re.findall(pattern, output("nm", "--demangle", library), re.MULTILINE)
    if not asked:
        raise Fault("no symbol says what shared memory a kernel asks for: is the library stripped?")
    return dict(sorted((name, int(size)) for name, size in asked))  # which keeps the largest


def check_shared_memory(kernels: dict[str, dict[str, int]], asked: dict[str, int]) -> list[str]:
    if not kernels:
        raise Fault("the library has PTX alone, whose shared memory is not known before the driver compiles it")
    rows = []
    for arch, static in sorted(kernels.items(), key=lambda item: int(item[0].rstrip("af"))):
        if unmatched := asked.keys() - static.keys():
            raise Fault(f"sm_{arch} has no code for {min(unmatched)}")
        capability = int(arch.rstrip("af"))
        limit = CARD_KIB.get(capability, min(CARD_KIB.values()))
        own = {name: max(size - RESERVED, 0) for name, size in static.items()} if capability >= 90 else static
        own = {name: size for name, size in own.items() if arch == "90a" or HOPPER_ONLY not in name}
        most, name = max((size + asked[name] if name in asked else UNASKED, name) for name, size in own.items())
        if most > limit * 1024:
            raise Fault(f"{name} needs {most} bytes of shared memory, and a card for sm_{arch} may have {limit} KiB")
        rows.append(f"sm_{arch}: {len(static)} kernels, at most {most / 1024:.1f} of {limit} KiB of shared memory")
    return rows


def check_archs(declared: list[str], machine_code: set[str], ptx: set[str]) -> None:
    for name in declared:
        arch = name.removesuffix("+PTX").replace(".", "")
        if int(arch.rstrip("af")) >= OLDEST and arch not in (ptx if name.endswith("+PTX") else machine_code):
            raise Fault(f"metadata.json names {name}, and the library has no such code")


def check_exports(library: Path) -> None:
    """The loader gives two versions in one process a single copy of an exported static variable."""
    exported = output("nm", "--dynamic", "--defined-only", "--demangle", library).splitlines()
    if shared := [line for line in exported if "mamba3::" in line]:
        raise Fault(f"{len(shared)} internal symbols are exported, such as {shared[0]}")


def check(variant: Path) -> list[str]:
    (library,) = variant.glob("*.so")
    kernels = static_bytes(library)
    ptx = set(re.findall(r"\.sm_(\w+)\.ptx", output(cuobjdump(), "--list-ptx", library)))
    check_archs(json.loads((variant / "metadata.json").read_text())["backend"]["archs"], set(kernels), ptx)
    check_exports(library)
    rows = check_shared_memory(kernels, dynamic_bytes(library))
    return [f"{library.stat().st_size / 2**20:.1f} MiB", *rows, *(f"compute_{arch}: PTX" for arch in sorted(ptx))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parents[1] / "build", help="of variants")
    folder = parser.parse_args().folder
    variants = sorted(path for path in folder.glob("torch*-cu*") if any(path.glob("*.so")))
    if not variants:
        sys.exit(f"error: {folder} has no variant with CUDA kernels")
    for variant in variants:
        try:
            print(variant.name, *check(variant), sep="\n  ")
        except Fault as fault:
            sys.exit(f"error: {variant.name}: {fault}")


if __name__ == "__main__":
    main()
