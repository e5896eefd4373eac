import errno
import json
import os
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
    checkpoint_wrapper,
    offload_wrapper,
)
from torch.utils._python_dispatch import TorchDispatchMode

from harness import DEVICE, error, mamba3
from limits import small_disk
from models import FIXTURES, LAYER, Attention, ids, small

load = mamba3.Mamba3LM.from_pretrained
CONFIG, PICKLE, SAFETENSORS = "config.json", "pytorch_model.bin", "model.safetensors"
EMBEDDING, HEAD, FC1 = "backbone.embedding.weight", "lm_head.weight", "backbone.layers.1.mlp.fc1.weight"
RECORDED = torch.load(FIXTURES / "lm_mimo" / PICKLE, weights_only=True)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "lm_mimo", tmp_path / "checkpoint", copy_function=shutil.copyfile)


def same(got, want):
    got, want = (x.state_dict() if isinstance(x, nn.Module) else x for x in (got, want))
    return got.keys() == want.keys() and all(
        got[name].dtype == x.dtype and torch.equal(got[name].cpu(), x.cpu()) for name, x in want.items()
    )


def edit_config(folder, **changed):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changed))


def to_safetensors(folder, without=HEAD):
    weights = torch.load(folder / PICKLE, weights_only=True)
    save_file({name: x.clone() for name, x in weights.items() if name != without}, folder / SAFETENSORS)
    (folder / PICKLE).unlink()


@pytest.mark.parametrize("name", ["lm_mimo", "lm_siso_norm"])
def test_a_save_has_the_layout_of_mamba_ssm(name, tmp_path):
    out = tmp_path / "new" / "folder"
    load(FIXTURES / name, DEVICE).save_pretrained(str(out))
    assert sorted(os.listdir(out)) == [CONFIG, PICKLE]
    assert json.loads((out / CONFIG).read_text()) == json.loads((FIXTURES / name / CONFIG).read_text())
    got, want = (torch.load(path / PICKLE, weights_only=True) for path in (out, FIXTURES / name))
    assert same(got, want)
    assert got[HEAD].is_cpu and got[HEAD].is_set_to(got[EMBEDDING])


@pytest.mark.parametrize("dtype", [None, torch.float32, torch.float16])
def test_dtypes(dtype):
    model = load(FIXTURES / "lm_mimo", DEVICE, dtype)
    assert same(
        model, {name: x if x.dtype == torch.float32 else x.to(dtype or x.dtype) for name, x in RECORDED.items()}
    )
    assert model.lm_head.weight is model.backbone.embedding.weight
    assert all(p.requires_grad and p.device.type == DEVICE for p in model.parameters())
    assert model.backbone.layers[0].mixer.D._no_weight_decay


def test_float32_norms_beside_bfloat16_projections(folder):
    want = load(folder, DEVICE)(ids(1, 5)).logits
    torch.save({name: x.float() if "norm" in name else x for name, x in RECORDED.items()}, folder / PICKLE)
    model = load(folder, DEVICE)
    assert model.backbone.norm_f.weight.dtype == torch.float32
    assert error(model(ids(1, 5)).logits, want) < 0.02


@pytest.mark.parametrize("without", [HEAD, EMBEDDING, None])
def test_safetensors(folder, without):
    to_safetensors(folder, without)
    assert same(load(folder), RECORDED)


def test_the_pickle_format_before_zip(folder):
    torch.save(RECORDED, folder / PICKLE, _use_new_zipfile_serialization=False)
    assert same(load(folder), RECORDED)


def test_loading_draws_no_weights_and_keeps_no_hold_on_the_file(folder):
    before = torch.get_rng_state()
    model = load(folder)
    assert torch.equal(torch.get_rng_state(), before)
    with open(folder / PICKLE, "r+b") as file:
        file.write(bytes((folder / PICKLE).stat().st_size))
    assert same(model, RECORDED)


