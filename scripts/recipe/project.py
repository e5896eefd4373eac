"""What build.toml says."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .archs import Arch, Version, parse_version
from .errors import BuildError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise BuildError(f"cannot read {path}: {error}") from None


@dataclass(frozen=True)
class Section:
    """`[torch]` or one `[kernel.*]`. Paths are relative to the project's root."""

    sources: list[str]
    include: list[str]
    cxx_flags: list[str]
    cuda_flags: list[str]
    archs: list[Arch]

    @classmethod
    def from_table(cls, table: dict[str, Any]) -> "Section":
        sources, include, cxx, cuda = (table.get(key, []) for key in ("src", "include", "cxx-flags", "cuda-flags"))
        return cls(sources, include, cxx, cuda, sorted(map(Arch.parse, table.get("cuda-capabilities", []))))


@dataclass(frozen=True)
class Project:
    root: Path
    name: str
    version: int
    repo_id: str | None
    license: str
    python_depends: list[str]
    package_suffixes: list[str]
    stable_abi: Version
    min_cuda: Version
    binding: Section
    cuda_kernels: list[Section]

    @classmethod
    def read(cls, root: Path) -> "Project":
        config = read_toml(root / "build.toml")
        try:
            general, binding = config["general"], config["torch"]
            return cls(
                root=root,
                name=general["name"],
                version=general["version"],
                repo_id=general.get("hub", {}).get("repo-id"),
                license=general["license"],
                python_depends=general.get("python-depends", []),
                package_suffixes=[f".{extension}" for extension in binding.get("pyext", ["py", "pyi"])],
                stable_abi=parse_version(binding["stable-abi"]),
                min_cuda=parse_version(general["cuda"]["minver"]),
                binding=Section.from_table(binding),
                cuda_kernels=[Section.from_table(k) for k in config["kernel"].values() if k["language"] == "cpp-cuda"],
            )
        except KeyError as key:
            raise BuildError(f"{root / 'build.toml'} lacks the key {key}") from None
        except ValueError as error:
            raise BuildError(f"cannot read {root / 'build.toml'}: {error}") from None

    @property
    def python_name(self) -> str:
        return self.name.replace("-", "_")

    @property
    def archs(self) -> list[Arch]:
        """Those of the kernels proper: the section that starts latest. The others only admit older GPUs."""
        return max((kernel.archs for kernel in self.cuda_kernels), default=[])

    def package_files(self) -> dict[str, bytes]:
        """The Python package, by path inside a variant."""
        package = self.root / "torch-ext" / self.python_name
        paths = sorted(path for path in package.rglob("*") if path.suffix in self.package_suffixes)
        files = {path.relative_to(package).as_posix(): path.read_bytes() for path in paths}
        if "__init__.py" not in files:
            raise BuildError(f"{package} has no __init__.py")
        return files

    def native_files(self) -> dict[str, bytes]:
        """The sources and headers of the CUDA variant's library."""
        names = [name for section in (self.binding, *self.cuda_kernels) for name in section.sources]
        if missing := [name for name in names if not (self.root / name).is_file()]:
            raise BuildError(f"build.toml lists files that do not exist: {', '.join(missing)}")
        return {name: (self.root / name).read_bytes() for name in names}
