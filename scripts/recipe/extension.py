"""The command lines that turn the CUDA sources and the torch binding into one library."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .archs import Arch
from .errors import BuildError
from .project import Project, Section
from .steps import Step, Workers, locked, run_steps
from .toolchain import Toolchain

OBJECTS = Path("build/.objects")
SUPPORT = Path(__file__).parents[1] / "include"

# What kernel-builder passes by itself. Any other flag belongs in build.toml, where both builds see it.
COMMON_FLAGS = ["-std=c++20", "-O3", "-DNDEBUG", "-DCUDA_KERNEL", "-DUSE_CUDA=1"]
HOST_FLAGS = ["-fPIC", "-fno-gnu-unique"]
PYTHON_ABI = "0x03090000"
# What the library may leave for the process to supply: Python's and torch's stable C interfaces.
STABLE_SYMBOLS = ("Py", "_Py", "aoti_torch_", "torch_")


@dataclass(frozen=True)
class Extension:
    project: Project
    tools: Toolchain
    archs: list[Arch]  # in place of the project's
    kind: str  # "cuda" or "wheel". They share the kernels' objects, and each has its own binding

    def settings(self) -> str:
        """All that shapes the library besides the text of its sources."""
        return repr((self.project.binding, self.project.cuda_kernels, self.archs, self.tools.nvcc.release))

    def declared_archs(self) -> list[str]:
        """Those of all sections, united as kernel-builder unites them."""
        united = {arch for kernel in self.project.cuda_kernels for arch in self._archs(kernel)}
        return [arch.declared for arch in sorted(united)]

    def build(self, namespace: str, workers: Workers) -> bytes:
        """Only the binding sees `namespace`, so a new one recompiles no kernel."""
        project, own = self.project, self._folder / self.kind
        steps = [step for k in project.cuda_kernels if self._archs(k) for step in self._compile(k, self._folder, [])]
        steps += self._compile(project.binding, own, self._binding_flags(namespace), self.tools.torch_release)
        link = self._link([str(step.output) for step in steps], own / "library.so")
        with locked(project.root / OBJECTS):
            run_steps(project.root, steps, workers)
            run_steps(project.root, [link], workers)
            _check_symbols(project.root / link.output)
            return (project.root / link.output).read_bytes()

    @property
    def _folder(self) -> Path:
        """One for each choice of architectures, so that going back to an earlier choice compiles nothing."""
        return OBJECTS / "_".join(map(str, self.archs))

    def _archs(self, section: Section) -> list[Arch]:
        if section.archs == self.project.archs:
            return self.archs
        return [arch for arch in section.archs if arch.capability in self.tools.capabilities]

    def _binding_flags(self, namespace: str) -> list[str]:
        major, minor = self.project.stable_abi
        return [
            f"-DTORCH_EXTENSION_NAME={namespace}",
            f"-DTORCH_TARGET_VERSION=0x{major:02x}{minor:02x}{0:012x}",
            f"-DPy_LIMITED_API={PYTHON_ABI}",
            f"-I{os.path.relpath(SUPPORT, self.project.root)}",  # relative, so that its files count as inputs
            *("-isystem", str(self.tools.torch_root / "include")),
            *("-isystem", self.tools.python_include),
        ]

    def _compile(self, section: Section, folder: Path, extra_flags: list[str], extra_tools: str = "") -> list[Step]:
        tools = self.tools
        device = [tools.nvcc.path, "-ccbin", tools.cxx, "-Xcompiler=-fPIC", "-Xptxas=-v", "-Wno-deprecated-gpu-targets"]
        device += [*(flag for arch in self._archs(section) for flag in arch.flags), *COMMON_FLAGS, *section.cuda_flags]
        host = [tools.cxx, "-Wall", *HOST_FLAGS, *COMMON_FLAGS, *section.cxx_flags]
        host += [f"-isystem{include}" for include in tools.cuda_include]
        compilers = {".cu": device, ".cpp": host, ".cc": host}
        steps = []
        for source in section.sources:
            if compiler := compilers.get(Path(source).suffix):
                output = folder / f"{source}.o"
                command = [*compiler, *extra_flags, *(f"-I{include}" for include in section.include)]
                command += ["-MMD", "-MF", f"{output}.d", "-c", source, "-o", str(output)]
                steps.append(Step(source, command, output, f"{tools.nvcc.release} {tools.cxx_release} {extra_tools}"))
        return steps

    def _link(self, objects: list[str], output: Path) -> Step:
        tools = self.tools
        command = [tools.cxx, "-shared", *objects, "-o", str(output)]
        command += [f"-L{folder}" for folder in (*tools.cuda_libraries, tools.torch_root / "lib")]
        # The C++ runtime before torch, some of whose wheels export parts of it that other wheels lack.
        command += ["-lcudart_static", "-Wl,--exclude-libs=ALL", "-lstdc++", "-ldl", "-lrt", "-pthread"]
        # A CUDA torch supplies the stream functions through libtorch, from which a CPU torch links no symbol.
        command += ["-Wl,--no-as-needed", "-ltorch", "-ltorch_cpu"]
        return Step("link", command, output, f"{tools.nvcc.release} {tools.cxx_release}", objects)


def _check_symbols(library: Path) -> None:
    """Catch a function that no source defines, or one outside torch's stable ABI, before a GPU machine does."""
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", "--demangle", library], text=True)
    needed = [name for kind, name in (line.split(maxsplit=1) for line in listing.splitlines()) if kind == "U"]
    # The C and C++ runtimes' symbols carry a version after an @.
    if stray := [name for name in needed if "@" not in name and not name.startswith(STABLE_SYMBOLS)]:
        raise BuildError("\n  ".join(["these symbols are in no listed source and in no stable ABI:", *stray]))
