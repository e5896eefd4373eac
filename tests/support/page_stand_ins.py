"""What the manual's blocks take from outside the package. A folder stands for the Hub repository of its name."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import NonCallableMock

import torch

from harness import mamba3

VOCABULARY = 128256  # that of the released models, so that a page may use real ids


def provide(code, patch):
    """Put whatever this code names in place, for the working directory."""
    for pattern, write in REPOSITORIES.items():
        for name in set(re.findall(f'"({pattern})"', code)):
            write(Path(name))
    if re.search(r"^ *(import|from) mamba_ssm\b", code, re.M):
        _mamba_ssm(patch)
    if "KernelConfig" in code:
        _any_device(patch)


def _mamba3_model(folder):
    config = mamba3.Mamba3Config(64, 2, VOCABULARY, d_intermediate=128, ssm_cfg={"is_mimo": "mimo" in folder.name})
    mamba3.Mamba3LM(config, dtype=torch.bfloat16).save_pretrained(folder)


def _mamba2_checkpoint(folder):
    config = mamba3.Mamba3Config(64, 2, 50277, ssm_cfg={"layer": "Mamba2"}, pad_vocab_size_multiple=16)
    mamba3.Mamba3LM(config, dtype=torch.float16).save_pretrained(folder)


def _mamba2_model(folder):
    import transformers

    sizes = {"hidden_size": 64, "num_heads": 8, "head_dim": 16, "state_size": 16, "n_groups": 2, "chunk_size": 16}
    config = transformers.Mamba2Config(vocab_size=96, num_hidden_layers=2, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def _tokenizer(folder):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"?": 0, "The": 1, "of": 2, "is": 3}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


REPOSITORIES = {
    r"state-spaces/mamba3-[\w.-]+": _mamba3_model,
    r"state-spaces/mamba2-[\w.-]+": _mamba2_checkpoint,
    r"mistralai/Mamba-Codestral-[\w.-]+": _mamba2_model,
    r"meta-llama/[\w.-]+": _tokenizer,
}


def _mamba_ssm(patch):
    """Its layer's module, with the two names under which that calls the scan. Setting any other raises."""
    layer = NonCallableMock(spec_set=["mamba3_mimo_combined", "mamba3_siso_combined"])
    modules = SimpleNamespace(mamba3=layer)
    patch.setitem(sys.modules, "mamba_ssm", SimpleNamespace(modules=modules))
    patch.setitem(sys.modules, "mamba_ssm.modules", modules)
    patch.setitem(sys.modules, "mamba_ssm.modules.mamba3", layer)


def _any_device(patch):
    """`KernelConfig` knows only accelerators, and `device_map` needs accelerate."""
    from transformers import AutoModelForCausalLM
    from transformers.utils import kernel_config

    load = AutoModelForCausalLM.from_pretrained

    def load_and_move(*args, device_map="cpu", **kwargs):
        return load(*args, **kwargs).to(device_map)

    types = [*kernel_config.KERNELS_SUPPORTED_DEVICE_TYPES, "cpu"]
    patch.setattr(kernel_config, "KERNELS_SUPPORTED_DEVICE_TYPES", types)
    patch.setattr(AutoModelForCausalLM, "from_pretrained", load_and_move)
