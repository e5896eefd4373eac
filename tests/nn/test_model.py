import copy
import math

import pytest
import torch
from safetensors.torch import load_file
from torch import distributed, nn
from torch.nn import functional

from harness import BFLOAT16, DEVICE, FLOAT32, error, mamba3, offsets
from models import FIXTURES, Attention, gradients, ids, limit, small, small_config


@pytest.mark.parametrize("name", ["lm_mimo", "lm_siso_norm"])
@pytest.mark.parametrize("piece", [80, 1], ids=["prefill", "token by token"])
@torch.no_grad()
def test_recorded_logits(target, name, piece):
    model = mamba3.Mamba3LM.from_pretrained(FIXTURES / name, DEVICE, target.dtype, backend=target.backend)
    recorded = load_file(FIXTURES / name / "expected.safetensors", DEVICE)
    cache = model.allocate_inference_cache(2) if piece == 1 else None
    logits = torch.cat([model(x, cache=cache).logits for x in recorded["input_ids"].split(piece, dim=1)], dim=1)
    assert logits.dtype == target.dtype
    assert error(logits, recorded["logits"]) < 0.02


@pytest.mark.parametrize(
    "changed",
    [{}, {"rms_norm": False, "tie_embeddings": False}, {"d_intermediate": 0, "residual_in_fp32": False}],
    ids=str,
)
@torch.no_grad()
def test_the_architecture(changed):
    model, tokens = small(**changed), ids(2, 7)
    for name, p in model.named_parameters():
        if "norm" in name:
            p.normal_()

    def norm(module, x):
        if model.config.rms_norm:
            return functional.rms_norm(x, (32,), module.weight, 1e-5)
        return functional.layer_norm(x, (32,), module.weight, module.bias, 1e-5)

    x = model.backbone.embedding(tokens)
    for block in model.backbone.layers:
        x = x + block.mixer(norm(block.norm, x))
        if model.config.d_intermediate:
            a, b = block.mlp.fc1(norm(block.norm2, x)).split(128, dim=-1)
            x = x + block.mlp.fc2(a * functional.silu(b))
    output = model(tokens)
    assert output.loss is None
    assert error(output.logits, model.lm_head(norm(model.backbone.norm_f, x))) < 1e-5


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("device", [DEVICE, "meta"])
def test_initial_weights(device, tied):
    torch.manual_seed(0)
    with torch.device(device):
        model = mamba3.Mamba3LM(small_config(d_model=128, tie_embeddings=tied), dtype=torch.bfloat16)
    if device == "meta":
        tokens = ids(2, 5).to("meta")
        output = model(tokens, tokens)
        assert (output.loss.shape, output.logits.shape) == ((), (2, 5, 56))
        model.to_empty(device=DEVICE)
        for p in model.parameters():
            p.data.fill_(math.nan)
        model.reset_parameters()
    assert all(p.isfinite().all() for p in model.parameters())
    assert (model.lm_head.weight is model.backbone.embedding.weight) == tied
    assert model.backbone.embedding.weight.float().std().item() == pytest.approx(0.02, rel=0.05)
    block = model.backbone.layers[1]
    for linear, branches in (
        (block.mixer.in_proj, 1),
        (block.mixer.out_proj, 4),
        (block.mlp.fc1, 1),
        (block.mlp.fc2, 4),
    ):
        assert linear.weight.abs().max().item() == pytest.approx((linear.in_features * branches) ** -0.5, rel=0.02)
    assert block.mixer.dt_bias.dtype == torch.float32
    assert block.mixer.dt_bias._no_weight_decay


@torch.no_grad()
def test_packed_prefill_into_a_pool_then_steps(target):
    model, lengths = small(target), (5, 1, 19)
    rows = [ids(1, length + 1, seed=length) for length in lengths]
    want = torch.cat([model(row).logits[:, -2:] for row in rows])
    pool, slots = model.allocate_inference_cache(5), torch.tensor([3, 0, 4], device=DEVICE)
    model(ids(5, 3), cache=pool)
    pool.clear([3, -1, 0])
    pool.clear(slots[2:])
    others = [x[1:3].clone() for x in pool.key_value_memory_dict[1]]

    packed = torch.cat([row[:, :-1] for row in rows], dim=1)
    first = model(packed, cu_seqlens=offsets(lengths), cache=pool.at(slots), last_only=True).logits
    second = model(torch.cat([row[:, -1:] for row in rows]), cache=pool.at(slots)).logits
    assert error(torch.cat((first, second), dim=1), want) < limit(target.dtype)
    assert all(a.any() and torch.equal(a, b[1:3]) for a, b in zip(others, pool.key_value_memory_dict[1], strict=True))

    with pytest.raises(ValueError, match="below the cache's 5, got 5"):
        pool.clear([1, 5])
    assert pool.key_value_memory_dict[0].ssm[1].any()
    pool.clear()
    assert not any(x.any() for state in pool.key_value_memory_dict.values() for x in state)


