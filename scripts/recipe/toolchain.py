"""What this machine has: torch, GPUs and compilers."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from .errors import CannotCompile
from .project import Project, Version, parse_version


def torch_backend() -> str:
    """The backend whose variant `get_kernel` will look for."""
    if torch.version.cuda is not None:
        return "cuda"
    if torch.version.hip is not None:
        return "rocm"
    if torch.backends.mps.is_available():
        return "metal"
    return "cpu" if torch.version.xpu is None else "xpu"


def local_gpus() -> list[Version]:
    if torch_backend() != "cuda" or not torch.cuda.is_available():
        return []
    return [torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())]


@dataclass(frozen=True)
class Toolchain:
    nvcc: str
    cxx: str
    cuda_version: Version
    cuda_include: list[str]
    cuda_libraries: list[str]
    python_include: str
    torch_root: Path
    # What an object depends on outside the project. No paths, so objects stay valid on a like machine.
    nvcc_release: str
    cxx_release: str
    torch_release: str

    @classmethod
    def find(cls, project: Project) -> Self:
        nvcc, cxx = _find_nvcc(), os.environ.get("CXX", "g++")
        release = re.search(r"release \S+ V(\S+)", _output(nvcc, "--version"))
        if release is None:
            raise CannotCompile(f"`{nvcc} --version` names no release")
        _check_versions(project, release[1])
        python_include = sysconfig.get_path("include")
        if not Path(python_include, "Python.h").is_file():
            raise CannotCompile(f"Python's headers are not in {python_include}")
        # nvcc may be a wrapper script, so its own path says nothing about where the toolkit is.
        steps = _output(nvcc, "-ccbin", cxx, "--dryrun", "-x", "cu", "-c", os.devnull)
        return cls(
            nvcc=nvcc,
            cxx=cxx,
            cuda_version=parse_version(release[1]),
            cuda_include=_folders(steps, "INCLUDES", "-I") + _folders(steps, "SYSTEM_INCLUDES", ""),
            cuda_libraries=_folders(steps, "LIBRARIES", "-L"),
            python_include=python_include,
            torch_root=Path(torch.__file__).parent,
            nvcc_release=release[1],
            cxx_release=_output(cxx, "--version").splitlines()[0],
            torch_release=str(torch.__version__),
        )


def _find_nvcc() -> str:
    if "NVCC" in os.environ:
        return os.environ["NVCC"]
    folders = [f"{os.environ['CUDA_HOME']}/bin"] if "CUDA_HOME" in os.environ else []
    nvcc = shutil.which("nvcc", path=os.pathsep.join([*folders, *os.get_exec_path(), "/usr/local/cuda/bin"]))
    if nvcc is None:
        raise CannotCompile("nvcc was not found (put it on PATH, or set NVCC or CUDA_HOME)")
    return nvcc


def _check_versions(project: Project, nvcc_release: str) -> None:
    cuda = parse_version(nvcc_release)
    if cuda < project.min_cuda:
        raise CannotCompile(f"nvcc is {nvcc_release}, and the kernels need {'.'.join(map(str, project.min_cuda))}")
    if parse_version(torch.__version__) < project.stable_abi:
        abi = ".".join(map(str, project.stable_abi))
        raise CannotCompile(f"torch is {torch.__version__}, and the kernels need {abi}")
    if torch.version.cuda is not None:
        wanted = parse_version(torch.version.cuda)
        if cuda[0] != wanted[0] or cuda > wanted:
            raise CannotCompile(
                f"get_kernel does not load a build by nvcc {nvcc_release} into a torch for CUDA {torch.version.cuda}"
            )


def _output(*command: str) -> str:
    try:
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    except OSError as error:
        raise CannotCompile(f"{command[0]} does not run: {error.strerror}") from None
    except subprocess.CalledProcessError as error:
        raise CannotCompile(f"`{shlex.join(command)}` failed: {error.output.strip()}") from None


def _folders(steps: str, variable: str, flag: str) -> list[str]:
    """The folders in one of the variables that `nvcc --dryrun` prints."""
    words = shlex.split(" ".join(re.findall(rf"^#\$ {variable}=(.*)$", steps, re.MULTILINE)))
    return [os.path.realpath(path) for word in words if os.path.isdir(path := word.removeprefix(flag))]
