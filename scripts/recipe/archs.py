"""CUDA architectures: their names, their nvcc flags, and which ones a GPU needs."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from .errors import BuildError, CannotCompile

Version = tuple[int, int]


def parse_version(text: str) -> Version:
    major, minor = text.split(".")[:2]
    return int(major), int(minor)


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


@dataclass(frozen=True, order=True)
class Arch:
    capability: Version
    suffix: str  # "a": this capability alone; "f": its family
    ptx: str  # "+PTX": PTX beside the machine code; "-PTX": PTX in its place

    @classmethod
    def parse(cls, name: str) -> "Arch":
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)([+-]PTX)?", name)
        if match is None:
            raise BuildError(f"{name!r} is no architecture: write it like 8.0, 9.0a, 12.0+PTX or 8.0-PTX")
        return cls((int(match[1]), int(match[2])), match[3], match[4] or "")

    def __str__(self) -> str:
        return f"{dotted(self.capability)}{self.suffix}{self.ptx}"

    @property
    def declared(self) -> str:
        """The name for metadata.json, which has no form for PTX alone. `+PTX` admits the same GPUs."""
        return str(self).replace("-PTX", "+PTX")

    @property
    def flags(self) -> list[str]:
        number = f"{self.capability[0]}{self.capability[1]}{self.suffix}"
        targets = {"": ["sm"], "+PTX": ["sm", "compute"], "-PTX": ["compute"]}[self.ptx]
        return [f"-gencode=arch=compute_{number},code={target}_{number}" for target in targets]

    def runs_on(self, gpu: Version) -> bool:
        if self.suffix == "a":
            return gpu == self.capability
        return gpu >= self.capability and (gpu[0] == self.capability[0] or (bool(self.ptx) and not self.suffix))


def choose_archs(
    request: str | None, listed: list[Arch], known: Collection[Version], gpus: list[Version]
) -> list[Arch]:
    """The architectures in `request`; without one, those of `listed` that `gpus` need, or all if there is no GPU.

    nvcc knows the capabilities in `known`. As in kernel-builder, a listed one that it does not know is left out.
    """
    too_old = f"the kernels need compute capability {dotted(min(listed).capability)} or later"
    if request not in (None, "all"):
        asked = sorted({Arch.parse(name) for name in re.split(r"[\s,;]+", str(request).strip())})
        if asked[0].capability < min(listed).capability:
            raise BuildError(f"{too_old}, and {asked[0]} was asked for")
        if unknown := [str(arch) for arch in asked if arch.capability not in known]:
            raise BuildError(f"this nvcc does not know {', '.join(unknown)}")
        return asked
    archs = [arch for arch in listed if arch.capability in known]
    if request == "all" or not gpus:
        return archs
    chosen = {max(serving) for gpu in gpus if (serving := [arch for arch in archs if arch.runs_on(gpu)])}
    if not chosen:
        raise CannotCompile(f"{too_old}, and serve no GPU here")
    return sorted(chosen)
