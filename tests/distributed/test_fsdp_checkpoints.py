"""From a sharded model to torch.distributed.checkpoint, to another world size, and to save_pretrained."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)

from harness import assert_close, assert_same_bits, mamba3
from lm_ranks import cpu_model, on_cpu, own_rows, shard


def adam(model):
    # With the default eps, Adam turns the rounding of a gradient near 0 into a whole step.
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)


def train(model, optimizer, steps, rows=own_rows):
    for step in steps:
        batch = rows(on_cpu(4, 10, seed=step))
        optimizer.zero_grad()
        model(batch, batch).loss.backward()
        optimizer.step()


def state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def gathered(model):
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))


def _begin(folder, tied):
    model = shard(cpu_model(tie_embeddings=tied))
    train(model, optimizer := adam(model), range(2))
    dcp.save(state(model, optimizer), checkpoint_id=folder / "sharded")


def _resume(folder, tied):
    model = shard(mamba3.Mamba3LM(cpu_model(tie_embeddings=tied).config, "meta")).to_empty(device="cpu")
    loaded = state(model, optimizer := adam(model))
    dcp.load(loaded, checkpoint_id=folder / "sharded")
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    train(model, optimizer, range(2, 4))
    weights = gathered(model)
    if dist.get_rank() == 0:
        model.save_pretrained(folder / "whole", state_dict=weights)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("before", "after", "tied"), [(2, 4, True), (4, 2, False)])
def test_training_resumes_at_another_world_size(ranks, tmp_path, before, after, tied):
    ranks(before).run(_begin, tmp_path, tied)
    ranks(after).run(_resume, tmp_path, tied)

    single = cpu_model(tie_embeddings=tied)
    train(single, optimizer := adam(single), range(2), rows=lambda x: x)
    halfway = cpu_model(seed=1, tie_embeddings=tied)
    dcp.load({"model": halfway.state_dict()}, checkpoint_id=tmp_path / "sharded")
    assert_close(halfway.state_dict(), single.state_dict(), torch.float32)

    train(single, optimizer, range(2, 4), rows=lambda x: x)
    resumed = mamba3.Mamba3LM.from_pretrained(tmp_path / "whole")
    assert resumed.config == single.config
    assert_close(resumed.state_dict(), single.state_dict(), torch.float32)


def _refusals(folder):
    model = shard(cpu_model())
    with torch.no_grad():  # the root's parameters now look whole
        model(on_cpu(1, 3))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="generate needs an unsharded model"):
            model.generate(on_cpu(1, 3))
        with pytest.raises(ValueError, match="is sharded.*get_model_state_dict"):
            model.save_pretrained(folder)
        with pytest.raises(ValueError, match="is sharded"):
            model.save_pretrained(folder, state_dict=model.state_dict())
    weights = gathered(model)
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match="save from rank 0 alone"):
            model.save_pretrained(folder, state_dict=weights)


def test_a_sharded_model_refuses_to_save_or_generate_without_waiting_for_other_ranks(ranks, tmp_path):
    ranks(2).run(_refusals, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_a_given_state_dict_is_checked_and_saved(tmp_path):
    model, other = cpu_model(), cpu_model(seed=1).state_dict()
    model.save_pretrained(tmp_path, state_dict=other)
    for bad, message in [
        (cpu_model(n_layer=1).state_dict(), "missing backbone.layers.1"),
        (other | {"lm_head.weight": other["lm_head.weight"] + 1}, "lm_head.weight differs"),
        ({"model": other}, "its 'model' is OrderedDict"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            model.save_pretrained(tmp_path, state_dict=bad)
    assert_same_bits(mamba3.Mamba3LM.from_pretrained(tmp_path).state_dict(), other)
