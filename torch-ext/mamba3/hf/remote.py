"""The file by which a saved folder opens with `trust_remote_code=True`. It only finds the package."""

from pathlib import Path

from .._runtime import build

MODULE = "modeling_mamba3_lm"
AUTO_MAP = {
    "AutoConfig": f"{MODULE}.Mamba3Config",
    "AutoModel": f"{MODULE}.Mamba3Model",
    "AutoModelForCausalLM": f"{MODULE}.Mamba3ForCausalLM",
}
_SOURCE = '''\
"""This model's classes, from the mamba3 package: the installed one, or else the Hub's."""

try:
    from mamba3 import hf
except ImportError:
    {fallback}

hf.register()
Mamba3Config, Mamba3Model, Mamba3ForCausalLM = hf.Mamba3Config, hf.Mamba3Model, hf.Mamba3ForCausalLM
'''
_FROM_THE_HUB = """from kernels import get_kernel

    hf = get_kernel({repo_id!r}, version={version}, trust_remote_code=True).hf"""


def write(folder: Path) -> None:
    repo_id, version = _repo_id(), build.METADATA.get("version", 1)
    fallback = "raise" if repo_id is None else _FROM_THE_HUB.format(repo_id=repo_id, version=version)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{MODULE}.py").write_text(_SOURCE.format(fallback=fallback), encoding="utf-8")


def _repo_id() -> str | None:
    """The repository that this copy came from, or else the one that it was built for."""
    from kernels import get_loaded_kernels

    for kernel in get_loaded_kernels():
        if kernel.repo_info is not None and __name__.startswith(f"{kernel.module.__name__}."):
            return kernel.repo_info.repo_id
    return build.REPO_ID
