"""A few tokens with a cache pass over the blocks' modules, unless calling one would do something else.

Without a GPU the kernels run on the emulator.
"""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from harness import DEVICE, GPU, assert_close, mamba3
from models import HYBRID, LAYER, ids, limit, small

pytestmark = pytest.mark.filterwarnings("ignore:mamba3 (falls back|takes a slower path)")

BF16 = torch.bfloat16
PRODUCTS = 2 * 4 + 1  # two blocks and the head


@pytest.fixture(autouse=True)
def launches(request, monkeypatch):
    """The name and the arguments of each compiled operator that is launched."""
    if not GPU:
        request.getfixturevalue("emulator")
    compiled, made = mamba3._runtime.compiled, []
    launch = compiled.launch
    monkeypatch.setattr(compiled, "launch", lambda name, *args: made.append((name, args)) or launch(name, *args))
    with torch.no_grad():
        yield made


def build(dtype=BF16, **changed):
    model = small(("auto", dtype), **changed)
    for name, p in model.named_parameters():
        if "norm" in name:  # so that one norm cannot stand for another
            p.add_(0.3 * torch.randn_like(p))
    return model


def decoded(model, tokens, launches=None):
    """The logits of two tokens at once and then of one at a time. `launches` is left with the last call's."""
    cache, logits = model.allocate_inference_cache(len(tokens), tokens.shape[1]), []
    for piece in tokens.tensor_split(list(range(2, tokens.shape[1])), dim=1):
        if launches is not None:
            launches.clear()
        logits.append(model(piece, cache=cache).logits)
    return torch.cat(logits, dim=1)


def check(model, launches, products, rows=2):
    """Against the modules' own result in float64, without a cache."""
    tokens = ids(rows, 4)
    want = copy.deepcopy(model).double()(tokens).logits
    got = decoded(model, tokens, launches)
    assert_close({"y": got}, {"y": want}, model.dtype, limit=limit(model.dtype))
    assert Counter(name for name, _ in launches)["cuda_matvec"] == products


def overlaps(launches):
    return [args[-3] for name, args in launches if name == "cuda_matvec"]


@pytest.mark.parametrize(("rows", "products"), [(1, PRODUCTS), (3, PRODUCTS), (16, PRODUCTS), (17, 0)])
def test_batches(rows, products, launches):
    check(build(), launches, products, rows)


def test_a_block_has_no_kernel_for_its_norms_or_its_gate(launches):
    decoded(build(), ids(1, 3), launches)
    counts = Counter(name for name, _ in launches)
    assert (counts["cuda_add_norm"], counts["cuda_swiglu"]) == (1, 0)  # the last norm


@pytest.mark.parametrize(
    ("changed", "products"),
    [
        ({"dtype": torch.float16}, PRODUCTS),
        ({"dtype": torch.float32}, 0),
        ({"rms_norm": False}, PRODUCTS),
        ({"residual_in_fp32": False}, PRODUCTS),
        ({"d_intermediate": 0}, 5),
        ({"ssm_cfg": LAYER | {"is_mimo": False, "is_outproj_norm": True}}, PRODUCTS),
        (HYBRID, 5),
        ({"mhc_mult": 2}, 1),
    ],
    ids=["float16", "float32", "layer norm", "narrow stream", "no MLP", "SISO", "hybrid", "mHC"],
)
def test_kinds_of_model(changed, products, launches):
    check(build(**changed), launches, products)


def test_packed_prompts_in_a_pool(launches):
    model, tokens = build(), ids(1, 7)
    pool = model.allocate_inference_cache(4).at(torch.tensor([3, 1], device=DEVICE))
    got = model(tokens, cu_seqlens=torch.tensor([0, 2, 7], device=DEVICE), cache=pool).logits
    assert len(overlaps(launches)) == PRODUCTS
    want = torch.cat([model(piece).logits for piece in tokens.split([2, 5], dim=1)], dim=1)
    assert_close({"y": got}, {"y": want}, BF16, limit=limit(BF16))


def negated(module, args, result):
    return (-result[0], *result[1:]) if isinstance(result, tuple) else -result


