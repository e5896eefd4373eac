"""Which variants this machine gets."""

import fcntl
import platform
import shutil
from collections.abc import Iterator

from .archs import choose_archs
from .errors import CannotCompile
from .extension import Extension
from .project import Project
from .toolchain import Toolchain, local_gpus, torch_backend
from .variant import Variant, unique_namespace


def build(project: Project, archs: str | None, jobs: int) -> None:
    """Bring build/ up to date. Architectures that are asked for by name are compiled, or the build fails."""
    out = project.root / "build"
    out.mkdir(exist_ok=True)
    with (out / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        written = []
        for variant in _variants(project, archs, jobs):
            variant.write(out / variant.name)
            written.append(variant.name)
            contents = "portable" if variant.archs is None else f"CUDA kernels for {', '.join(variant.archs)}"
            print(f"build/{variant.name}: {contents}", flush=True)
        for folder in out.glob("torch*"):
            if folder.is_dir() and folder.name not in written:
                shutil.rmtree(folder)


def _variants(project: Project, archs: str | None, jobs: int) -> Iterator[Variant]:
    yield _portable(project, "cpu")
    served = {"cpu"}
    if archs != "none":
        try:
            yield _compiled(project, archs, jobs)
            served.add("cuda")
        except CannotCompile as reason:
            if archs is not None:
                raise
            print(f"The CUDA kernels were not compiled: {reason}. The portable backend will run.", flush=True)
    # get_kernel never gives torch-cpu to a torch that was built for an accelerator.
    if torch_backend() not in served:
        yield _portable(project, torch_backend())


def _portable(project: Project, backend: str) -> Variant:
    package = project.package_files()
    return Variant(project, f"torch-{backend}", backend, unique_namespace(project, backend, package), package)


def _compiled(project: Project, request: str | None, jobs: int) -> Variant:
    package, native = project.package_files(), project.native_files()
    if not any(name.endswith(".cu") for name in native):
        raise CannotCompile("build.toml lists no CUDA source")
    archs = choose_archs(request, project.capabilities, local_gpus())
    tools = Toolchain.find(project)
    extension = Extension(project, tools, archs)
    namespace = unique_namespace(project, "cuda", package | native, extension.settings())
    abi, cuda = ("".join(map(str, version)) for version in (project.stable_abi, tools.cuda_version))
    name = f"torch-stable-abi{abi}-cu{cuda}-{platform.machine()}-linux"
    library = extension.build(namespace, jobs)
    return Variant(project, name, "cuda", namespace, package, library, [arch.declared for arch in archs])
