"""Training on the fused kernels: the same numbers however it is run. Without a GPU they run on the emulator."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from harness import GPU, assert_close, assert_same_bits, error, mamba3, offsets, poisoned
from models import gradients, ids, small
from plain_layer import KINDS, differentiate, exact, make_input, make_layer

BF16 = torch.bfloat16
NORMS = ("B_norm", "C_norm", "norm")


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.__name__.partition(".")[0])
        return op(*args, **(kwargs or {}))


def separately(layer, u, monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setattr(mamba3.ops.mamba3_mixer, "serves", lambda args: False)
        return differentiate(layer, u, **options)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "kind, options",
    [(kind, {}) for kind in KINDS]
    + [("mimo", {"headdim": 12, "expand": 1.875, "rope_fraction": 0.3}), ("mimo", {"headdim": 64, "rope_fraction": 0})],
    ids=[*KINDS, "five heads and an odd width", "one head and no angles"],
)
def test_the_mixer_is_the_separate_operators(kind, options, packed, launched, monkeypatch):
    layer, u = make_layer(kind, BF16, **options), make_input(*((1, 90) if packed else (2, 37)), BF16)
    packing = {"cu_seqlens": offsets((5, 0, 60, 17))} if packed else {}
    with poisoned():
        got = differentiate(layer, u, **packing)
    want = separately(layer, u, monkeypatch, **packing)
    assert_close(got, want, BF16, limit=0.004)
    for name in ("grad.u", "grad.in_proj.weight"):  # the heads' angles are summed before they are rounded
        del got[name], want[name]
    assert_same_bits(got, want)


def test_the_rows_of_an_unaligned_gradient_are_padded_with_zeros(launched):
    layer, seen = make_layer("mimo", BF16, headdim=12, expand=1.875, rope_fraction=0.3), []
    layer.in_proj.register_full_backward_pre_hook(lambda _, gradients: seen.extend(gradients))
    with poisoned():
        differentiate(layer, make_input(2, 5, BF16))
    (gradient,) = seen
    padding = gradient.stride(1) - gradient.shape[2]
    assert gradient.as_strided((2, 5, padding), gradient.stride(), gradient.shape[2]).unique().tolist() == [0]


def test_nothing_is_copied_or_joined_around_the_scan(launched):
    layer, u = make_layer("mimo with the norm", BF16), make_input(2, 9, BF16).requires_grad_()
    dy = torch.ones_like(u)
    with Seen() as seen:
        torch.autograd.grad(layer(u), [u, *layer.parameters()], dy)
    views = {"view", "_unsafe_view", "t", "transpose", "slice", "detach"}
    assert [name for name in seen.names if name not in views | {"mm"}] == ["mamba3_mixer", "mamba3_mixer_backward"]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_activation_checkpointing_keeps_the_bits(reentrant, autocast, launched):
    model, tokens, cu_seqlens = small(("auto", torch.float32 if autocast else BF16)), ids(1, 24), offsets((7, 17))

    def train():
        with torch.autocast(tokens.device.type, BF16, enabled=autocast):
            loss = model(tokens, tokens, cu_seqlens).loss
        return {"loss": loss.detach(), "gradients": gradients(model, loss)}

    want = train()
    kernels = {"add_norm", "swiglu", "scan_inputs"}
    assert {f"cuda_{x}{end}" for x in kernels for end in ("", "_backward")} | {"cuda_cross_entropy"} <= set(launched)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_bits(train(), want)


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_a_model_against_float64(dtype, launched):
    model, tokens = small(("auto", dtype)), ids(2, 20)
    wide = copy.deepcopy(model).double()
    got, want = model(tokens, tokens).loss, wide(tokens, tokens).loss
    assert error(got, want) < 1e-3
    assert error(gradients(model, 256 * got), gradients(wide, 256 * want)) < 0.03


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_whole_graph_has_the_same_kernels(dynamic, launched, fresh_compiler):
    model, tokens = small(("auto", BF16)), ids(2, 12)
    want = gradients(model, model(tokens, tokens).loss)
    eager, launched[:] = set(launched), []
    run = torch.compile(lambda x: model(x, x).loss, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    assert torch.equal(gradients(model, run(tokens)), want)
    assert set(launched) - {"checkpoint_layout"} == eager - {"checkpoint_layout"}


def test_adapters_on_the_projections_keep_the_kernels(launched):
    peft = pytest.importorskip("peft")
    model, tokens = small(("auto", BF16)), ids(2, 12)
    config = peft.LoraConfig(target_modules=["in_proj", "out_proj", "fc1", "fc2"], init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, model)
    wide = copy.deepcopy(model).double()
    with Seen() as seen:
        got = gradients(model, model(tokens, tokens).loss)
    assert {"mamba3_mixer_backward", "swiglu_backward", "add_norm_backward"} <= set(seen.names)
    assert error(got, gradients(wide, wide(tokens, tokens).loss)) < 0.03


@pytest.mark.parametrize("everywhere", [False, True])
def test_every_submodule_with_a_hook_is_called(everywhere, launched):
    model = small(("auto", BF16), ssm_cfg={"d_state": 32, "headdim": 16, "is_outproj_norm": True})
    tokens, called = ids(2, 12), set()
    want = gradients(model, model(tokens, tokens).loss)
    modules = {module for module in model.modules() if not isinstance(module, nn.ModuleList)}
    registrars = (
        [nn.modules.module.register_module_forward_hook] if everywhere else [x.register_forward_hook for x in modules]
    )
    handles = [register(lambda module, *_: called.add(module)) for register in registrars]
    try:
        got = gradients(model, model(tokens, tokens).loss)
    finally:
        for handle in handles:
            handle.remove()
    assert called == modules
    assert error(got, want) < 0.03


def doubled(name, change):
    """A layer whose norm is changed to give twice as much, and one with twice that norm's weight."""
    layer = make_layer("mimo with the norm")
    same, norm = copy.deepcopy(layer), getattr(layer, name)
    with torch.no_grad():
        getattr(same, name).weight.mul_(2)
    if change == "hook":
        norm.register_forward_hook(lambda module, inputs, output: 2 * output)
    else:
        forward = type(norm).forward
        norm.__class__ = type("Doubled", (type(norm),), {"forward": lambda *given: 2 * forward(*given)})
    return layer, same


