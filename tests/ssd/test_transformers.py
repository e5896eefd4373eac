"""Models of transformers, with our layers through `KernelConfig` and on their own PyTorch path."""

import ast
import importlib.util
import re
from collections import Counter
from pathlib import Path

import kernels
import pytest
import torch
from torch import nn

from harness import DEVICE, assert_close, mamba3
from plain_mixer import normal, numbered, plain_conv
from ssd_recurrence import draw_scan, recurrence

if importlib.util.find_spec("transformers") is None:  # kernel-builder's runner collects every file
    pytest.skip("needs transformers", allow_module_level=True)

import transformers

pytestmark = pytest.mark.filterwarnings("ignore:mamba3 falls back")  # for sizes that are not compiled

NAMES = [name for name in mamba3.layers.__all__ if name in mamba3.ssd.__all__]
UNFUSED = ["causal_conv1d_fn", "mamba_chunk_scan_combined"]
COMMON = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.1, "eos_token_id": None}
CONFIGS = {
    "mamba2": lambda: transformers.Mamba2Config(
        **COMMON, num_heads=8, head_dim=16, state_size=16, n_groups=2, chunk_size=16, time_step_limit=(0.0, 0.08)
    ),
    "bamba": lambda: transformers.BambaConfig(
        **COMMON | {"num_hidden_layers": 3},
        intermediate_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        attn_layer_indices=[1],
        mamba_n_heads=8,
        mamba_d_head=16,
        mamba_d_state=32,
        mamba_chunk_size=16,
    ),
}


def documented_names():
    page = (Path(__file__).parents[2] / "docs/ssd.md").read_text()
    return ast.literal_eval(re.search(r"^names = (\[.*?\])", page, re.M | re.S)[1])


def kernel_config(names=NAMES):
    options = {"version": 1, "trust_remote_code": True}
    return transformers.KernelConfig({name: (f"org/mamba3:{name}", options) for name in names}, inherit_mapping=False)


@pytest.fixture(autouse=True)
def any_device(monkeypatch):
    """`KernelConfig` knows only accelerators, though `kernels` and our layers also serve the CPU."""
    module = transformers.utils.kernel_config
    monkeypatch.setattr(module, "KERNELS_SUPPORTED_DEVICE_TYPES", [*module.KERNELS_SUPPORTED_DEVICE_TYPES, "cpu"])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def calls(monkeypatch):
    """How often each of our functions has run."""
    counts = Counter()

    def counted(name, function):
        return lambda *args, **kwargs: (counts.update([name]), function(*args, **kwargs))[1]

    for name in NAMES:
        monkeypatch.setattr(mamba3.ssd, name, counted(name, getattr(mamba3.ssd, name)))
    return counts


@pytest.fixture(scope="module", params=CONFIGS)
def folder(request, tmp_path_factory):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[request.param]())
    for name, x in model.named_parameters():
        if name.endswith(("conv1d.bias", "norm.weight", ".D")):
            x.data += 0.3 * torch.randn_like(x)
    path = tmp_path_factory.mktemp(request.param)
    model.save_pretrained(path)
    return path


def load(folder, ours, dtype=torch.float32, training=False, names=NAMES):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_kernels=False)
    model = model.to(DEVICE).train(training)
    if ours:
        model.set_use_kernels(True, kernel_config(names))
    return model


def prompts(batch=2, S=37):
    return torch.randint(1, 96, (batch, S), generator=torch.Generator().manual_seed(S)).to(DEVICE)


def trained(model, ids, **options):
    result = model(ids, labels=ids, use_cache=False, **options)
    parameters = dict(model.named_parameters())
    grads = torch.autograd.grad(result.loss, list(parameters.values()))
    return {"y": result.logits.detach()} | {f"grad.{name}": x for name, x in zip(parameters, grads, strict=True)}


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_logits_and_gradients(folder, training, calls):
    want = trained(load(folder, False, training=training), prompts())
    assert not calls
    assert_close(trained(load(folder, True, training=training), prompts()), want, torch.float32)
    used = ["mamba_split_conv1d_scan_combined"] if training else ["causal_conv1d_fn", "mamba_chunk_scan_combined"]
    assert calls == dict.fromkeys(used, 2)


