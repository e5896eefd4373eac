"""Make the environment in which `make test-vllm` runs vLLM on a CPU.

It sees the packages of the interpreter that runs this script, torch among them, and changes none of them. Its own come
first: requirements-vllm.txt, and vLLM's official wheel without the binaries, which are for a GPU.
"""

import argparse
import site
import subprocess
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

REQUIREMENTS = Path(__file__).with_name("requirements-vllm.txt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--version", default="0.36.0", help="vLLM's")
    args = parser.parse_args()
    if args.folder.exists() and not (args.folder / "pyvenv.cfg").is_file():
        parser.error(f"{args.folder} exists and is no virtual environment, so it will not be replaced")

    venv.create(args.folder, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": args.folder}))
    (packages / "parent.pth").write_text("\n".join(site.getsitepackages()))
    pip = [str(args.folder / "bin/python"), "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", "--no-compile", "--no-warn-conflicts", "-r", REQUIREMENTS], check=True)
    with tempfile.TemporaryDirectory() as downloads:
        options = ["--no-deps", "--only-binary", "vllm", "--dest", downloads]
        subprocess.run([*pip, "download", *options, f"vllm=={args.version}"], check=True)
        with zipfile.ZipFile(next(Path(downloads).iterdir())) as wheel:
            wheel.extractall(packages, [name for name in wheel.namelist() if name.endswith(".py") or "-info/" in name])


if __name__ == "__main__":
    main()
