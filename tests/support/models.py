"""Small language models, and a mixer for hybrids."""

from pathlib import Path

import torch
from torch import nn

from harness import DEVICE, mamba3

FIXTURES = Path(__file__).parents[1] / "fixtures"
LAYER = {"d_state": 32, "headdim": 16, "is_mimo": True, "mimo_rank": 2}
HYBRID = {
    "ssm_cfg": {"layer": "Mamba2", "d_state": 16, "headdim": 16},
    "attn_layer_idx": [1],
    "attn_cfg": {"num_heads": 4, "num_heads_kv": 2, "causal": True, "rotary_emb_dim": 4, "d_conv": 2},
}
VOCABULARY = 50  # padded to 56


def small_config(**changed):
    entries = {"d_model": 32, "n_layer": 2, "vocab_size": VOCABULARY, "d_intermediate": 40, "ssm_cfg": LAYER}
    return mamba3.Mamba3Config(**entries | changed)


def small(target=None, seed=0, mixers=None, **changed):
    """The same weights on any device. Its blocks outweigh the embedding, so the next token depends on the context."""
    torch.manual_seed(seed)
    backend, dtype = target or ("auto", torch.float32)
    model = mamba3.Mamba3LM(small_config(**changed), dtype=dtype, mixers=mixers, backend=backend)
    with torch.no_grad():
        for block in model.backbone.layers:
            if isinstance(block.mixer, mamba3.Mamba3):
                block.mixer.dt_bias.fill_(-2)
                block.mixer.out_proj.weight.mul_(4)
    return model.to(DEVICE)


def ids(*shape, seed=0):
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def limit(dtype):
    return 1e-4 if dtype == torch.float32 else 0.03


def gradients(model, loss):
    """Of all trained parameters, as one vector."""
    model.zero_grad()
    loss.backward()
    return torch.cat([p.grad.flatten().float() for p in model.parameters() if p.requires_grad])


class Attention(nn.Module):
    """One causal head on rows of equal length. It takes its position from `seqlen_offset`, so no graph can hold it."""

    def __init__(self, d_model, layer_idx, device=None, dtype=None, sharpness=1.0):
        super().__init__()
        self.layer_idx = layer_idx
        self.qkv = nn.Linear(d_model, 3 * d_model, device=device, dtype=dtype)
        self.out_proj = nn.Linear(d_model, d_model, device=device, dtype=dtype)
        self.register_buffer("sharpness", torch.full((), sharpness, device=device, dtype=dtype), persistent=False)

    def allocate_inference_cache(self, batch_size, max_seqlen, dtype=None):
        return self.qkv.weight.new_zeros(batch_size, max_seqlen, 2 * self.qkv.in_features, dtype=dtype)

    def forward(self, u, inference_params=None):
        q, kv = self.qkv(u).tensor_split([u.shape[-1]], dim=-1)
        start = 0 if inference_params is None else inference_params.seqlen_offset
        end = start + u.shape[1]
        if inference_params is not None:
            memory = inference_params.key_value_memory_dict[self.layer_idx]
            memory[:, start:end] = kv
            kv = memory[:, :end]
        seen = torch.ones(u.shape[1], end, dtype=torch.bool, device=u.device).tril(start)
        return self.out_proj(nn.functional.scaled_dot_product_attention(q * self.sharpness, *kv.chunk(2, -1), seen))