def test_layer_norms_and_an_untied_head(tmp_path):
    model = small(rms_norm=False)
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.backbone.layers[0] = torch.compile(model.backbone.layers[0])
    model.save_pretrained(tmp_path)
    model.backbone.layers[0] = model.backbone.layers[0]._orig_mod
    loaded = load(tmp_path)
    assert same(loaded, model)
    assert not loaded.config.tie_embeddings


def test_a_hybrid(tmp_path):
    model, tokens = small(mixers={1: Attention}, attn_cfg={"sharpness": 3.0}), ids(2, 6)
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, DEVICE, mixers={1: Attention})
    assert loaded.backbone.layers[1].mixer.sharpness == 3
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    with pytest.raises(ValueError, match=r"config\.json.*attention in layers \[1\].*mixers"):
        load(tmp_path)


class Allocations(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta and op.overloadpacket is not torch.ops.aten.set_:
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"n_layer": 10**9}, "holds 2 layers, but n_layer is 1000000000"),
        ({"n_layer": 1}, "holds 2 layers"),
        ({"vocab_size": 2 * 10**9}, r"embedding.weight has shape \(256, 128\), but must have \(2000000000, 128\)"),
        ({"d_model": 2**20}, "has shape"),
        ({"d_model": 2**31 - 64}, "cannot build"),
        ({"d_intermediate": 0}, "no place for backbone.layers.0.mlp"),
        ({"ssm_cfg": {"layer": "Mamba3", "headdim": 60}}, "headdim must divide"),
    ],
    ids=str,
)
def test_wrong_sizes_are_refused_before_any_allocation(folder, changed, cause):
    edit_config(folder, **changed)
    with Allocations() as seen, pytest.raises(ValueError, match=cause) as caught:
        load(folder)
    assert str(folder / CONFIG) in str(caught.value)
    assert seen.largest < 100


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({name: x for name, x in RECORDED.items() if name != FC1}, f"missing {FC1}"),
        (RECORDED | {FC1: RECORDED[FC1].T}, f"{FC1} has shape"),
        (RECORDED | {FC1: RECORDED[FC1].to(torch.int8)}, f"{FC1} is torch.int8"),
        (RECORDED | {FC1: torch.zeros(1).expand(512, 128)}, f"does not hold the values of {FC1}"),
        (RECORDED | {HEAD: -RECORDED[HEAD]}, "tie_embeddings is true, but lm_head.weight differs"),
        (RECORDED | {"step": Fraction(1, 2)}, "objects other than tensors"),
        ({"model": RECORDED}, "its 'model' is OrderedDict"),
        ([], "dictionary of tensors, got list"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_wrong_weights(folder, weights, cause):
    torch.save(weights, folder / PICKLE)
    with pytest.raises(ValueError, match=rf"{PICKLE}.*{cause}"):
        load(folder)


@pytest.mark.parametrize("name", [PICKLE, SAFETENSORS])
@pytest.mark.parametrize("kept", [0, 3, 5000, -100])
def test_a_truncated_file(folder, name, kept):
    if name == SAFETENSORS:
        to_safetensors(folder)
    (folder / name).write_bytes((folder / name).read_bytes()[:kept])
    with pytest.raises(ValueError, match=rf"{name} is .*damaged"):
        load(folder)


def test_absent_files(folder):
    (folder / PICKLE).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="Git LFS pointer"):
        load(folder)
    with pytest.raises(NotADirectoryError, match="give the folder"):
        load(folder / PICKLE)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        load(str(folder / "typo"))
    for name, message in ((PICKLE, f"has neither {PICKLE} nor"), (CONFIG, f"has no {CONFIG}")):
        (folder / name).unlink()
        with pytest.raises(FileNotFoundError, match=message):
            load(folder)


