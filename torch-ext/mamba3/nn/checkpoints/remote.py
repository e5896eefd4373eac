"""The file by which a saved folder opens with `trust_remote_code=True`. It only finds the package."""

import sys
from pathlib import Path
from typing import Any

from ..._runtime import build

MODULE = "modeling_mamba3_lm"
FILE = f"{MODULE}.py"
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


def is_named(config: dict[str, Any]) -> bool:
    """Whether these contents of a `config.json` send transformers to the file."""
    classes = config.get("auto_map")
    return isinstance(classes, dict) and any(name in classes.values() for name in AUTO_MAP.values())


def write(folder: Path) -> None:
    repo_id, version = _repo_id(), build.METADATA.get("version", 1)
    fallback = "raise" if repo_id is None else _FROM_THE_HUB.format(repo_id=repo_id, version=version)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / FILE).write_text(_SOURCE.format(fallback=fallback), encoding="utf-8")


def _repo_id() -> str | None:
    """The repository that this copy came from, or else the one that it was built for."""
    kernels = sys.modules.get("kernels")  # a wheel does not need it
    for kernel in kernels.get_loaded_kernels() if kernels else ():
        if kernel.repo_info is not None and __name__.startswith(f"{kernel.module.__name__}."):
            return kernel.repo_info.repo_id
    return build.REPO_ID
