"""pip's build backend (PEP 517). A wheel is one variant, installed as an ordinary package.

It writes the archives itself, so that pip installs the package without reaching an index: another backend would be a
download. The `wheel` project offers only a command line, and no backend knows the variant's files, tag or version.
"""

import base64
import hashlib
import io
import platform
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .archs import dotted
from .errors import BuildError, CannotCompile
from .plan import for_cuda
from .project import Project, read_toml
from .steps import Workers
from .toolchain import Nvcc, cores

Settings = dict[str, Any] | None
_SOURCE_FILES = ("LICENSE", "README.md", "build.toml", "pyproject.toml")


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    """torch is a large download, and only the kernels need it: for its headers."""
    with _project() as project:
        archs, _ = _options(config_settings)
        if archs != "none":
            with suppress(CannotCompile):
                Nvcc.find(project)
                return [_torch_requirement(project)]
        return []


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    with _project() as project:
        variant = for_cuda(project, "wheel", *_options(config_settings))
        # pip hides what a build prints, but shows the version. It replaces only a copy of another version.
        label = "portable" if variant.toolkit is None else "cu{}{}".format(*variant.toolkit)
        version = f"{project.version}.0+{label}.h{variant.namespace.rpartition('_')[2]}"
        portable = variant.library is None
        tag = "py3-none-any" if portable else f"cp39-abi3-linux_{platform.machine()}"
        info = f"{project.python_name}-{version}.dist-info"
        files = {f"{project.python_name}/{name}": data for name, data in variant.files().items()}
        files[f"{info}/METADATA"] = _metadata(project, version)
        files[f"{info}/entry_points.txt"] = _entry_points(project)
        files[f"{info}/licenses/LICENSE"] = (project.root / "LICENSE").read_bytes()
    purelib = str(portable).lower()
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nGenerator: recipe\nRoot-Is-Purelib: {purelib}\nTag: {tag}\n".encode()
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    name = f"{project.python_name}-{version}-{tag}.whl"
    with zipfile.ZipFile(Path(wheel_directory, name), "w") as archive:
        for path, data in files.items():
            entry = zipfile.ZipInfo(path)  # undated, so that the same files make the same wheel
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    print(f"{name}: {variant.contents}", flush=True)
    return name


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    with _project() as project:
        root, version = project.root, f"{project.version}.0"
        recipe = [path for pattern in ("recipe/*.py", "include/*.h") for path in (root / "scripts").glob(pattern)]
        paths = sorted([*recipe, *(root / name for name in _SOURCE_FILES)])
        files = {path.relative_to(root).as_posix(): path.read_bytes() for path in paths} | project.native_files()
        files |= {f"torch-ext/{project.python_name}/{name}": data for name, data in project.package_files().items()}
        files["PKG-INFO"] = _metadata(project, version)
    stem = f"{project.python_name}-{version}"
    with tarfile.open(Path(sdist_directory, f"{stem}.tar.gz"), "w:gz") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(f"{stem}/{name}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return f"{stem}.tar.gz"


@contextmanager
def _project() -> Iterator[Project]:
    """A frontend calls each hook in the project's root."""
    try:
        yield Project.read(Path.cwd())
    except BuildError as error:
        raise SystemExit(f"error: {error}") from None


def _options(settings: Settings) -> tuple[str | None, Workers]:
    """`archs` and `jobs`, from pip's -C. A key that was given twice arrives as a list."""
    given = {key: value if isinstance(value, str) else " ".join(value) for key, value in (settings or {}).items()}
    archs, jobs = given.pop("archs", None), given.pop("jobs", str(cores()))
    if given:
        raise BuildError(f"the build's settings are archs and jobs, got {', '.join(given)}")
    if not jobs.isdecimal() or int(jobs) < 1:
        raise BuildError(f"jobs must be a whole number of at least 1, got {jobs!r}")
    return archs, Workers(int(jobs))


def _torch_requirement(project: Project) -> str:
    return f"torch>={dotted(project.stable_abi)}"


def _metadata(project: Project, version: str) -> bytes:
    table = read_toml(project.root / "pyproject.toml")["project"]
    lines = [
        "Metadata-Version: 2.4",
        f"Name: {table['name']}",
        f"Version: {version}",
        f"Summary: {table['description']}",
        f"License-Expression: {project.license}",
        "License-File: LICENSE",
        f"Requires-Python: {table['requires-python']}",
        "Description-Content-Type: text/markdown",
        *(f"Requires-Dist: {name}" for name in (_torch_requirement(project), *project.python_depends)),
    ]
    for extra, names in table["optional-dependencies"].items():
        lines += [f"Provides-Extra: {extra}", *(f'Requires-Dist: {name}; extra == "{extra}"' for name in names)]
    return "\n".join([*lines, "", (project.root / table["readme"]).read_text(encoding="utf-8")]).encode()


def _entry_points(project: Project) -> bytes:
    lines = []
    for group, entries in read_toml(project.root / "pyproject.toml")["project"]["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()), ""]
    return "\n".join(lines).encode()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