FORMS = {
    "pickle": {},
    "safetensors": {"safe_serialization": True},
    "pickle shards": {"max_shard_size": 40_000},
    "safetensors shards": {"safe_serialization": True, "max_shard_size": "40KB"},
}


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_the_weights(folder, form, tied):
    model = small(tie_embeddings=tied)
    model.backbone.layers[1].mlp = model.backbone.layers[0].mlp
    model.save_pretrained(folder, **FORMS[form])
    assert same(load(folder), model) and load(folder).config == model.config
    name = SAFETENSORS if "safetensors" in form else PICKLE
    files = [name]
    if "shards" in form:
        shards = set(json.loads((folder / f"{name}.index.json").read_text())["weight_map"].values())
        assert len(shards) > 2
        files = [f"{name}.index.json", *shards]
    assert sorted(os.listdir(folder)) == sorted([CONFIG, "expected.safetensors", *files])


@pytest.mark.parametrize("safe", [False, True])
def test_shards_from_another_writer(folder, safe):
    (folder / PICKLE).unlink()
    save_torch_state_dict(dict(RECORDED), folder, max_shard_size="300KB", safe_serialization=safe)
    assert same(load(folder), RECORDED)
    (index,), (first, second, *_) = folder.glob("*.index.json"), sorted(folder.glob("*-of-*"))
    second.write_bytes(first.read_bytes())
    with pytest.raises(ValueError, match=f"{second.name} and another shard both hold"):
        load(folder)
    second.write_bytes(first.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{second.name} is .*damaged"):
        load(folder)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {second.name}, which {index.name} lists"):
        load(folder)
    for text in ("{", "[]", '{"weight_map": {"a": 1}}', '{"weight_map": {}}', '{"weight_map": {"a": "../b.bin"}}'):
        index.write_text(text)
        with pytest.raises(ValueError, match=f"{index.name} must"):
            load(folder)


@pytest.mark.parametrize(
    "form", [{"max_shard_size": size} for size in (0, 1.5, True, "large")] + [{"safe_serialization": "no"}], ids=str
)
def test_a_bad_form(folder, form):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(form))} must be"):
        small().save_pretrained(folder, **form)
    assert same(load(folder), RECORDED)


def test_a_killed_save_that_had_moved_its_pickle_beside_older_safetensors(folder):
    save_file({EMBEDDING: torch.zeros(1)}, folder / SAFETENSORS)
    (folder / ".save-complete").mkdir()
    assert same(load(folder), RECORDED)


@pytest.mark.parametrize(
    ("previous", "form"),
    [
        ("pickle", "pickle"),
        ("safetensors", "pickle"),
        ("pickle", "safetensors shards"),
        ("safetensors shards", "safetensors shards"),
        ("pickle shards", "safetensors"),
    ],
)
def test_a_save_killed_at_any_point_leaves_a_whole_checkpoint(tmp_path, monkeypatch, previous, form):
    """A copy of the folder before each change to it is what a kill at that moment would leave."""
    old, newer = small(n_layer=1), small(seed=2, n_layer=1, d_intermediate=0)
    new = small(seed=1, n_layer=1, ssm_cfg=LAYER | {"rope_fraction": 1.0})  # as many shards, under the same names
    folder, remains = tmp_path / "checkpoint", []
    old.save_pretrained(folder, **FORMS[previous])
    (folder / "tokenizer.json").write_text("{}")

    def watched(function):
        def call(*args, **kwargs):
            remains.append(shutil.copytree(folder, tmp_path / str(len(remains))))
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for module, name in ((torch, "save"), (os, "replace"), (os, "unlink"), (os, "rmdir")):
            patch.setattr(module, name, watched(getattr(module, name)))
        new.save_pretrained(folder, **FORMS[form])

    outcomes = []
    for left in (*remains, folder):
        loaded = load(left)
        outcomes.append("old" if same(loaded, old) else "new" if same(loaded, new) else "neither")
        newer.save_pretrained(left)
        assert same(load(left), newer)
        assert sorted(os.listdir(left)) == [CONFIG, PICKLE, "tokenizer.json"]
    before = 2 if form == "pickle" else 1  # torch.save, and the rename that commits
    assert outcomes == ["old"] * before + ["new"] * (len(outcomes) - before) and len(outcomes) >= before + 4


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError("No space left on device")], ids=repr)
def test_a_failed_save_leaves_the_folder_as_it_was(folder, monkeypatch, failure):
    def fail(weights, file):
        file.write(b"PK")
        raise failure

    before = sorted(os.listdir(folder))
    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(type(failure)):
        small().save_pretrained(folder)
    assert sorted(os.listdir(folder)) == before
    assert same(load(folder), RECORDED)


