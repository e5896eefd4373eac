"""Print the release workflow's matrix as JSON: each variant that its runner can test, with the torch and the Python."""

import argparse
import json
import re
import sys
from pathlib import Path

# kernel-builder has two forms of name: `…-cu130-x86_64-linux` and `…-cuda-13.0-cpython-3.9-abi3-x86_64-linux`.
BACKEND = re.compile(r"-(cpu|cu\d+|cuda-\d+\.\d+|rocm(?:\d+|-\d+\.\d+))(?:-cpython-3\.(\d+)-\w+)?(?:-|$)")
PYTHON_MINOR = 12  # unless a variant needs a later one


def rows(folder: Path) -> list[dict[str, str]]:
    """`torch` is the name of PyTorch's index of wheels. The runner has no AMD GPU."""
    found = []
    for name in sorted(path.name for path in folder.glob("[!.]*") if path.is_dir()):
        match = BACKEND.search(name)
        if match is None:
            sys.exit(f"error: {name} names no backend that is known here, and would be uploaded untested")
        if not match[1].startswith("rocm"):
            index = match[1].replace("cuda-", "cu").replace(".", "")
            found.append({"variant": name, "torch": index, "python": f"3.{max(PYTHON_MINOR, int(match[2] or 0))}"})
    if all(row["torch"] == "cpu" for row in found):
        sys.exit(f"error: {folder} has no variant for CUDA")
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parents[1] / "build", help="of variants")
    print(json.dumps(rows(parser.parse_args().folder)))
