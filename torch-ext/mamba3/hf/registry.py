"""The tables in which transformers and PEFT look a model up."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import is_peft_available

from .config import Mamba3Config
from .model import Mamba3ForCausalLM, Mamba3Model

LORA_TARGETS = ["in_proj", "out_proj"]  # every kind of mixer has both


def register() -> None:
    """Makes `AutoConfig`, `AutoModel` and `AutoModelForCausalLM` know the model. Calling it again does no harm."""
    AutoConfig.register(Mamba3Config.model_type, Mamba3Config, exist_ok=True)
    AutoModel.register(Mamba3Config, Mamba3Model, exist_ok=True)
    AutoModelForCausalLM.register(Mamba3Config, Mamba3ForCausalLM, exist_ok=True)


def fill_tables() -> None:
    """The entries that a model needs however it was made."""
    # Trainer's label smoothing shifts the labels only for a class that is named here.
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[Mamba3Config.model_type] = Mamba3ForCausalLM.__name__
    if is_peft_available():
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as targets

        targets.setdefault(Mamba3Config.model_type, LORA_TARGETS)