def test_a_model_that_would_not_load_is_not_saved(folder):
    model = small()
    model.lm_head = nn.Linear(32, 3)
    with pytest.raises(ValueError, match="no longer matches its config.*lm_head.weight has shape"):
        model.save_pretrained(folder)
    model = small()
    model.backbone.layers[1].mixer.A_floor = 0.5
    with pytest.raises(ValueError, match="layer 1 has A_floor = 0.5, but the config gives 0.0001"):
        model.save_pretrained(folder)
    with pytest.raises(ValueError, match="meta device"):
        small().to("meta").save_pretrained(folder)
    assert same(load(folder), RECORDED)


def test_saves_and_loads_at_once_take_turns(tmp_path):
    models = [small(n_layer=1, d_model=width).cpu() for width in (16, 32, 48)]

    def cycle(model):
        model.save_pretrained(tmp_path)
        return load(tmp_path)

    with ThreadPoolExecutor(3) as threads:
        for loaded in threads.map(cycle, 4 * models):
            assert any(same(loaded, model) for model in models)


def zip_again(path, compression):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("damage", [bytes(4096), b"\x01\x02"], ids=len)
def test_damage_inside_the_weights(folder, compressed, damage):
    if compressed:
        zip_again(folder / PICKLE, zipfile.ZIP_DEFLATED)
    with open(folder / PICKLE, "r+b") as file:
        file.seek((folder / PICKLE).stat().st_size // 2)
        file.write(damage)
    with pytest.raises(ValueError, match=rf"{PICKLE} is truncated or damaged"):
        load(folder)


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED], ids=["deflated", "stored"])
def test_weights_that_were_zipped_again(folder, compression):
    zip_again(folder / PICKLE, compression)
    assert same(load(folder), RECORDED)


def test_weights_without_checksums(tmp_path):
    model = small()
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        model.save_pretrained(tmp_path)
    with zipfile.ZipFile(tmp_path / PICKLE) as archive:
        assert archive.testzip()
    assert same(load(tmp_path), model)


WRAPPERS = {
    "checkpointed": checkpoint_wrapper,
    "offloaded": offload_wrapper,
    "compiled": torch.compile,
    "compiled, then checkpointed": lambda module: checkpoint_wrapper(torch.compile(module)),
    "nested": lambda module: checkpoint_wrapper(torch.compile(offload_wrapper(module))),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("kind", [mamba3.Mamba3, mamba3.Block, nn.Module], ids=lambda kind: kind.__name__)
def test_wrappers_leave_no_trace(folder, wrapper, kind):
    model, plain = small(), small()
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, kind) and not isinstance(child, nn.ModuleList):
                setattr(parent, name, WRAPPERS[wrapper](child))
    for state_dict in (None, model.state_dict()):
        model.save_pretrained(folder, state_dict=state_dict)
        assert load(folder).config == plain.config
        assert same(load(folder), plain)


def test_apply_activation_checkpointing_changes_no_save_cache_or_first_weights(folder):
    model, plain = small(), small()
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, (mamba3.Mamba3, nn.Linear)))
    cache = model.allocate_inference_cache(1, ssm_dtype=torch.bfloat16)
    assert cache.key_value_memory_dict[0].ssm.dtype == torch.bfloat16
    for each in (model, plain):
        each.to("meta").to_empty(device=DEVICE)
        torch.manual_seed(0)
        each.reset_parameters()
    model.save_pretrained(folder)
    assert same(load(folder), plain)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "_orig_mod.module."])