@torch.no_grad()
def test_last_only_gives_an_empty_sequence_zeros():
    model, tokens, cu_seqlens = small(), ids(1, 7), offsets((0, 3, 0, 4))
    want, got = (model(tokens, cu_seqlens=cu_seqlens, last_only=only).logits for only in (False, True))
    assert error(got[[1, 3], 0], want[0, [2, 6]]) < 1e-5
    assert not got[[0, 2]].any()
    assert torch.equal(model(ids(2, 0), last_only=True).logits, got[[0, 2]])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("frozen", [False, True], ids=["all trained", "frozen embedding"])
def test_activation_checkpointing(target, reentrant, frozen):
    model, tokens, cu_seqlens = small(target), ids(1, 24), offsets((7, 17))
    model.backbone.embedding.requires_grad_(not frozen)
    want, calls = gradients(model, model(tokens, tokens, cu_seqlens).loss), []
    model.backbone.layers[0].mixer.register_forward_hook(lambda *_: calls.append(1))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert error(gradients(model, model(tokens, tokens, cu_seqlens).loss), want) < limit(target.dtype) / 3
    assert len(calls) == 2
    model.gradient_checkpointing_disable()
    gradients(model, model(tokens, tokens).loss)
    assert len(calls) == 3


def test_checkpointing_advances_a_cache_once():
    model, tokens, states = small(), ids(2, 6), []
    for switch in (model.gradient_checkpointing_disable, model.gradient_checkpointing_enable):
        switch()
        cache = model.allocate_inference_cache(2)
        model(tokens, tokens, cache=cache).loss.backward()
        states.append(cache.key_value_memory_dict[1].ssm)
    assert torch.equal(*states)