@pytest.mark.parametrize("change", ["hook", "class"])
@pytest.mark.parametrize("name", NORMS)
def test_a_changed_norm_counts(name, change, unwarned):
    (layer, same), u = doubled(name, change), make_input(2, 11)
    want = exact(same, u)
    want[f"grad.{name}.weight"] *= 2
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert_close(differentiate(layer, u), want, torch.float32)
    assert any("has hooks or was replaced" in str(x.message) for x in said) == GPU


@pytest.mark.parametrize("name", NORMS)
@torch.no_grad()
def test_a_changed_norm_counts_in_a_pool(name, backend):
    u, results = make_input(3, 7, BF16), []
    for layer in doubled(name, "hook"):
        layer.to(BF16).backend = backend
        cache = mamba3.Cache({0: layer.allocate_inference_cache(4)})
        cache.state_indices = torch.tensor([2, -1, 0], device=u.device)
        outputs = [layer(piece, inference_params=cache) for piece in u[:, :6].split([5, 1], dim=1)]
        last = layer.step(u[:, 6:], *cache.key_value_memory_dict[0], state_indices=cache.state_indices)[0]
        results.append(torch.cat([*outputs, last], dim=1))
    assert error(*results) < 0.015
    assert not results[0][1].any()


def test_another_eps_counts():
    layer, u = make_layer(), make_input(2, 11)
    before, layer.B_norm.eps = layer(u), 1.0
    hooked = copy.deepcopy(layer)
    hooked.B_norm.register_forward_hook(lambda *_: None)
    assert torch.equal(layer(u), hooked(u))
    assert error(layer(u), before) > 0.01
