"""What this machine has: compilers, torch and GPUs. torch is imported late: a wheel without kernels needs none."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from .archs import Version, dotted, parse_version
from .errors import BuildError, CannotCompile
from .project import Project


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def torch_backend() -> str:
    """The backend whose variant `get_kernel` will look for."""
    torch = _torch()
    if torch.version.cuda is not None:
        return "cuda"
    if torch.version.hip is not None:
        return "rocm"
    if torch.backends.mps.is_available():
        return "metal"
    return "cpu" if torch.version.xpu is None else "xpu"


def local_gpus() -> list[Version]:
    cuda = _torch().cuda
    if torch_backend() != "cuda" or not cuda.is_available():
        return []
    return [cuda.get_device_capability(index) for index in range(cuda.device_count())]


@dataclass(frozen=True)
class Nvcc:
    path: str
    release: str

    @classmethod
    def find(cls, project: Project) -> "Nvcc":
        if sys.platform != "linux":
            raise CannotCompile("the kernels are built on Linux only")
        folders = [f"{os.environ['CUDA_HOME']}/bin"] if "CUDA_HOME" in os.environ else []
        search = os.pathsep.join([*folders, *os.get_exec_path(), "/usr/local/cuda/bin"])
        path = os.environ.get("NVCC") or shutil.which("nvcc", path=search)
        if path is None:
            raise CannotCompile("nvcc was not found (put it on PATH, or set NVCC or CUDA_HOME)")
        release = re.search(r"release \S+ V(\S+)", _output(path, "--version"))
        if release is None:
            raise CannotCompile(f"`{path} --version` names no release")
        if parse_version(release[1]) < project.min_cuda:
            raise CannotCompile(f"nvcc is {release[1]}, and the kernels need {dotted(project.min_cuda)}")
        return cls(path, release[1])

    @property
    def version(self) -> Version:
        return parse_version(self.release)

    def check_get_kernel_accepts(self) -> None:
        """A wheel is spared this rule: its library carries its own CUDA runtime."""
        if (cuda := _torch().version.cuda) is not None:
            wanted = parse_version(cuda)
            if self.version[0] != wanted[0] or self.version > wanted:
                raise CannotCompile(
                    f"get_kernel does not load a build by nvcc {self.release} into a torch for CUDA {cuda}"
                )


@dataclass(frozen=True)
class Toolchain:
    nvcc: Nvcc
    cxx: str
    capabilities: frozenset[Version]  # that nvcc knows
    cuda_include: list[str]
    cuda_libraries: list[str]
    python_include: str
    torch_root: Path
    # With nvcc's, what an object depends on outside the project. No paths, so objects stay valid on a like machine.
    cxx_release: str
    torch_release: str

    @classmethod
    def around(cls, nvcc: Nvcc, project: Project) -> "Toolchain":
        torch, cxx = _torch(), os.environ.get("CXX", "g++")
        if parse_version(torch.__version__) < project.stable_abi:
            raise CannotCompile(f"torch is {torch.__version__}, and the kernels need {dotted(project.stable_abi)}")
        python_include = sysconfig.get_path("include")
        if not Path(python_include, "Python.h").is_file():
            raise CannotCompile(f"Python's headers are not in {python_include}")
        # nvcc may be a wrapper script, so its own path says nothing about where the toolkit is.
        steps = _output(nvcc.path, "-ccbin", cxx, "--dryrun", "-x", "cu", "-c", os.devnull)
        numbers = re.findall(r"compute_(\d+)(\d)$", _output(nvcc.path, "--list-gpu-arch"), re.MULTILINE)
        return cls(
            nvcc=nvcc,
            cxx=cxx,
            capabilities=frozenset((int(major), int(minor)) for major, minor in numbers),
            cuda_include=_folders(steps, "INCLUDES", "-I") + _folders(steps, "SYSTEM_INCLUDES", ""),
            cuda_libraries=_folders(steps, "LIBRARIES", "-L"),
            python_include=python_include,
            torch_root=Path(str(torch.__file__)).parent,
            cxx_release=_output(cxx, "--version").splitlines()[0],
            torch_release=str(torch.__version__),
        )


def _torch() -> ModuleType:
    try:
        import torch
    except ImportError as error:
        raise BuildError(f"the build needs torch, which {sys.executable} cannot import: {error}") from None
    return torch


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
