"""The language model under DistributedDataParallel and FSDP2, against one process."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from harness import GPU, assert_same_bits, mamba3
from lm_ranks import (
    assert_matches,
    assert_trains_alike,
    cpu_model,
    full,
    kernels_if,
    mesh,
    on_cpu,
    own_rows,
    results,
    shard,
)
from models import LAYER, small, small_config

WRAPPERS = {
    "ddp": DistributedDataParallel,
    "fsdp": shard,
    "fsdp-resharded": lambda model: shard(model, reshard_after_forward=True),
}
BFLOAT16 = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32, "cast_forward_inputs": False}


def _train(wrapper, tied, reentrant):
    model = cpu_model(tie_embeddings=tied)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(WRAPPERS[wrapper](model), cpu_model(tie_embeddings=tied))


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(("tied", "reentrant"), [(True, None), (False, None), (True, False), (True, True)])
def test_the_loss_and_every_gradient_match(ranks, wrapper, tied, reentrant):
    ranks(2).run(_train, wrapper, tied, reentrant)


def _on_the_kernels():
    compiled, tokens = mamba3._runtime.compiled, on_cpu(1, 12)
    plain, sharded = small(), shard(small(), reshard_after_forward=True)
    with kernels_if("cuda"):
        want = results(plain, plain(tokens, tokens).loss)
        with mock.patch.object(compiled, "launch", wraps=compiled.launch) as launch:
            got = results(sharded, sharded(tokens, tokens).loss)
    assert_same_bits(got, want)
    fused = {"cuda_add_norm_backward", "cuda_swiglu_backward", "cuda_scan_inputs_backward", "cuda_cross_entropy"}
    assert fused <= {call.args[0] for call in launch.call_args_list}


@pytest.mark.skipif(GPU, reason="ranks that share a GPU use gloo, which lacks FSDP's collectives there")
def test_a_sharded_model_keeps_the_fused_kernels(ranks, emulated_ops):
    ranks(2).run(_on_the_kernels)


def _wrapped_blocks():
    model = cpu_model()
    for i, block in enumerate(model.backbone.layers):
        model.backbone.layers[i] = checkpoint_wrapper(block)
    assert_trains_alike(shard(model), cpu_model())
    undecayed = model.no_weight_decay()
    assert len(undecayed) == 4 and undecayed < dict(model.named_parameters()).keys()


def test_blocks_in_the_checkpoint_wrapper(ranks):
    ranks(2).run(_wrapped_blocks)


def _policy():
    model, streams = shard(cpu_model(), mp_policy=MixedPrecisionPolicy(**BFLOAT16)), []
    model.backbone.layers[1].norm.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[1].dtype))
    assert_trains_alike(model, cpu_model().bfloat16(), torch.bfloat16)
    model(on_cpu(1, 3), on_cpu(1, 3)).loss.backward()
    assert set(streams) == {p.grad.dtype for p in model.parameters()} == {torch.float32}


def test_mixed_precision_keeps_the_stream_and_the_gradients_in_float32(ranks):
    ranks(2).run(_policy)


def _mixed_parameters(mhc_mult):
    model, replicated, single = (cpu_model(torch.bfloat16, mhc_mult=mhc_mult) for _ in range(3))
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16, torch.float32}
    assert_trains_alike(DistributedDataParallel(replicated), single, torch.bfloat16)
    for block in model.backbone.layers:
        for module in block.modules():
            if isinstance(module, nn.Linear):
                fully_shard(module, mesh=mesh())
            elif not any(module.children()):
                module.float()
    if model.backbone.mhc_head is not None:
        fully_shard(model.backbone.mhc_head, mesh=mesh())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*FSDPHyper.* returned a view")
        assert_trains_alike(shard(model), single, torch.bfloat16)


@pytest.mark.parametrize("mhc_mult", [1, 3])
def test_layers_that_mix_float32_and_bfloat16(ranks, mhc_mult):
    ranks(2).run(_mixed_parameters, mhc_mult)


def _sharded_head():
    model, single = cpu_model(tie_embeddings=False), cpu_model(tie_embeddings=False)
    fully_shard(model.lm_head, mesh=mesh())
    rows = [on_cpu(1, 300), on_cpu(1, 5)]  # on either side of the count that an ordinary hooked head is given at once
    own = rows[dist.get_rank()]
    output = shard(model)(own, own)
    got, want = results(model, output.loss), results(single, sum(single(x, x).loss for x in rows) / 2)
    alone = single(own, own)
    assert_matches(got | {"y": output.logits}, want | {"loss": alone.loss, "y": alone.logits})


def test_a_head_that_is_sharded_by_itself_takes_rows_of_unequal_length(ranks):
    ranks(2).run(_sharded_head)


def _logits(wrapper):
    def penalised(output):
        return output.loss + output.logits.square().mean()

    model, single, batch = WRAPPERS[wrapper](cpu_model()), cpu_model(), on_cpu(2, 9)
    got = results(model, penalised(model(own_rows(batch), own_rows(batch))))
    want = results(single, penalised(single(batch, batch)))
    assert_matches(got, want | {"loss": penalised(single(own_rows(batch), own_rows(batch)))})


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_gradients_flow_through_the_logits_on_demand(ranks, wrapper):
    ranks(2).run(_logits, wrapper)


def _late_logits():
    batch, model = on_cpu(1, 9), shard(cpu_model())
    late = model(batch, batch)
    late.loss.backward()
    for output in (late, WRAPPERS["fsdp-resharded"](cpu_model())(batch, batch)):
        with pytest.raises(RuntimeError, match="read it before backward"):
            _ = output.logits

    policy = MixedPrecisionPolicy(**BFLOAT16, output_dtype=torch.float32)
    logits = fully_shard(cpu_model(), mesh=mesh(), mp_policy=policy)(batch, batch).logits
    assert_same_bits({"y": logits}, {"y": cpu_model().bfloat16()(batch).logits.float()})


def test_logits_follow_the_output_dtype_and_are_refused_once_the_head_is_sharded(ranks):
    ranks(2).run(_late_logits)


def _initialise(tied, shape):
    config = small_config(tie_embeddings=tied, rms_norm=False, ssm_cfg=LAYER | {"is_outproj_norm": True, "headdim": 32})
    single = mamba3.Mamba3LM(config, "meta").to_empty(device="cpu")
    model = shard(mamba3.Mamba3LM(config, "meta"), mesh=mesh(*shape)).to_empty(device="cpu")
    for seed in range(2):
        torch.manual_seed(seed)
        single.reset_parameters()
        torch.manual_seed(seed + dist.get_rank())
        model.reset_parameters()
        assert_same_bits({name: full(x) for name, x in model.state_dict().items()}, single.state_dict())
        with torch.no_grad():  # which leaves the root's parameters gathered
            model(on_cpu(1, 3))
    assert_trains_alike(model, single)
    assert (model.lm_head.weight is model.backbone.embedding.weight) == tied


@pytest.mark.parametrize(("tied", "shape"), [(True, (4,)), (False, (2, 2))])
def test_a_model_sharded_on_the_meta_device_gets_the_weights_of_one_process(ranks, tied, shape):
    """Two heads leave some of four ranks with empty shards, and a mesh of two dimensions has replicas."""
    ranks(4).run(_initialise, tied, shape)


def _undecayed():
    for mhc_mult, count in ((1, 4), (3, 14)):
        model = cpu_model(mhc_mult=mhc_mult)
        marked = {name for name, p in model.named_parameters() if getattr(p, "_no_weight_decay", False)}
        assert len(marked) == count
        assert shard(model).no_weight_decay() == marked


def test_the_undecayed_parameters_are_known_after_sharding(ranks):
    ranks(2).run(_undecayed)