def test_the_state_dict_of_a_wrapped_model(folder, prefix):
    model = small()
    model.save_pretrained(folder, state_dict={prefix + name: x for name, x in model.state_dict().items()})
    assert same(load(folder), model)


@pytest.mark.parametrize("name", [PICKLE, SAFETENSORS])
def test_a_file_with_the_names_of_a_compiled_model(folder, name):
    torch.save({f"_orig_mod.{name}": x for name, x in RECORDED.items()}, folder / PICKLE)
    if name == SAFETENSORS:
        to_safetensors(folder)
    assert same(load(folder), RECORDED)


def test_a_hybrid_whose_mixer_is_made_compiled(folder):
    mixers = {1: lambda *args, **kwargs: torch.compile(Attention(*args, **kwargs))}
    model = small(mixers=mixers)
    model.save_pretrained(folder)
    assert same(load(folder, mixers=mixers), model)


def test_a_replaced_mixer_is_saved_with_a_warning(tmp_path):
    model = small()
    model.backbone.layers[1].mixer = Attention(32, 1)
    with pytest.warns(UserWarning, match=r"layers \[1\].*`mixers`"):
        model.save_pretrained(tmp_path)
    assert same(load(tmp_path, mixers={1: Attention}), model)


class Marked(torch.Tensor):
    """A subclass, which `weights_only=True` refuses."""


def test_files_that_would_not_load_replace_nothing(folder):
    model, before = small(), sorted(os.listdir(folder))
    marked = model.state_dict() | {FC1: model.state_dict()[FC1].as_subclass(Marked)}
    with pytest.raises(ValueError, match="would not load.*objects other than tensors"):
        model.save_pretrained(folder, state_dict=marked)
    with pytest.raises(ValueError, match="would not load.*missing"):
        small(extra={"mhc_mult": 2}).save_pretrained(folder)
    assert sorted(os.listdir(folder)) == before
    assert same(load(folder), RECORDED)


@pytest.mark.parametrize(("room", "form"), [(100, "pickle"), (50_000, "pickle"), *((3000, form) for form in FORMS)])
def test_a_full_disk(folder, room, form):
    model, before = small(), sorted(os.listdir(folder))
    with pytest.raises(OSError, match="cannot save the checkpoint") as caught, small_disk(room):
        model.save_pretrained(folder, **FORMS[form])
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(folder))
    assert sorted(os.listdir(folder)) == before
    assert same(load(folder), RECORDED)


SHORT_OF_MEMORY = """
import resource, sys
import safetensors.torch
from harness import mamba3

with open("/proc/self/statm") as file:
    used = int(file.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**24, resource.RLIM_INFINITY))
for folder in sys.argv[1:]:
    try:
        mamba3.Mamba3LM.from_pretrained(folder, "cpu")
    except Exception as error:
        print(repr(error))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_too_little_memory_is_not_called_damage(folder, tmp_path):
    large = {EMBEDDING: torch.zeros(2**24)}
    mapped, compressed, old, safe = (shutil.copytree(folder, tmp_path / str(i)) for i in range(4))
    for path in (mapped, compressed, old):
        torch.save(large, path / PICKLE, _use_new_zipfile_serialization=path != old)
    zip_again(compressed / PICKLE, zipfile.ZIP_DEFLATED)
    save_file(large, safe / SAFETENSORS)
    command = [sys.executable, "-c", SHORT_OF_MEMORY, mapped, compressed, old, safe]
    result = subprocess.run(command, cwd=Path(__file__).parents[1] / "support", capture_output=True, text=True)
    errors = result.stdout.splitlines()
    assert len(errors) == 4, result.stderr
    assert all("memory" in line.lower() and not line.startswith("ValueError") for line in errors), errors