@pytest.mark.parametrize("S", [2, 21])
def test_greedy_tokens(folder, S, calls):
    ids = prompts(S=S)
    mask = torch.ones_like(ids)
    mask[0, : S // 2] = 0
    options = {"attention_mask": mask, "max_new_tokens": 12, "do_sample": False, "output_logits": True}
    want = load(folder, False).generate(ids, **options, return_dict_in_generate=True)
    assert not calls
    got = load(folder, True).generate(ids, **options, return_dict_in_generate=True)
    assert torch.equal(got.sequences, want.sequences)
    assert_close({"y": torch.stack(got.logits)}, {"y": torch.stack(want.logits)}, torch.float32)
    prefill, steps = (
        ("causal_conv1d_fn", "mamba_chunk_scan_combined"),
        ("causal_conv1d_update", "selective_state_update"),
    )
    assert calls == dict.fromkeys(prefill, 2) | dict.fromkeys(steps, 22)


def test_kernels_chosen_while_loading(folder, calls):
    """On the CPU, since loading onto a GPU needs accelerate."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=True, kernel_config=kernel_config())
    got = model(prompts().cpu()).logits.to(DEVICE)
    assert calls == {"causal_conv1d_fn": 2, "mamba_chunk_scan_combined": 2}
    assert_close({"y": got}, {"y": load(folder, False)(prompts()).logits}, torch.float32)


def test_kernelize_in_place_of_a_kernel_config(folder, calls):
    model = load(folder, False)
    want = model(prompts()).logits
    mapping = {name: {DEVICE: kernels.LayerRepository("org/mamba3", layer_name=name, version=1)} for name in NAMES}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE)
    assert_close({"y": model(prompts()).logits}, {"y": want}, torch.float32)
    assert calls == {"causal_conv1d_fn": 2, "mamba_chunk_scan_combined": 2}


def in_pieces(model, ids):
    """The logits of a prompt, of its continuation and of two steps, through the cache."""
    cache = transformers.DynamicCache(config=model.config)
    with torch.no_grad():
        pieces = ids.split([20, ids.shape[1] - 22, 1, 1], dim=1)
        return torch.cat([model(piece, cache=cache, use_cache=True).logits for piece in pieces], dim=1)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_bfloat16_on_the_kernels_is_as_accurate_as_their_path(folder, backend, monkeypatch):
    def results(ours, dtype):
        model = load(folder, ours, torch.bfloat16, training=True).to(dtype)
        grads = trained(model, prompts())
        logits = grads.pop("y")
        grads = torch.cat([x.flatten() for x in grads.values()])
        return [x.float() for x in (logits, grads, in_pieces(model.eval(), prompts()))]

    truth, theirs = results(False, torch.float32), results(False, torch.bfloat16)
    ops, used = mamba3._runtime.compiled.ops, set()
    spy = type("Spy", (), {"__getattr__": lambda _, name: used.add(name) or getattr(ops, name)})
    monkeypatch.setattr(mamba3._runtime.compiled, "ops", spy())
    for got, plain, want in zip(results(True, torch.bfloat16), theirs, truth, strict=True):
        assert (got - want).norm() <= 1.5 * (plain - want).norm()
    passes = {f"cuda_{name}_{way}" for name in ("conv", "scan", "gated_norm") for way in ("forward", "backward")}
    others = {"cuda_mamba2_steps", "cuda_mamba2_steps_backward", "cuda_conv_update", "cuda_update_state"}
    assert used - {"checkpoint_layout"} == passes | others


@pytest.mark.parametrize("folder", ["mamba2"], indirect=True)
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_packed_sequences_are_as_if_alone(folder, training):
    ids, lengths = prompts(1), [5, 2, 30]
    plain, model = load(folder, False), load(folder, True, training=training)
    want = torch.cat([plain(piece, use_cache=False).logits for piece in ids.split(lengths, dim=1)], dim=1)
    for keywords in ({"seq_idx": numbered(lengths)}, {"cu_seqlens": torch.tensor([0, 5, 7, 37], device=DEVICE)}):
        assert_close({"y": model(ids, use_cache=False, **keywords).logits}, {"y": want}, torch.float32)


def without_attention(model):
    """Attention has its own ways to pack, which differ with its implementation."""
    for name, x in model.named_parameters():
        if name.endswith("o_proj.weight"):
            x.data.zero_()
    return model


@pytest.mark.parametrize("path", ["eval", "cached", "train", "fused"])
def test_a_batch_of_the_flattening_collator(folder, path, calls):
    pieces = prompts(1).split([5, 2, 30], dim=1)
    plain = without_attention(load(folder, False))
    want = torch.cat([plain(piece, use_cache=False).logits for piece in pieces], dim=1)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": piece[0]} for piece in pieces])
    batch = {name: x.to(DEVICE) if isinstance(x, torch.Tensor) else x for name, x in batch.items()}
    names = NAMES if path == "fused" else documented_names()
    model = without_attention(load(folder, True, training=path in ("train", "fused"), names=names))
    assert_close({"y": model(**batch, use_cache=path == "cached").logits}, {"y": want}, torch.float32)
    assert calls == dict.fromkeys(["mamba_split_conv1d_scan_combined"] if path == "fused" else UNFUSED, 2)


@pytest.mark.parametrize("folder", ["mamba2"], indirect=True)
def test_offsets_run_through_the_rows_of_a_batch(folder):
    ids, plain = prompts(2, 10), load(folder, False)
    want = torch.cat([plain(piece[None]).logits for piece in ids.flatten().split([3, 7, 6, 4])], dim=1)
    got = load(folder, True)(ids, cu_seq_lens_q=torch.tensor([0, 3, 10, 16, 20], device=DEVICE)).logits
    assert_close({"y": got}, {"y": want.view_as(got)}, torch.float32)


class LowRankAdapter(nn.Module):
    """As LoRA does, it shows the weight and the bias of the layer that it wraps."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def adapted(model):
    torch.manual_seed(0)
    for mixer in [module for module in model.modules() if hasattr(module, "conv1d")]:
        mixer.out_proj = LowRankAdapter(mixer.out_proj).to(DEVICE)
    return model


def test_the_documented_mapping_trains_an_adapter_on_out_proj(folder, calls):
    want = trained(adapted(load(folder, False, training=True)), prompts())
    assert [bool(x.any()) for name, x in want.items() if name.endswith("out_proj.up.weight")] == [True, True]
    got = trained(adapted(load(folder, True, training=True, names=documented_names())), prompts())
    assert_close(got, want, torch.float32)
    assert calls == dict.fromkeys(UNFUSED, 2)


def test_the_documented_mapping_trains_with_left_padding(folder, calls):
    mask = torch.ones_like(prompts())
    mask[0, :11] = 0
    want = trained(load(folder, False, training=True), prompts(), attention_mask=mask)
    got = trained(load(folder, True, training=True, names=documented_names()), prompts(), attention_mask=mask)
    assert_close(got, want, torch.float32)
    assert calls == dict.fromkeys(UNFUSED, 2)


@pytest.mark.parametrize("folder", ["mamba2"], indirect=True)
def test_a_compiled_model(folder, fresh_compiler):
    model = load(folder, True, training=True)
    want = trained(model, prompts())
    model.compile(fullgraph=True, backend="aot_eager")
    assert_close(trained(model, prompts()), want, torch.float32)


def test_the_convolution_with_dilation_and_after_a_cache():
    layer, x, weight = mamba3.layers.causal_conv1d_fn(), normal(1, 8, 20), normal(8, 3)
    want = torch.nn.functional.conv1d(x, weight[:, None], padding=6, dilation=3, groups=8)[..., :20]
    assert_close({"y": layer(x, weight, dilation=3, position_ids=None)}, {"y": want}, torch.float32)
    want = plain_conv(x, weight, seq_idx=numbered([9, 11]))
    for keywords in ({"seq_idx": numbered([5, 11])}, {"cu_seqlens": torch.tensor([0, 5, 16], device=DEVICE)}):
        assert_close({"y": layer(x, weight, **keywords)}, {"y": want}, torch.float32)


def test_the_scan_of_all_but_the_last_tokens_keeps_its_boundaries():
    """transformers steps through the tokens whose states a cache records, and passes the same keywords."""
    layer, given = mamba3.layers.mamba_chunk_scan_combined(), draw_scan(torch.float32, batch=1, S=13)
    x, dt, A, B, C = (given[name] for name in ("x", "dt", "A", "B", "C"))
    want = [recurrence(x[:, own], dt[:, own], A, B[:, own], C[:, own])[0] for own in (slice(5), slice(5, 13))]
    got = layer(x, dt, A, B, C, 16, cu_seqlens=torch.tensor([0, 5, 16], device=DEVICE))
    assert_close({"y": got}, {"y": torch.cat(want, dim=1)}, torch.float32)
    with pytest.raises(ValueError, match="seq_idx must have shape"):
        layer(x, dt, A, B, C, 16, seq_idx=numbered([5, 6]))


def test_the_update_takes_slots():
    pool, x, keys = torch.zeros(2, 1, 4, 8, device=DEVICE), normal(2, 1, 4), normal(2, 1, 8)
    slots = torch.tensor([1, -1], device=DEVICE)
    mamba3.layers.selective_state_update()(pool, x, torch.ones_like(x), -pool[0], keys, keys, state_batch_indices=slots)
    assert not pool[0].any()
    assert_close({"state": pool[1]}, {"state": x[0, :, :, None] * keys[0]}, torch.float32)
