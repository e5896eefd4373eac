"""The language model as classes of transformers, and the kernels for transformers' own Mamba families."""

from transformers.utils.versions import require_version

# An earlier `generate` passes its cache under another name, and asks other things of it.
require_version("transformers>=5.27", "mamba3.hf needs it; the rest of the package does not")

from . import registry  # noqa: E402
from .cache import Mamba3Cache  # noqa: E402
from .config import Mamba3Config  # noqa: E402
from .kernelizing import kernel_config  # noqa: E402
from .model import Mamba3ForCausalLM, Mamba3Model  # noqa: E402
from .registry import register  # noqa: E402

registry.fill_tables()

__all__ = ["Mamba3Cache", "Mamba3Config", "Mamba3ForCausalLM", "Mamba3Model", "kernel_config", "register"]
