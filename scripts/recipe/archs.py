"""CUDA architectures: their names, their nvcc flags, and which ones a GPU needs."""

import re
from dataclasses import dataclass
from typing import Self

from .errors import BuildError, CannotCompile
from .project import Version


@dataclass(frozen=True, order=True)
class Arch:
    capability: Version
    suffix: str  # "a": this capability alone; "f": its family
    ptx: str  # "+PTX": PTX beside the machine code; "-PTX": PTX in its place

    @classmethod
    def parse(cls, name: str) -> Self:
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)([+-]PTX)?", name)
        if match is None:
            raise BuildError(f"{name!r} is no architecture: write it like 8.0, 9.0a, 12.0+PTX or 8.0-PTX")
        return cls((int(match[1]), int(match[2])), match[3], match[4] or "")

    def __str__(self) -> str:
        return f"{self.capability[0]}.{self.capability[1]}{self.suffix}{self.ptx}"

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


def choose_archs(request: str | None, listed: list[str], gpus: list[Version]) -> list[Arch]:
    """The architectures in `request`; without one, those of `listed` that `gpus` need, or all if there is no GPU."""
    if request not in (None, "all"):
        return sorted({Arch.parse(name) for name in re.split(r"[\s,;]+", str(request).strip())})
    archs = sorted(map(Arch.parse, listed))
    if request == "all" or not gpus:
        return archs
    oldest = archs[0]
    chosen = {
        max((arch for arch in archs if arch.runs_on(gpu)), default=Arch(gpu, "", ""))
        for gpu in gpus
        if gpu >= oldest.capability
    }
    if not chosen:
        raise CannotCompile(f"the kernels need compute capability {oldest} or later, and no GPU here has it")
    return sorted(chosen)
