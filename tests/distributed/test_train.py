"""examples/train.py: alone, killed, under torchrun, and with bad input."""

import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

from harness import GPU, assert_same_bits, mamba3, needs_gpu
from limits import small_disk
from models import small, small_config

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
TEXT = topics["assignment"][:3000] + "\nnaïve café\n"
STEPS = 16
OPTIONS = f"--width 32 --layers 1 --batch 4 --length 25 --steps {STEPS} --learning-rate 0.01 --device cpu"
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def script():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return importlib.import_module("train")


def arguments(text, out, *more):
    return [*map(str, [text, "--out", out, *OPTIONS.split(), *more])]


def train(text, out, *more):
    """In this process, on one thread like the others, since the count of threads changes the rounding."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", ["train.py", *arguments(text, out, *more)])
            script().main()
    finally:
        torch.set_num_threads(threads)


def torchrun(processes, *command):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launcher += ["--nproc-per-node", str(processes), EXAMPLES / "train.py"]
    result = subprocess.run([*launcher, *command], env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def final_loss(out, step=STEPS):
    return json.loads((out / f"step-{step}/run.json").read_text())["loss"]


def weights(out):
    return mamba3.Mamba3LM.from_pretrained(out / "model").state_dict()


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "manual.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def undisturbed(text, tmp_path_factory):
    train(text, out := tmp_path_factory.mktemp("undisturbed"))
    return out


@pytest.fixture(scope="module")
def killed(text, tmp_path_factory):
    """The folder of a run that was killed while it wrote a checkpoint, after its third."""
    out = tmp_path_factory.mktemp("killed")
    command = [sys.executable, EXAMPLES / "train.py", *arguments(text, out, "--save-every", 1)]
    with subprocess.Popen(command, env=os.environ | ENVIRONMENT) as process:
        try:
            while process.poll() is None:
                names = os.listdir(out)
                if ".partial" in names and any(f"step-{step}" in names for step in range(3, STEPS)):
                    break
                time.sleep(0.002)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (out / f"step-{STEPS}").exists()
    return out


def test_it_learns_and_leaves_one_checkpoint_and_the_model(undisturbed):
    assert final_loss(undisturbed) < 6  # bits a byte, from 8
    assert sorted(os.listdir(undisturbed)) == ["model", f"step-{STEPS}"]
    batch = torch.tensor([list(TEXT.encode()[:200])])
    assert mamba3.Mamba3LM.from_pretrained(undisturbed / "model")(batch, batch).loss < 4.2  # nats, from 5.5


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(text, undisturbed, killed, tmp_path, capsys):
    out = shutil.copytree(killed, tmp_path / "run")
    for _ in range(2):  # the second finds nothing left to do
        train(text, out, "--save-every", 5)
        assert final_loss(out) == final_loss(undisturbed)
        assert_same_bits(weights(out), weights(undisturbed))
        assert sorted(os.listdir(out)) == ["model", f"step-{STEPS}"]
    printed = capsys.readouterr()
    assert printed.out.count("Resuming after step") == 2
    assert printed.out.count(f"Loss at step {STEPS}: {final_loss(undisturbed):.6f}") == 2
    assert "tokens/s" in printed.err


@pytest.mark.slow
def test_torchrun_resumes_it_with_split_rows(text, undisturbed, killed, tmp_path):
    out = shutil.copytree(killed, tmp_path / "run")
    result = torchrun(2, *arguments(text, out, "--context-parallel", 2))
    assert result.stdout.count("Resuming after step") == 1
    assert final_loss(out) == pytest.approx(final_loss(undisturbed), rel=1e-5)


def _on_a_grid(text, out):
    module = script()
    with pytest.raises(module.RunError, match="multiple of the 4 data-parallel replicas"):
        module.run(module.parse(arguments(text, out, "--batch", 6)), torch.device("cpu"))
    module.run(module.parse(arguments(text, out, "--context-parallel", 2, "--recompute")), torch.device("cpu"))


@pytest.mark.slow
def test_four_ranks_on_a_grid_train_as_one_process_does(ranks, text, undisturbed, tmp_path):
    ranks(4).run(_on_a_grid, text, tmp_path)
    assert final_loss(tmp_path) == pytest.approx(final_loss(undisturbed), rel=1e-5)
    saved = weights(tmp_path)
    train(text, tmp_path)  # one process reads the checkpoint of four
    assert_same_bits(weights(tmp_path), saved)


@needs_gpu
def test_on_a_gpu_alone_and_as_one_rank(text, tmp_path):
    train(text, tmp_path / "alone", "--device", "cuda")
    torchrun(1, *arguments(text, tmp_path / "rank", "--device", "cuda"))
    assert final_loss(tmp_path / "alone") < 6
    assert final_loss(tmp_path / "rank") == pytest.approx(final_loss(tmp_path / "alone"), rel=0.01)


def test_a_config_file_sets_the_model(text, tmp_path):
    config = small_config(vocab_size=256, n_layer=1, tie_embeddings=False)
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
    for steps in (1, 2):  # a finished run can be extended
        train(text, tmp_path, "--config", tmp_path / "config.json", "--steps", steps)
    assert mamba3.Mamba3LM.from_pretrained(tmp_path / "model").config == config
    assert final_loss(tmp_path, 2) < 9


@pytest.mark.parametrize(("written", "named"), [("utf-8-sig",) * 2, ("utf-8", "utf-8-sig"), ("utf-16",) * 2])
def test_the_encoding_and_the_line_ends_do_not_change_the_text(tmp_path, written, named):
    (tmp_path / "text").write_text(TEXT, encoding=written, newline="\r\n")
    assert script().read_text(tmp_path / "text", named, 2) == TEXT.encode()


@pytest.mark.parametrize(
    ("contents", "more", "message"),
    [
        (None, [], "cannot read .*No such file"),
        (b"", [], "is empty"),
        (b"short", [], "has 5 bytes of text, fewer than one row of --length 25"),
        (TEXT.encode("utf-16"), [], "cannot decode .*--encoding"),
        (TEXT.encode(), ["--encoding", "morse"], "unknown encoding"),
        (TEXT.encode(), ["--context-parallel", 2], "must divide the number of processes, 1"),
        (TEXT.encode(), ["--config", __file__], "cannot use "),
        (TEXT.encode(), ["--out", __file__], "cannot make the folder"),
        (TEXT.encode(), ["--learning-rate", 1e30], "is not finite"),
        *([] if GPU else [(TEXT.encode(), ["--device", "cuda"], "each process needs a GPU")]),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input(tmp_path, contents, more, message):
    if contents is not None:
        (tmp_path / "text").write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        train(tmp_path / "text", tmp_path / "run", *more)


def test_a_checkpoint_of_another_run_or_a_damaged_one_is_refused(text, undisturbed, tmp_path):
    out = shutil.copytree(undisturbed, tmp_path / "run")
    (tmp_path / "other").write_text(TEXT[1:], encoding="utf-8")
    for path, more, message in [
        (text, ["--width", 64], "there d_model is 32, and here 64"),
        (text, ["--batch", 2], "there --batch is 4, and here 2"),
        (text, ["--steps", 3], f"already at step {STEPS}"),
        (tmp_path / "other", [], "the text's SHA-256"),
    ]:
        with pytest.raises(SystemExit, match=message):
            train(path, out, *more)
    os.truncate(next(out.glob("step-*/*.distcp")), 1000)
    with pytest.raises(SystemExit, match="is damaged"):
        train(text, out)
    assert_same_bits(weights(out), weights(undisturbed))


@pytest.mark.parametrize("resumed", [False, True], ids=["new run", "resumed run"])
@pytest.mark.parametrize("other", ["config", "weights", "unreadable"])
def test_another_model_is_not_overwritten(text, undisturbed, tmp_path, resumed, other):
    out = shutil.copytree(undisturbed, tmp_path / "run") if resumed else tmp_path / "run"
    config = mamba3.Mamba3LM.from_pretrained(undisturbed / "model").config
    (small() if other == "config" else mamba3.Mamba3LM(config)).save_pretrained(out / "model")
    if other == "unreadable":
        (out / "model/config.json").write_text('{"model_type": "llama"}')
    before = {path: path.read_bytes() for path in out.glob("*/*")}
    with pytest.raises(SystemExit, match="model holds another model"):
        train(text, out, "--steps", STEPS + 1)
    assert {path: path.read_bytes() for path in out.glob("*/*")} == before


def _refused(text, out):
    module = script()
    with pytest.raises(module.RunError, match="holds another model"):
        module.run(module.parse(arguments(text, out)), torch.device("cpu"))


def test_every_rank_refuses_another_model(ranks, text, tmp_path):
    small().save_pretrained(tmp_path / "model")
    ranks(2).run(_refused, text, tmp_path)


@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "a checkpoint that does not say"])
def test_an_extension_that_was_stopped_resumes_beside_its_earlier_model(text, undisturbed, tmp_path, recorded):
    out = shutil.copytree(undisturbed, tmp_path / "run")
    train(text, out, "--steps", STEPS + 1)
    shutil.copytree(undisturbed / "model", out / "model", dirs_exist_ok=True)  # as if stopped before the export
    if not recorded:
        record = out / f"step-{STEPS + 1}/run.json"
        record.write_text(json.dumps({k: x for k, x in json.loads(record.read_text()).items() if k != "exported"}))
    train(text, out, "--steps", STEPS + 2)
    assert not torch.equal(weights(out)["lm_head.weight"], weights(undisturbed)["lm_head.weight"])
    kept = [path.read_bytes() for path in out.glob("model-*/pytorch_model.bin")]
    assert kept == ([] if recorded else [(undisturbed / "model/pytorch_model.bin").read_bytes()])


def test_a_full_disk_is_named(text, tmp_path):
    with pytest.raises(SystemExit, match=r"cannot write .*File too large.*bytes are free"), small_disk(50_000):
        train(text, tmp_path, "--steps", 1)
