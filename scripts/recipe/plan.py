"""Which variants this machine gets, in build/ or for a wheel."""

import platform
import shutil

from .archs import choose_archs
from .errors import CannotCompile
from .extension import Extension
from .project import Project
from .steps import locked
from .toolchain import Nvcc, Toolchain, local_gpus, torch_backend
from .variant import Variant, unique_namespace


def build(project: Project, archs: str | None, jobs: int) -> None:
    """Bring build/ up to date. Architectures that are asked for by name are compiled, or the build fails."""
    out = project.root / "build"
    with locked(out):
        variants = [_portable(project, "cpu"), for_cuda(project, "cuda", archs, jobs)]
        if variants[1].library is None and torch_backend() != "cuda":
            del variants[1]
        # get_kernel never gives torch-cpu to a torch that was built for an accelerator.
        if torch_backend() not in ("cpu", "cuda"):
            variants.append(_portable(project, torch_backend()))
        for variant in variants:
            variant.write(out / variant.name)
            print(f"build/{variant.name}: {variant.contents}", flush=True)
        for folder in out.glob("torch*"):
            if folder.is_dir() and all(folder.name != variant.name for variant in variants):
                shutil.rmtree(folder)


def for_cuda(project: Project, kind: str, archs: str | None, jobs: int) -> Variant:
    """With the kernels if they can be compiled. Otherwise it is portable, and keeps the reason.

    `kind` is "cuda" for get_kernel, or "wheel".
    """
    try:
        if archs == "none":
            raise CannotCompile("no architecture was asked for")
        return _compiled(project, kind, archs, jobs)
    except CannotCompile as reason:
        if archs not in (None, "none"):
            raise
        print(f"The CUDA kernels were not compiled: {reason}. The portable backend will run.", flush=True)
        package = project.package_files()
        namespace = unique_namespace(project, kind, package, str(reason))
        return Variant(project, "torch-cuda", "cuda", namespace, package, not_compiled=str(reason))


def _portable(project: Project, backend: str) -> Variant:
    package = project.package_files()
    return Variant(project, f"torch-{backend}", backend, unique_namespace(project, backend, package), package)


def _compiled(project: Project, kind: str, request: str | None, jobs: int) -> Variant:
    package, native = project.package_files(), project.native_files()
    if not project.archs:
        raise CannotCompile("build.toml lists no CUDA architecture")
    nvcc = Nvcc.find(project)
    if kind != "wheel":
        nvcc.check_get_kernel_accepts()
    tools = Toolchain.around(nvcc, project)
    extension = Extension(project, tools, choose_archs(request, project.archs, tools.capabilities, local_gpus()), kind)
    namespace = unique_namespace(project, kind, package | native, extension.settings())
    abi, cuda = ("".join(map(str, version)) for version in (project.stable_abi, nvcc.version))
    name = f"torch-stable-abi{abi}-cu{cuda}-{platform.machine()}-linux"
    library = extension.build(namespace, jobs)
    return Variant(project, name, "cuda", namespace, package, library, extension.declared_archs(), nvcc.version)
