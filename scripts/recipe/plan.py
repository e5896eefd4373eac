"""Which variants this machine gets, in build/ or for a wheel."""

import platform
import shutil

from .archs import choose_archs
from .errors import CannotCompile
from .extension import Extension
from .project import Project
from .steps import Workers, locked
from .toolchain import Nvcc, Toolchain, local_gpus, torch_backend
from .variant import Variant, compiled_from, unique_namespace


def build(project: Project, archs: str | None, workers: Workers, runnable: bool = False) -> None:
    """Bring build/ up to date. Architectures that are asked for by name are compiled, or the build fails.

    With `runnable`, a machine without a GPU compiles no others, and keeps a compiled variant of the same sources.
    """
    out = project.root / "build"
    with locked(out):
        if runnable and archs is None and not local_gpus():
            cuda, kept = _not_compiled(project, "cuda", "it was made without a GPU"), compiled_from(project, out)
        else:
            cuda, kept = for_cuda(project, "cuda", archs, workers), []
        variants = [_portable(project, "cpu")]
        if cuda.library is not None or (torch_backend() == "cuda" and not kept):
            variants.append(cuda)
        # get_kernel never gives torch-cpu to a torch that was built for an accelerator.
        if torch_backend() not in ("cpu", "cuda"):
            variants.append(_portable(project, torch_backend()))
        for variant in variants:
            variant.write(out / variant.name)
            print(f"build/{variant.name}: {variant.contents}", flush=True)
        for folder in out.glob("torch*"):
            if folder.is_dir() and folder not in kept and all(folder.name != variant.name for variant in variants):
                shutil.rmtree(folder)


def for_cuda(project: Project, kind: str, archs: str | None, workers: Workers) -> Variant:
    """With the kernels if they can be compiled. Otherwise it is portable, and keeps the reason.

    `kind` is "cuda" for get_kernel, or "wheel".
    """
    try:
        if archs == "none":
            raise CannotCompile("no architecture was asked for")
        return _compiled(project, kind, archs, workers)
    except CannotCompile as reason:
        if archs not in (None, "none"):
            raise
        print(f"The CUDA kernels were not compiled: {reason}. The portable backend will run.", flush=True)
        return _not_compiled(project, kind, str(reason))


def _not_compiled(project: Project, kind: str, reason: str) -> Variant:
    package = project.package_files()
    namespace = unique_namespace(project, kind, package, reason)
    return Variant(project, "torch-cuda", "cuda", namespace, package, not_compiled=reason)


def _portable(project: Project, backend: str) -> Variant:
    package = project.package_files()
    return Variant(project, f"torch-{backend}", backend, unique_namespace(project, backend, package), package)


def _compiled(project: Project, kind: str, request: str | None, workers: Workers) -> Variant:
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
    library = extension.build(namespace, workers)
    return Variant(project, name, "cuda", namespace, package, library, extension.declared_archs(), nvcc.version)