def test_backward_twice_gives_the_same_bits(target):
    model, tokens = small(target), ids(2, 12)
    loss, parameters = model(tokens, tokens).loss, list(model.parameters())
    first, second = (torch.autograd.grad(loss, parameters, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("way", ["autocast", "to"])
def test_bfloat16_from_float32_parameters(way):
    exact, tokens = small(), ids(2, 20)
    model = small((BFLOAT16.backend, torch.float32))
    if way == "to":
        model.to(torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=way == "autocast"):
        output = model(tokens, tokens)
        with torch.no_grad():
            cache = model.allocate_inference_cache(2)
            pieces = torch.cat([model(x, cache=cache).logits for x in tokens.split([18, 1, 1], dim=1)], dim=1)
    want = exact(tokens, tokens)
    assert (output.logits.dtype, output.loss.dtype) == (torch.bfloat16, torch.float32)
    assert max(error(output.logits, want.logits), error(pieces, want.logits)) < 0.03
    assert error(gradients(model, output.loss), gradients(exact, want.loss)) < 0.05


def test_inference_mode(target):
    model, tokens = small(target), ids(2, 9)
    want = model(tokens).logits
    with torch.inference_mode():
        cache = model.allocate_inference_cache(2)
        got = torch.cat([model(x, cache=cache).logits for x in tokens.split([8, 1], dim=1)], dim=1)
    assert error(got, want) < limit(target.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("mixed", [False, True], ids=["float32", "autocast and checkpointing"])
def test_one_compiled_graph_trains_at_every_length(mixed, fresh_compiler):
    model = small(((BFLOAT16 if mixed else FLOAT32).backend, torch.float32), n_layer=1)
    if mixed:
        model.gradient_checkpointing_enable()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for call, lengths in enumerate([(4, 7), (9, 2, 2, 8, 20)]):
        tokens, stance = ids(1, sum(lengths)), "fail_on_recompile" if call else "default"
        with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed), torch.compiler.set_stance(stance):
            got, want = (f(tokens, tokens, offsets(lengths)) for f in (compiled, model))
        allowed = 0.03 if mixed else 1e-5
        assert error(got.loss, want.loss) < allowed
        assert error(got.logits, want.logits) < allowed
        assert error(gradients(model, got.loss), gradients(model, want.loss)) < allowed


def test_a_copy_is_tied_and_independent():
    model, tokens = small(), ids(1, 5)
    twin = copy.deepcopy(model)
    assert twin.lm_head.weight is twin.backbone.embedding.weight is not model.lm_head.weight
    assert torch.equal(twin(tokens).logits, model(tokens).logits)


def test_a_hybrid_learns():
    model, tokens = small(mixers={1: Attention}), ids(2, 12)
    assert [type(block.mixer) for block in model.backbone.layers] == [mamba3.Mamba3, Attention]
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(20):
        losses.append(model(tokens, tokens).loss)
        gradients(model, losses[-1])
        optimizer.step()
    assert model.backbone.layers[1].mixer.qkv.weight.grad.any()
    assert losses[-1] < losses[0] / 3


def test_a_block_takes_any_module():
    block, x = mamba3.Block(8, nn.Linear(8, 8)), torch.randn(2, 3, 8)
    assert error(sum(block(x)), x + block.mixer(functional.rms_norm(x, (8,), eps=1e-5))) < 1e-6


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda m, x: m(x.tolist()), TypeError, "input_ids must be an int32 or int64 tensor, got list"),
        (lambda m, x: m(x.float()), TypeError, "input_ids .* got torch.float32"),
        (lambda m, x: m(x[0]), ValueError, r"input_ids must have shape \(B, S\), got \(6,\)"),
        (lambda m, x: m(x.to("meta")), ValueError, "input_ids must be on the model's device"),
        (lambda m, x: m(x, x[:, 1:]), ValueError, "labels must have the shape of input_ids"),
        (lambda m, x: m(x, cu_seqlens=offsets((2, 4)).to("meta")), ValueError, "cu_seqlens must be on the model's"),
        (lambda m, x: m(x, cu_seqlens=offsets((2, 4))), ValueError, r"cu_seqlens needs input_ids of shape \(1, S\)"),
        (lambda m, x: m(x, cache={}), TypeError, "cache must be a Cache"),
        (lambda m, x: m.allocate_inference_cache(-1), ValueError, "batch_size"),
        (lambda m, x: m.allocate_inference_cache(1, ssm_dtype=torch.float16), TypeError, "ssm_dtype"),
        (lambda m, x: mamba3.Mamba3LM({"d_model": 8}), TypeError, "config must be a Mamba3Config"),
        (lambda m, x: mamba3.Mamba3LM(m.config, dtype=torch.int8), TypeError, "dtype"),
        (lambda m, x: mamba3.Mamba3LM(m.config, mixers={2: Attention}), ValueError, "layers from 0 to 1"),
        (lambda m, x: mamba3.Mamba3LM(m.config, mixers={0: nn.Identity()}), TypeError, "class or a function"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        call(small(), ids(2, 6))


def test_data_parallel_finds_the_parameters_that_the_output_uses():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def unreduced(state, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    model, tokens = small().cpu(), ids(2, 9).cpu()
    want = gradients(model, model(tokens, tokens).loss)
    distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        wrapped.register_comm_hook(None, unreduced)
        for _ in range(2):
            assert error(gradients(model, wrapped(tokens, tokens).loss), want) < 1e-6
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("tied", [True, False])
def test_loading_by_assignment_keeps_the_tie(tied):
    source, tokens = small(tie_embeddings=tied), ids(2, 9)
    model = mamba3.Mamba3LM(source.config, "meta")
    model.load_state_dict(source.state_dict(), assign=True)
    assert (model.lm_head.weight is model.backbone.embedding.weight) == tied
    assert error(*(gradients(m, m(tokens, tokens).loss) for m in (model, source))) < 1e-5


def test_bad_labels_leave_the_cache_as_it_was():
    model, tokens = small().cpu(), ids(1, 5).cpu()
    cache = model.allocate_inference_cache(1)
    with pytest.raises(ValueError, match="labels must be"):
        model(tokens, labels=tokens + 1000, cache=cache)
    assert not cache.key_value_memory_dict[0].ssm.any()


MASK = [False, False, True, False]


@pytest.mark.parametrize(
    "form",
    [
        list,
        torch.tensor,
        lambda x: torch.tensor(x, device=DEVICE),
        lambda x: torch.tensor(x).numpy(),
        lambda x: list(torch.tensor(x)),
    ],
    ids=["list", "tensor", "on the device", "array", "scalars"],
)
@torch.no_grad()
def test_clearing_by_a_mask(form):
    model = small()
    cache = model.allocate_inference_cache(4)
    model(ids(4, 3), cache=cache)
    with pytest.raises(ValueError, match="a bool for each of the cache's 4, got 3"):
        cache.clear(form(MASK[:3]))
    cache.clear(form(MASK))
    for state in cache.key_value_memory_dict.values():
        assert all([not row.any() for row in x] == MASK for x in state)


@pytest.mark.parametrize("slots", [[True, 2], [0.5], 1, torch.ones(1, 4, dtype=torch.bool)], ids=str)
def test_slots_of_another_kind(slots):
    with pytest.raises(TypeError, match="slots must be"):
        small().allocate_inference_cache(4).clear(slots)


@pytest.mark.parametrize("bad", [56, -1])
def test_an_id_outside_the_vocabulary(bad):
    model, good, tokens = small().cpu(), torch.tensor([[1, 2, 3]]), torch.tensor([[1, bad, 3]])
    for call in (model, model.backbone, model.generate):
        with pytest.raises(ValueError, match="input_ids must be from 0 to 55") as caught:
            call(tokens)
        assert str(bad) in str(caught.value)
    model.lm_head.register_forward_hook(lambda *_: None)  # the loss now calls the head
    with pytest.raises(ValueError, match=f"labels must be -100 or from 0 to 55, got {bad}"):
        model(good, tokens)