BLOCK = "backbone.layers.0"
LOST = {  # the products that go to torch if this module must be called
    BLOCK: 4,
    **{f"{BLOCK}.{name}": 0 for name in ("norm", "norm2", "mixer.B_norm")},
    **{f"{BLOCK}.{name}": 2 for name in ("mixer", "mixer.in_proj", "mixer.out_proj", "mlp", "mlp.fc1", "mlp.fc2")},
    "lm_head": 1,
}


@pytest.mark.parametrize("name", LOST)
def test_a_hook_is_called(name, launches):
    model = build()
    model.get_submodule(name).register_forward_hook(negated)
    check(model, launches, PRODUCTS - LOST[name])


@pytest.mark.parametrize("name", LOST)
def test_a_subclass_is_called(name, launches):
    model = build()
    module = model.get_submodule(name)
    kind = type(module)
    forward = {"forward": lambda self, *args, **kwargs: negated(self, args, kind.forward(self, *args, **kwargs))}
    module.__class__ = type("Negated", (kind,), forward)
    check(model, launches, PRODUCTS - LOST[name])


def test_a_patched_class_is_called(launches, monkeypatch):
    model = build()
    monkeypatch.setattr(type(model.backbone.layers[0].mlp), "forward", lambda self, x: x)
    check(model, launches, PRODUCTS - 4)


def test_a_bias_is_added(launches):
    model = build()
    model.backbone.layers[1].mixer.out_proj.bias = nn.Parameter(torch.ones(32, dtype=BF16, device=DEVICE))
    check(model, launches, PRODUCTS - 2)


class Halved(torch.Tensor):
    """Like a quantised weight, its memory does not hold its values."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            return function(args[0], args[1].as_subclass(torch.Tensor) / 2)
        return super().__torch_function__(function, types, args, kwargs)


def test_a_weight_of_another_class_multiplies_in_its_own_way(launches):
    model, tokens = build(), ids(2, 4)
    plain = copy.deepcopy(model)
    plain.backbone.layers[0].mlp.fc1.weight.div_(2)
    fc1 = model.backbone.layers[0].mlp.fc1
    fc1.weight = nn.Parameter(fc1.weight.as_subclass(Halved))
    assert_close({"y": decoded(model, tokens, launches)}, {"y": plain(tokens).logits}, BF16, limit=limit(BF16))
    assert len(overlaps(launches)) == PRODUCTS - 2


def test_no_weight_is_read_while_other_code_may_write_it(launches):
    model = build(n_layer=3)
    model.backbone.layers[1].register_forward_hook(lambda *_: None)
    decoded(model, ids(1, 3), launches)
    assert overlaps(launches) == [False, True, True, True] * 2 + [False]


def test_modes_see_every_product(launches):
    class Counting(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function is nn.functional.linear
            return function(*args, **kwargs or {})

    model, tokens = build(), ids(1, 1)
    with Counting() as mode:
        model(tokens, cache=model.allocate_inference_cache(1))
    with FlopCounterMode(display=False) as flops:
        model(tokens, cache=model.allocate_inference_cache(1))
    weights = sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Linear))
    assert (mode.count, flops.get_total_flops()) == (PRODUCTS, 2 * weights)


def test_a_default_device_and_inference_mode_keep_the_kernel(launches):
    model, tokens = build(), ids(2, 3)
    with torch.device(DEVICE), torch.inference_mode():
        got = decoded(model, tokens, launches)
    assert len(overlaps(launches)) == PRODUCTS and torch.equal(got, decoded(model, tokens))


@pytest.mark.parametrize(("dtype", "products"), [(BF16, PRODUCTS), (torch.float16, 0)], ids=str)
def test_autocast(dtype, products, launches):
    model = build()
    with torch.autocast(torch.device(DEVICE).type, dtype):
        assert decoded(model, ids(1, 3), launches).dtype == dtype
    assert len(overlaps(launches)) == products


def test_gradients_reach_every_weight():
    model = build()
    with torch.enable_grad():
        model(ids(1, 2), cache=model.allocate_inference_cache(1)).logits.sum().backward()
    assert all(module.weight.grad.any() for module in model.modules() if isinstance(module, nn.Linear))


@pytest.mark.skipif(not GPU, reason="only a GPU's calls warn")
@pytest.mark.usefixtures("unwarned")
def test_the_slower_path_warns():
    model = build()
    model.backbone.layers[0].mlp.fc1.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="slower path: decoding calls"):
        decoded(model, ids(1, 3))
