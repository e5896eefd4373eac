"""The small models as classes of transformers, and a tokenizer for their vocabulary."""

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from harness import DEVICE, mamba3
from models import HYBRID, VOCABULARY, small

hf = mamba3.hf
KINDS = {"mamba3": {}, "hybrid": HYBRID, "mhc": {"mhc_mult": 2, "tie_embeddings": False}}
WORDS = ["<pad>", "<end>", "<unknown>", *(f"w{i}" for i in range(3, VOCABULARY + 6))]  # the padded vocabulary


def twin(plain):
    """A model in eval mode with the weights of this Mamba3LM."""
    model = hf.Mamba3ForCausalLM(hf.Mamba3Config(**plain.config.to_dict())).to(DEVICE, plain.dtype).eval()
    model.load_state_dict(plain.state_dict())
    return model


def tiny(kind="mamba3", **changed):
    return twin(small(**KINDS[kind] | changed))


def tokenizer(**options):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<unknown>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<end>", "unk_token": "<unknown>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special, **options)


def counting(start, length):
    """Tokens that a model can learn: each is one more than the last."""
    return [3 + (start + i) % 20 for i in range(length)]


def text(tokens):
    return " ".join(WORDS[token] for token in tokens)
